"""Rules for sums, and for the means, variances and norms that are made of them."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kernelfuzz._core.bounds.arithmetic import absolute, add, div, mul, quotient, square, sub
from kernelfuzz._core.bounds.ball import NOT_NEGATIVE, Ball, largest, monotone
from kernelfuzz._core.bounds.casts import narrowed
from kernelfuzz._core.bounds.functions import power, rsqrt, sqrt
from kernelfuzz._core.bounds.fusion import fused
from kernelfuzz._core.bounds.rounding import (
    HALVES,
    STEP,
    TINY,
    UNIT,
    Step,
    counted,
    precision,
    rounded,
)
from kernelfuzz._core.bounds.rules import rule

Dims = Sequence[int] | int | None


def growth(count: float, unit: float = UNIT) -> float:
    """The error of a sum of `count` terms in any order, as a share of their magnitudes.

    It is at most (count - 1)·unit, with no term of higher order (Jeannerod and Rump, 2013).
    One step more lets a kernel scale each term rather than the sum.
    """
    return count * unit + STEP


def accumulated(step: Step, x: Ball, add_up: Callable[[Tensor], Tensor], count: int) -> Ball:
    """Any sum in which each result has at most `count` terms of x. It accumulates in fp32."""
    if not step.dtype.is_floating_point:
        return rounded(step, x.moved(add_up))
    sums, size = _sums(x, add_up)
    result = _summed(step, sums, size, float(count))
    return counted(step, result, size) if x.integers else result


def _sums(x: Ball, add_up: Callable[[Tensor], Tensor]) -> tuple[Ball, Tensor]:
    """Of the terms, and of their absolute values."""
    sums = x.moved(add_up)
    return sums, sums.value if x.origin is NOT_NEGATIVE else add_up(x.value.abs())


@fused
def _summed(step: Step, sums: Ball, size: Tensor, count: float) -> Ball:
    share = growth(count)
    radius = size.clamp(max=count * TINY)  # each partial sum may be flushed
    radius.add_(size, alpha=share)
    if sums.radius is not None:
        radius.add_(sums.radius, alpha=1 + share)
    result = rounded(step, Ball(sums.value, radius), 0.0, infinite=lambda: sums.spread.isfinite())
    return unless_overflowing(result, size)


def unless_overflowing(result: Ball, size: Tensor) -> Ball:
    """Terms that cancel may still overflow fp32 in some order."""
    limit = torch.finfo(torch.float32).max
    if largest(size) < limit:
        return result
    return result.unknown_at((size >= limit) & result.value.isfinite())


def axes(x: Ball, dim: Dims) -> list[int]:
    if isinstance(dim, int):
        dim = [dim]
    return [each % x.value.dim() for each in dim or range(x.value.dim()) if x.value.dim()]


def _count(x: Ball, dim: Dims) -> int:
    return math.prod(x.value.shape[each] for each in axes(x, dim))


@rule("sum", by_rows=True)
def total(step: Step, x: Ball, dim: Dims = None, keepdim: bool = False, **_: Any) -> Ball:
    add_up = partial(torch.sum, dim=axes(x, dim), keepdim=keepdim)
    return accumulated(step, x, add_up, _count(x, dim))


@rule("cumsum", by_rows=True)
def cumsum(step: Step, x: Ball, dim: int, **_: Any) -> Ball:
    """In 16 bits, torch's CUDA kernel rounds every partial sum. Result i has had i additions."""
    result = accumulated(step, x, partial(torch.cumsum, dim=dim), _count(x, dim))
    if step.dtype not in HALVES:
        return result
    form, size = precision(step.dtype), x.magnitude().cumsum(dim)
    if result.exact_so_far and largest(size) <= 1 / form.unit:
        return result
    error = torch.ones_like(size).cumsum(dim).sub_(1).mul_(size).mul_(form.unit)
    return result.widened(error).unknown_at(~(size + error < form.limit))


@rule("mean", by_rows=True)
def mean(step: Step, x: Ball, dim: Dims = None, keepdim: bool = False, **_: Any) -> Ball:
    dims, count = axes(x, dim), _count(x, dim)
    sums, size = _sums(x, partial(torch.sum, dim=dims, keepdim=keepdim))
    return _mean(step, sums, size, float(count), step.inner.ball(count), count.bit_count() <= 1)


@fused
def _mean(step: Step, sums: Ball, size: Tensor, count: float, divisor: Ball, exact: bool) -> Ball:
    inner = step.inner
    return narrowed(step, quotient(inner, _summed(inner, sums, size, count), divisor, exact))


