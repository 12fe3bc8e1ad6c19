"""What one step of the reference may lose: its rounding, underflow and overflow."""

import functools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernelfuzz._core.bounds.allowances import Allowances
from kernelfuzz._core.bounds.ball import Ball, Constant, largest

UNIT = 2.0**-24  # the relative error of one rounding to fp32
# What any fp32 step is given: 2 ulps, the error of CUDA's and Triton's fast division. It also
# pays for a constant that was folded into a neighbour, and for a product in another order.
STEP = 4 * UNIT
TINY = 2.0**-126  # anything smaller may be flushed to zero
HALVES = (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Precision:
    unit: float  # the relative error of a rounding, beyond fp32's
    floor: float  # the absolute error of one that underflows
    limit: float  # the magnitude at which it overflows


@functools.cache
def precision(dtype: torch.dtype, intermediates: torch.dtype | None = None) -> Precision:
    if dtype == torch.bool:
        return Precision(0.0, 0.0, 2.0)
    if not dtype.is_floating_point:
        return Precision(0.0, 0.0, min(torch.iinfo(dtype).max + 1, 2.0**53))
    if intermediates not in (None, dtype):
        own, other = precision(dtype), precision(intermediates)
        return Precision(
            own.unit + other.unit, max(own.floor, other.floor), min(own.limit, other.limit)
        )
    info = torch.finfo(torch.float32 if dtype == torch.float64 else dtype)
    unit = max(epsilon(dtype) / 2, UNIT)
    return Precision(
        unit=unit if info.bits < 32 else 0.0,
        floor=max(TINY, info.smallest_normal * unit),
        limit=info.max + 2.0 ** math.floor(math.log2(info.max)) * unit,
    )


class Step(NamedTuple):
    """One operator of the reference, as a rule sees it."""

    dtype: torch.dtype  # of its result
    device: torch.device
    allowances: Allowances
    result: Any = None  # what torch itself returned

    @property
    def precision(self) -> Precision:
        return precision(self.dtype, self.allowances.intermediates)

    @property
    def inner(self) -> "Step":
        """A step inside a fused operator, which computes in fp32 and rounds once at its end."""
        dtype = torch.float32 if self.dtype.is_floating_point else self.dtype
        return Step(dtype, self.device, self.allowances)

    def ball(self, operand: Ball | float) -> Ball:
        if isinstance(operand, Ball):
            return operand
        return _constant(float(operand), self.dtype, self.device)


@functools.lru_cache(maxsize=1024)
def _constant(number: float, dtype: torch.dtype, device: torch.device) -> Ball:
    """A Python number may be used as it is, in fp32, or in the dtype of its step."""
    value = torch.tensor(number, dtype=torch.float64, device="cpu")
    error = 0.0
    if dtype.is_floating_point and math.isfinite(number):
        error = abs(value.float().item() - number) if abs(number) >= TINY else abs(number)
        if abs(number) < precision(dtype).limit:
            error = max(error, abs(value.to(dtype).item() - number))
    if not error:
        return Constant(value.to(device), numbers=(number,))
    error = error if error < math.inf else math.nan
    radius = torch.full_like(value, error)
    return Constant(value.to(device), radius.to(device), numbers=(number, error))


def rounded(
    step: Step,
    ball: Ball,
    error: float = STEP,
    *,
    slack: Tensor | None = None,
    infinite: Callable[[], Tensor] | None = None,
    exact: bool = False,
) -> Ball:
    """Adds a step's own error to `ball`, the image of its operands in exact arithmetic.

    That is `error` times the magnitude, `slack`, and one rounding to the step's dtype. Underflow
    loses at most the magnitude itself, so an exact zero stays exact. An `exact` step can only
    underflow or overflow. What overflows is unknown, except where `infinite` says that the
    operands make an infinity certain.
    """
    form = step.precision
    size = ball.magnitude()
    fits = largest(size) < form.limit
    if not step.dtype.is_floating_point:
        return ball if fits else ball.unknown_at(~(size < form.limit))
    radius = size.clamp(max=form.floor)
    if exact:  # fp16's subnormals end at 2^11 times its floor
        radius.masked_fill_(size >= 2**12 * form.floor, 0.0)
    else:
        radius.add_(size, alpha=error + form.unit)
    if ball.radius is not None:
        radius.add_(ball.radius)
    if slack is not None:
        radius.add_(slack, alpha=1 + form.unit)
    if not fits:
        radius.masked_fill_((size < form.limit).logical_not_(), math.nan)
        if infinite is not None:
            radius.masked_fill_(ball.value.isinf() & infinite(), 0.0)
    return Ball(ball.value, radius)


def certain_infinity(ball: Ball) -> Tensor:
    return ball.value.isinf() & (ball.spread == 0)


def counted(step: Step, result: Ball, magnitude: Tensor) -> Ball:
    """Marks a sum or product of integers as exact, if every partial result fits in the dtype."""
    if step.dtype.is_floating_point:
        unit = step.precision.unit
        result.exact_so_far = largest(magnitude) <= 1 / UNIT and (
            not unit or largest(result.value.abs()) <= 1 / unit
        )
    return result


def epsilon(dtype: torch.dtype) -> float:
    """torch.finfo has it wrong for e5m2fnuz, so an FP8 format's is read from its name."""
    named = re.search(r"float8_e\dm(\d)", str(dtype))
    return 2.0 ** -int(named[1]) if named else torch.finfo(dtype).eps
