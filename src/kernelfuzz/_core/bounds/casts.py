"""Conversions to a dtype that cannot hold every value of the source's."""

import functools
import math

import torch
from torch import Tensor

from kernelfuzz._core.bounds.ball import Ball, between, largest, largest_magnitude, monotone
from kernelfuzz._core.bounds.fusion import fused
from kernelfuzz._core.bounds.rounding import (
    HALVES,
    UNIT,
    Step,
    certain_infinity,
    counted,
    epsilon,
    precision,
    rounded,
)

_EXPONENT = 0x7FF << 52  # of a float64


@functools.cache
def holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    """Whether every value of `narrow` is a value of `wide`."""
    if wide == narrow or narrow == torch.bool:
        return True
    if wide.is_complex or narrow.is_complex:
        return wide.is_complex and holds(wide.to_real(), narrow.to_real())
    if wide == torch.bool or (narrow.is_floating_point and not wide.is_floating_point):
        return False
    if not wide.is_floating_point:
        outer, inner = torch.iinfo(wide), torch.iinfo(narrow)
        return outer.min <= inner.min and inner.max <= outer.max
    if not narrow.is_floating_point:
        return torch.iinfo(narrow).max <= 2 / torch.finfo(wide).eps
    return wide.itemsize > narrow.itemsize and torch.finfo(wide).max >= torch.finfo(narrow).max


def cast(step: Step, ball: Ball) -> Ball:
    if not step.dtype.is_floating_point:
        return _to_integer(step.dtype, ball.settled())
    if step.dtype.itemsize == 1:
        return _to_fp8(step.dtype, ball.settled())
    if ball.radius is not None:
        result = _to_float(step, ball)
        return counted(step, result, ball.value.abs()) if ball.exact_so_far else result
    # The rounding of an exact value is known: a kernel either makes it or skips it.
    nearest = ball.value.to(torch.float32 if step.dtype == torch.float64 else step.dtype)
    radius = (nearest - ball.value).abs_()
    if not largest(radius) < math.inf:
        radius.nan_to_num_(0.0, math.nan)  # NaN and ±inf convert exactly; overflow is unknown
    return Ball(ball.value, radius).trimmed()


@fused
def _to_float(step: Step, ball: Ball) -> Ball:
    result = rounded(step, ball, UNIT, infinite=lambda: certain_infinity(ball))
    if not largest(result.spread) < math.inf:
        result.spread.masked_fill_(ball.value.isnan() & (ball.spread == 0), 0.0)
    return result


def narrowed(step: Step, ball: Ball) -> Ball:
    """The end of a fused operator, whose `ball` was computed in fp32."""
    return cast(step, ball) if step.dtype in HALVES else ball


def nearest_fp8(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds without leaving float64, several times faster than a CPU casts.

    Adding a number whose last place is FP8's ulp rounds to that place, with ties to even.
    """
    binade = (values.view(torch.int64) & _EXPONENT).view(torch.float64)
    info = torch.finfo(dtype)
    binade.clamp_(info.smallest_normal, 2 * info.max)
    factor = 1.5 * epsilon(dtype) / torch.finfo(torch.float64).eps
    return values.add(binade, alpha=factor).sub_(binade, alpha=factor)


@fused
def _to_fp8(dtype: torch.dtype, ball: Ball) -> Ball:
    """Rounding is monotone, so the results lie between those of the two ends.

    The ends themselves stay in the range, for a kernel that skips the rounding. That admits no
    further FP8 value, as none lies between a number and its nearest.
    """
    low, high = ball.low, ball.high
    lowest, highest = nearest_fp8(low, dtype), nearest_fp8(high, dtype)
    result = between(lowest.clamp_(max=low), highest.clamp_(min=high))
    return within_fp8(dtype, ball, result)


@fused
def within_fp8(dtype: torch.dtype, source: Ball, result: Ball) -> Ball:
    """Past the largest value some casts saturate and others give NaN, so nothing is known there."""
    limit = precision(dtype).limit
    if largest_magnitude(source) < limit:
        return result
    return result.unknown_at(~(source.magnitude() < limit))


def _to_integer(dtype: torch.dtype, ball: Ball) -> Ball:
    if dtype == torch.bool:
        surely, maybe = ball.value.abs() > ball.spread, ball.magnitude() != 0
        return between((surely | (maybe & (ball.spread == 0))).double(), maybe.double())
    result, info = monotone(torch.trunc, ball), torch.iinfo(dtype)
    fits = (result.low >= info.min) & (result.high < info.max + 1.0)
    return result if fits.all() else result.unknown_at(~fits)  # C leaves the rest undefined