def _not_negative(x: Ball) -> Ball:
    return monotone(torch.relu, x)


def cancellation(variance: Ball, centre: Ball, count: int) -> Ball:
    """E[x²] - E[x]² has the error of a sum of x², and twice that of E[x], where two passes
    have that of a sum of (x - E[x])². Both E[x²] and |E[x]|·E|x| are at most E[x]² + variance."""
    moment = centre.magnitude().square_().reshape(variance.value.shape) + variance.magnitude()
    return variance.widened(moment.mul_(3 * (growth(count) + 2 * STEP)))


def _moments(step: Step, x: Ball, dim: Dims, correction: float) -> tuple[Ball, Ball, Ball]:
    """The mean, the deviations and the variance, in two passes.

    The mean's radius r adds 2r·E|x - mean| to the variance's, which is the order of the error
    of Welford's method too.
    """
    inner, count = step.inner, _count(x, dim)
    centre = mean(inner, x, dim, True)
    deviations = sub(inner, x, centre)
    squares = total(inner, square(inner, deviations), dim, True)
    variance = _not_negative(div(inner, squares, max(count - correction, 0)))
    if step.allowances.one_pass_variance:
        variance = cancellation(variance, centre, count)
    return centre, deviations, variance


@rule("var_mean")
def var_mean(
    step: Step, x: Ball, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[Ball, ...]:
    centre, _, variance = _moments(step, x, dim, 1 if correction is None else correction)
    results = (rounded(step, variance), rounded(step, centre))
    dropped = [] if keepdim else axes(x, dim)
    return tuple(each.moved(partial(torch.squeeze, dim=dropped)) for each in results)


@rule("var", by_rows=True)
def var(step: Step, *args: Any, **kwargs: Any) -> Ball:
    return var_mean(step, *args, **kwargs)[0]


@rule("std")
def std(step: Step, *args: Any, **kwargs: Any) -> Ball:
    variance = var(step.inner, *args, **kwargs)
    return sqrt(step, variance if step.allowances.one_pass_variance else _not_negative(variance))


@rule("linalg_vector_norm", by_rows=True)
def vector_norm(
    step: Step, x: Ball, order: float = 2, dim: Dims = None, keepdim: bool = False, **_: Any
) -> Ball:
    inner = step.inner
    if order == math.inf:
        return monotone(lambda each: each.amax(axes(x, dim), keepdim), absolute(step, x))
    if order <= 0:
        return NotImplemented  # type: ignore[no-any-return]
    powers = power(inner, x if order == 2 else absolute(step, x), order)
    summed = _not_negative(total(inner, powers, dim, keepdim))
    return rounded(step, summed) if order == 1 else power(step, summed, 1 / order)


@rule("native_layer_norm")
def layer_norm(
    step: Step, x: Ball, shape: Sequence[int], weight: Ball | None, bias: Ball | None, eps: float
) -> tuple[Ball, ...]:
    inner = step.inner
    centre, result, variance = _moments(step, x, range(-len(shape), 0), 0)
    scale = rsqrt(inner, add(inner, variance, eps))
    result = _affine(step, mul(inner, result, scale), weight, bias)
    return result, rounded(step, centre), rounded(step, scale)


@rule("native_group_norm")
def group_norm(
    step: Step, x: Ball, weight: Ball | None, bias: Ball | None, *numbers: Any
) -> tuple[Ball, ...]:
    """Torch decomposes it into x·s - mean·s, which would charge the error of s on x and the mean
    rather than on their difference. Its CUDA kernel rounds the mean and s to the dtype of x."""
    batch, channels, _, groups, eps = numbers
    if not x.value.numel():
        return NotImplemented  # type: ignore[no-any-return]
    inner, grouped = step.inner, x.moved(lambda part: part.reshape(batch, groups, -1))
    centre, _, variance = _moments(step, grouped, -1, 0)
    scale = rsqrt(inner, add(inner, variance, eps))
    centre, scale = narrowed(step, centre), narrowed(step, scale)
    result = mul(inner, sub(inner, grouped, centre), scale)
    result = result.moved(lambda part: part.reshape(batch, channels, -1))
    weight, bias = (each and each.moved(lambda part: part[:, None]) for each in (weight, bias))
    return _affine(step, result, weight, bias), centre, scale


def _affine(step: Step, x: Ball, weight: Ball | None, bias: Ball | None) -> Ball:
    if weight is not None:
        x = mul(step.inner, x, weight)
    return rounded(step, x) if bias is None else add(step, x, bias)
