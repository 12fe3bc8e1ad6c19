"""Rules for softmax and its relatives, whose numerator and denominator share their errors."""

import math
from typing import Any

import torch
from torch import Tensor

from kernelfuzz._core.bounds.ball import Ball, around, image_of
from kernelfuzz._core.bounds.fusion import fused
from kernelfuzz._core.bounds.rounding import STEP, Step, rounded
from kernelfuzz._core.bounds.rules import rule
from kernelfuzz._core.bounds.sums import Dims, axes, growth

# An exponent that is off by this much may make a weight overflow, or all of them underflow.
_HOPELESS = 14


def _finite(values: Tensor) -> Tensor:
    return values.nan_to_num_(math.nan, 0.0, 0.0)


def _exp_(values: Tensor) -> Tensor:
    """On a CPU, torch's own exp is ten times slower wherever a mask has put -inf."""
    return values.mul_(math.log2(math.e)).exp2_()


def _peak(x: Ball, dims: list[int]) -> Tensor:
    return x.high.amax(dims, keepdim=True)


@fused
def _exponent_error(step: Step, x: Ball, peak: Tensor) -> Tensor:
    """The error of x - max, as a kernel computes it.

    It may scale both by log2 e before it subtracts, so the error follows their magnitudes and
    not their difference. An online softmax subtracts a running maximum, and later the rest of
    the way. That maximum lies between x and the last one, so it is no larger than both.
    """
    share = 2 * STEP + step.inner.precision.unit
    return torch.add(_finite(peak.abs()).mul_(share), _finite(x.magnitude()), alpha=share)


def _sum_error(step: Step, x: Ball, dims: list[int], hidden: int = 0) -> float:
    """Of the denominator, in which each term may bring a rescaling as well as an addition."""
    count = math.prod(x.value.shape[each] for each in dims) + hidden
    return growth(2 * count) + 6 * STEP + 3 * step.inner.precision.unit


def _weights_and_sums(x: Ball, peak: Tensor, dims: list[int]) -> tuple[Tensor, ...]:
    low, high = _weights(x, peak)
    return low, high, low.sum(dims, keepdim=True), high.sum(dims, keepdim=True)


@fused
def _weights(x: Ball, peak: Tensor) -> tuple[Tensor, Tensor]:
    shifted = x.value - peak
    return _exp_(shifted - x.spread), _exp_(shifted.add_(x.spread))


def _shares(low: Tensor, high: Tensor, low_sum: Tensor, high_sum: Tensor) -> tuple[Tensor, Tensor]:
    """A share is least when its own score is least and the others are greatest, and the reverse.

    The 2^-50 covers float64's own error where one term is taken back out of the sum. Where all
    the least weights underflow, one whose greatest underflows too may yet have any share.
    """
    most = (high_sum * (1 + 2.0**-50) - high).add_(low)
    low_sum = low_sum.masked_fill(low_sum < 1e-250, math.nan)
    least = (low_sum * (1 - 2.0**-50) - low).clamp_(min=0).add_(high)
    return low.div_(most), high.div_(least)


def softmax(step: Step, x: Ball, dims: list[int], hidden: int = 0) -> Ball:
    """The scores' errors are common to numerator and denominator. The kernel's own need not be.

    Each numerator is off by a factor of exp(±e), and the denominator by the weighted mean of
    those factors. `hidden` counts further scores of -inf, which x leaves out.
    """
    if not x.value.numel():
        return x
    peak = _peak(x, dims)
    if x.radius is None and len(dims) == 1:
        low, high = None, x.value.softmax(dims[0])
        numerators = _numerators(step, x, peak, high)
    else:
        low, high, numerators = _shares_and_numerators(
            step, x, peak, *_weights_and_sums(x, peak, dims)
        )
    sums = numerators.sum(dims, keepdim=True), high.sum(dims, keepdim=True)
    return _quotients(step, low, high, numerators, *sums, _sum_error(step, x, dims, hidden))


