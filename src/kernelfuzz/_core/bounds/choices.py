"""Rules for steps that jump. Where a range straddles the jump, both answers are right."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kernelfuzz._core.bounds.arithmetic import Operand
from kernelfuzz._core.bounds.ball import Ball, between, monotone
from kernelfuzz._core.bounds.casts import cast
from kernelfuzz._core.bounds.fusion import fused
from kernelfuzz._core.bounds.rounding import Step
from kernelfuzz._core.bounds.rules import rule


def _staircase(function: Callable[[Tensor], Tensor], step: Step, x: Ball, **options: Any) -> Ball:
    if options:
        return NotImplemented  # type: ignore[no-any-return]
    return monotone(function, x.settled())


def _sign(values: Tensor) -> Tensor:
    return values.sign().where(~values.isnan(), math.nan)


for _name in ("floor", "ceil", "round", "trunc"):
    rule(_name, elementwise=True, selects=True)(partial(_staircase, getattr(torch, _name)))
rule("sign", "sgn", elementwise=True)(partial(_staircase, _sign))


def _truth(surely: Tensor, surely_not: Tensor) -> Ball:
    return between(surely.double(), (~surely_not).double())


def _compare(name: str, step: Step, a: Operand, b: Operand) -> Ball:
    """A comparison of a number with NaN may go either way, as kernels often turn one around."""
    if a is b and isinstance(a, Ball):  # x == x, as isfinite has it
        same = getattr(torch, name)(a.value, a.value)
        return _truth(same & a.spread.isfinite(), ~same & a.spread.isfinite())
    return _order(name, step.ball(a).settled(), step.ball(b).settled()).trimmed()


@fused
def _order(name: str, a: Ball, b: Ball) -> Ball:
    if name in ("lt", "le"):
        a, b = b, a
    if name in ("gt", "lt"):
        return _truth(a.low > b.high, a.high <= b.low)
    if name in ("ge", "le"):
        return _truth(a.low >= b.high, a.high < b.low)
    same, apart = (a.low == b.high) & (a.high == b.low), (a.low > b.high) | (a.high < b.low)
    return _truth(same, apart) if name == "eq" else _truth(apart, same)


COMPARISONS = ("gt", "ge", "lt", "le", "eq", "ne")
for _name in COMPARISONS:
    rule(_name, elementwise=True)(partial(_compare, _name))


def _classify(test: Callable[[Tensor], Tensor], step: Step, x: Ball) -> Ball:
    answer, known = test(x.value), x.spread.isfinite()
    return _truth(answer & known, ~answer & known)


for _name in ("isnan", "isinf", "isposinf", "isneginf"):
    rule(_name, elementwise=True, selects=True)(partial(_classify, getattr(torch, _name)))


@rule("where", elementwise=True, selects=True)
def where(step: Step, condition: Ball, a: Operand, b: Operand) -> Ball:
    return _chosen(condition, step.ball(a), step.ball(b))


@fused
def _chosen(condition: Ball, a: Ball, b: Ball) -> Ball:
    chosen = condition.value != 0
    result = Ball(a.value.where(chosen, b.value), a.spread.where(chosen, b.spread))
    if condition.radius is None:
        return result
    either = between(torch.minimum(a.low, b.low), torch.maximum(a.high, b.high))
    sure = condition.radius == 0
    return Ball(result.value.where(sure, either.value), result.spread.where(sure, either.spread))


@rule("masked_fill", elementwise=True, selects=True)
def masked_fill(step: Step, x: Ball, mask: Ball, filler: Operand) -> Ball:
    return where(step, mask, filler, x)


def _selected(select: Callable[..., Tensor], x: Ball, *others: Ball) -> Ball:
    result = _selection(select, x, *others)
    return result.trimmed() if x.radius is None else result


@fused
def _selection(select: Callable[..., Tensor], *balls: Ball) -> Ball:
    """torch passes NaN on, where a GPU's max instruction drops it."""
    return monotone(select, *balls).unknown_if_nan()


@rule("maximum", "fmax", "clamp_min", elementwise=True)
def maximum(step: Step, a: Operand, b: Operand) -> Ball:
    return _selected(torch.maximum, step.ball(a), step.ball(b))


@rule("minimum", "fmin", "clamp_max", elementwise=True)
def minimum(step: Step, a: Operand, b: Operand) -> Ball:
    return _selected(torch.minimum, step.ball(a), step.ball(b))


@rule("clamp", "hardtanh", elementwise=True)
def clamp(step: Step, x: Ball, min: Operand | None = None, max: Operand | None = None) -> Ball:
    if min is not None and max is not None:
        numbers = not isinstance(min, Ball) and not isinstance(max, Ball)
        if numbers and x.radius is not None and x.value.is_cpu:
            return _clamp_to_numbers(x, step.ball(min), step.ball(max))
        return _selected(torch.clamp, x, step.ball(min), step.ball(max))
    return minimum(step, x, max) if max is not None else maximum(step, x, min)  # type: ignore[arg-type]


def _clamp_to_numbers(x: Ball, least: Ball, most: Ball) -> Ball:
    """Works only on the elements that come near a limit, which in a quantiser are few."""
    inside = (x.low >= least.high).logical_and_(x.high <= most.low)
    near = inside.logical_not_().flatten().nonzero()[:, 0]
    clamped = monotone(torch.clamp, x.moved(lambda part: part.take(near)), least, most)
    return Ball(x.value.put(near, clamped.value), x.spread.put(near, clamped.spread))


@rule("relu", elementwise=True)
def relu(step: Step, x: Ball) -> Ball:
    return maximum(step, x, 0.0)


def boolean(step: Step, x: Ball) -> Ball:
    return cast(Step(torch.bool, step.device, step.allowances), x)


@rule("logical_not", elementwise=True, selects=True)
def logical_not(step: Step, x: Ball) -> Ball:
    x = boolean(step, x)
    return Ball(1 - x.value, x.radius)


@rule("logical_and", elementwise=True, selects=True)
def logical_and(step: Step, a: Ball, b: Ball) -> Ball:
    return minimum(step, boolean(step, a), boolean(step, b))


@rule("logical_or", elementwise=True, selects=True)
def logical_or(step: Step, a: Ball, b: Ball) -> Ball:
    return maximum(step, boolean(step, a), boolean(step, b))


@rule("signbit", elementwise=True, selects=True)
def signbit(step: Step, x: Ball) -> Ball:
    negative = x.value.signbit()
    sure = (x.value.abs() > x.spread) | (x.spread == 0)
    return _truth(negative & sure, ~negative & sure)
