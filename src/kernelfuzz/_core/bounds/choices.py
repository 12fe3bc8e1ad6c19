"""Rules for steps that jump. Where a range straddles the jump, both answers are right."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kernelfuzz._core.bounds.arithmetic import Operand
from kernelfuzz._core.bounds.ball import Ball, between, monotone
from kernelfuzz._core.bounds.rounding import Step, cast
from kernelfuzz._core.bounds.rules import rule
from kernelfuzz._core.bounds.sums import Dims, axes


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
    """A comparison with NaN is unknown here, since kernels differ in how they order it."""
    a, b = step.ball(a).settled(), step.ball(b).settled()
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
    a, b, chosen = step.ball(a), step.ball(b), condition.value != 0
    result = Ball(a.value.where(chosen, b.value), a.spread.where(chosen, b.spread))
    if condition.radius is None:
        return result
    either = between(torch.minimum(a.low, b.low), torch.maximum(a.high, b.high))
    sure = condition.radius == 0
    return Ball(result.value.where(sure, either.value), result.spread.where(sure, either.spread))


@rule("masked_fill", elementwise=True, selects=True)
def masked_fill(step: Step, x: Ball, mask: Ball, filler: Operand) -> Ball:
    return where(step, mask, filler, x)


@rule("maximum", "clamp_min", elementwise=True)
def maximum(step: Step, a: Operand, b: Operand) -> Ball:
    """torch passes NaN on, where a GPU's max instruction drops it."""
    return monotone(torch.maximum, step.ball(a), step.ball(b)).unknown_if_nan()


@rule("minimum", "clamp_max", elementwise=True)
def minimum(step: Step, a: Operand, b: Operand) -> Ball:
    return monotone(torch.minimum, step.ball(a), step.ball(b)).unknown_if_nan()


@rule("clamp", "hardtanh", elementwise=True)
def clamp(step: Step, x: Ball, min: Operand | None = None, max: Operand | None = None) -> Ball:
    if min is not None and max is not None:
        return monotone(torch.clamp, x, step.ball(min), step.ball(max)).unknown_if_nan()
    return minimum(step, x, max) if max is not None else maximum(step, x, min)  # type: ignore[arg-type]


@rule("relu", elementwise=True)
def relu(step: Step, x: Ball) -> Ball:
    return maximum(step, x, 0.0)


def _extreme(
    function: Callable[..., Tensor], step: Step, x: Ball, dim: Dims = None, keepdim: bool = False
) -> Ball:
    return monotone(lambda each: function(each, axes(x, dim), keepdim), x).unknown_if_nan()


amax = rule("amax")(partial(_extreme, torch.amax))
amin = rule("amin")(partial(_extreme, torch.amin))


def _position(
    sign: int, step: Step, x: Ball, dim: int | None = None, keepdim: bool = False
) -> Ball:
    """Any element that may be the largest is right, so the range spans all of those."""
    x = x.settled() if sign > 0 else Ball(-x.value, x.settled().radius)
    if dim is None or not x.value.dim():
        x, dim = x.moved(torch.flatten), 0
    candidates = (~(x.high < x.low.amax(dim, keepdim=True))).byte()
    first = candidates.argmax(dim, keepdim)
    last = x.value.shape[dim] - 1 - candidates.flip(dim).argmax(dim, keepdim)
    return between(first.double(), last.double())


rule("argmax")(partial(_position, 1))
rule("argmin")(partial(_position, -1))


def _extreme_and_position(sign: int, step: Step, x: Ball, *args: Any) -> Ball | tuple[Ball, Ball]:
    values = (amax if sign > 0 else amin)(step, x, *args)
    return (values, _position(sign, step, x, *args)) if args else values


rule("max")(partial(_extreme_and_position, 1))
rule("min")(partial(_extreme_and_position, -1))


def _ranked(step: Step, x: Ball, dim: int, descending: bool, ties: bool) -> tuple[Ball, Ball]:
    """The kth value rises with every element. Its position is known if no other can take its rank.

    With `ties`, exactly equal elements keep the order that torch gave them.
    """
    if not x.value.dim():
        return x, Ball(torch.zeros_like(x.value))
    x, positions = x.settled(), step.result[1]
    count = positions.shape[dim]
    if not descending:
        x = Ball(-x.value, x.radius)
    kept = min(count + 1, x.value.shape[dim])
    low = x.low.topk(kept, dim).values
    high = low if x.radius is None else x.high.topk(kept, dim).values
    values = between(low.narrow(dim, 0, count), high.narrow(dim, 0, count))
    # The k largest are told from the rest if the kth lower end is above the next upper end.
    overlaps = ~(low > high.roll(-1, dim))
    if ties:
        overlaps &= ~((low == high) & (low == high).roll(-1, dim))
    overlaps.narrow(dim, max(kept - 1, 0), min(kept, 1)).fill_(False)
    doubtful = (overlaps | overlaps.roll(1, dim)).narrow(dim, 0, count)
    lost = x.high.isnan().any(dim, keepdim=True)
    values = Ball(values.value if descending else -values.value, values.radius)
    return values.unknown_at(lost), Ball(positions.double()).unknown_at(doubtful | lost)


@rule("sort")
def sort(
    step: Step, x: Ball, dim: int = -1, descending: bool = False, stable: bool | None = False
) -> tuple[Ball, Ball]:
    return _ranked(step, x, dim, descending, bool(stable))


@rule("topk")
def topk(
    step: Step, x: Ball, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Ball, Ball]:
    values, positions = _ranked(step, x, dim, largest, False)
    if sorted or k < 2:
        return values, positions
    anywhere = torch.full_like(values.value, math.nan)  # they may come in any order
    return Ball(values.value, anywhere), Ball(positions.value, anywhere)


def _boolean(step: Step, x: Ball) -> Ball:
    return cast(Step(torch.bool, step.device, step.allowances), x)


@rule("logical_not", elementwise=True, selects=True)
def logical_not(step: Step, x: Ball) -> Ball:
    return monotone(lambda each: 1 - each, _boolean(step, x))


@rule("logical_and", elementwise=True, selects=True)
def logical_and(step: Step, a: Ball, b: Ball) -> Ball:
    return minimum(step, _boolean(step, a), _boolean(step, b))


@rule("logical_or", elementwise=True, selects=True)
def logical_or(step: Step, a: Ball, b: Ball) -> Ball:
    return maximum(step, _boolean(step, a), _boolean(step, b))


@rule("any", selects=True)
def _any(step: Step, x: Ball, dim: Dims = None, keepdim: bool = False) -> Ball:
    return amax(step, _boolean(step, x), dim, keepdim)


@rule("all", selects=True)
def _all(step: Step, x: Ball, dim: Dims = None, keepdim: bool = False) -> Ball:
    return amin(step, _boolean(step, x), dim, keepdim)