@fused
def _numerators(step: Step, x: Ball, peak: Tensor, high: Tensor) -> Tensor:
    """The largest shares, with the errors of their own exponents.

    A share that is 0 in float64 stays 0 under the capped factor; in fp32 it would too, unless
    the maximum's own error is as large, which leaves the whole row without a bound.
    """
    return _exponent_error(step, x, peak).clamp_(max=300).exp_().mul_(high)


@fused
def _shares_and_numerators(
    step: Step, x: Ball, peak: Tensor, *weights: Tensor
) -> tuple[Tensor, ...]:
    low, high = _shares(*weights)
    return low, high, _numerators(step, x, peak, high)


@fused
def _quotients(
    step: Step,
    low: Tensor | None,
    high: Tensor,
    numerators: Tensor,
    numerator_sum: Tensor,
    high_sum: Tensor,
    sum_error: float,
) -> Ball:
    """A `low` of None says that the shares are exact."""
    common = numerator_sum / high_sum
    common.masked_fill_(common > math.exp(_HOPELESS), math.nan)
    slack = numerators.mul_(common * (1 + sum_error)).sub_(high)
    return rounded(step, Ball(high) if low is None else around(low, high), slack=slack)


@rule("_softmax", "_safe_softmax", by_rows=True)
def _softmax(step: Step, x: Ball, dim: int, *_: Any, **__: Any) -> Ball:
    """A row that is masked whole is unknown: some kernels give 0, and others NaN."""
    return softmax(step, x, axes(x, dim))


def _logarithm_error(step: Step, x: Ball, dims: list[int]) -> float:
    """In 16 bits, torch rounds the shifted scores, their weights, the sum and its logarithm.

    The shifted scores' weighted mean and the logarithm are each at most log n.
    """
    count = math.prod(x.value.shape[each] for each in dims)
    return (2 * step.precision.unit + STEP) * (1 + math.log(count))


@rule("logsumexp", by_rows=True)
def logsumexp(step: Step, x: Ball, dim: Dims, keepdim: bool = False) -> Ball:
    """It rises with every score, so the exponents' errors count as errors of the scores."""
    dims = axes(x, dim)
    if not x.value.numel():
        return Ball(x.value.logsumexp(dims, keepdim))
    scores = x.widened(_exponent_error(step, x, _peak(x, dims)))
    image = image_of(lambda each: each.logsumexp(dims, keepdim), scores)
    slack = torch.full_like(
        image.value, _sum_error(step, x, dims) + _logarithm_error(step, x, dims)
    )
    result = rounded(step, image, slack=slack, infinite=lambda: image.value < 0)
    peak = _finite(x.high.amax(dims, keepdim).abs_())
    return result.unknown_at(peak * 4 * STEP > _HOPELESS)


@rule("_log_softmax", by_rows=True)
def log_softmax(step: Step, x: Ball, dim: int, half_to_float: bool = False) -> Ball:
    """x - logsumexp(x). A score's own error cancels in so far as its share is near 1."""
    dims = axes(x, dim)
    if not x.value.numel():
        return x
    normaliser = logsumexp(step.inner, Ball(x.value), dims, True)
    radius = _finite(x.value.abs()).mul_(STEP).add_(normaliser.spread)
    radius += _logarithm_error(step, x, dims)
    if x.radius is not None:
        moved = x.high.logsumexp(dims, True) - normaliser.value  # the larger way, by convexity
        others = 1 - _shares(*_weights_and_sums(x, _peak(x, dims), dims))[0]
        widest = x.radius.amax(dims, keepdim=True)
        radius += torch.fmin(x.radius + moved, others.mul_(x.radius + widest))
        radius += _exponent_error(step, x, _peak(x, dims)).where(x.radius > 0, 0)
    image = Ball(x.value - normaliser.value, radius)
    return rounded(step, image, infinite=lambda: radius.isfinite())
