"""Rules for the largest elements of a tensor, and for their positions."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kernelfuzz._core.bounds.ball import Ball, between, monotone
from kernelfuzz._core.bounds.choices import boolean
from kernelfuzz._core.bounds.rounding import Step
from kernelfuzz._core.bounds.rules import rule
from kernelfuzz._core.bounds.sums import Dims, axes


def _extreme(
    function: Callable[..., Tensor], step: Step, x: Ball, dim: Dims = None, keepdim: bool = False
) -> Ball:
    return monotone(lambda each: function(each, axes(x, dim), keepdim), x).unknown_if_nan()


amax = rule("amax", by_rows=True)(partial(_extreme, torch.amax))
amin = rule("amin", by_rows=True)(partial(_extreme, torch.amin))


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


@rule("any", selects=True)
def _any(step: Step, x: Ball, dim: Dims = None, keepdim: bool = False) -> Ball:
    return amax(step, boolean(step, x), dim, keepdim)


@rule("all", selects=True)
def _all(step: Step, x: Ball, dim: Dims = None, keepdim: bool = False) -> Ball:
    return amin(step, boolean(step, x), dim, keepdim)


@rule("cummax")
def cummax(step: Step, x: Ball, dim: int) -> tuple[Ball, Ball]:
    values = monotone(lambda each: each.cummax(dim).values, x).unknown_if_nan()
    positions = step.result[1].double()
    return values, Ball(positions, positions * math.nan)
