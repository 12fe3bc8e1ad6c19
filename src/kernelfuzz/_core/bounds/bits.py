"""Rules for the bits of integers that are in doubt, such as the exponent of a rounded float."""

from functools import partial

import torch

from kernelfuzz._core.bounds.arithmetic import Operand
from kernelfuzz._core.bounds.ball import Ball, monotone
from kernelfuzz._core.bounds.choices import maximum, minimum
from kernelfuzz._core.bounds.rounding import Step, rounded
from kernelfuzz._core.bounds.rules import rule

# float64 cannot hold every int64, so the low bits of a larger number are not known here.
_LARGEST = 2.0**53


def _shift(sign: int, step: Step, x: Operand, places: Operand) -> Ball:
    x, places = step.ball(x), step.ball(places)
    factor = torch.exp2(sign * places.value)
    shifted = rounded(step, monotone(lambda each: (each * factor).floor_(), x))
    return shifted.unknown_at((places.spread != 0) | (x.magnitude() >= _LARGEST))


rule("__lshift__", "bitwise_left_shift", elementwise=True)(partial(_shift, 1))
rule("__rshift__", "bitwise_right_shift", elementwise=True)(partial(_shift, -1))


@rule("bitwise_not", elementwise=True)
def bitwise_not(step: Step, x: Ball) -> Ball:
    ones = torch.ones((), dtype=step.dtype)
    return rounded(step, Ball((~ones + ones).item() - x.value, x.radius))


@rule("bitwise_or", elementwise=True)
def bitwise_or(step: Step, a: Ball, b: Operand) -> Ball:
    if step.dtype != torch.bool:
        return NotImplemented  # type: ignore[no-any-return]
    return maximum(step, a, b)


@rule("bitwise_and", elementwise=True)
def bitwise_and(step: Step, x: Ball, mask: Operand) -> Ball:
    """A mask that is one run of ones keeps the order of numbers that agree above it."""
    if step.dtype == torch.bool:
        return minimum(step, x, mask)
    if not isinstance(mask, int) or mask <= 0 or (mask + (mask & -mask)) & mask:
        return NotImplemented  # type: ignore[no-any-return]
    low, high = (end.nan_to_num(0.0).long() for end in (x.low.ceil(), x.high.floor()))
    carries = low >> mask.bit_length() != high >> mask.bit_length()
    masked = monotone(lambda each: (each.nan_to_num(0.0).long() & mask).double(), x)
    return masked.unknown_at(carries | ~(x.magnitude() < _LARGEST))
