"""Rules for matrix products and convolutions."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernelfuzz._core.bounds.arithmetic import add, mul
from kernelfuzz._core.bounds.ball import Ball, both_integers, largest
from kernelfuzz._core.bounds.casts import narrowed
from kernelfuzz._core.bounds.fusion import fused
from kernelfuzz._core.bounds.rounding import TINY, UNIT, Step, counted, precision, rounded
from kernelfuzz._core.bounds.rules import rule
from kernelfuzz._core.bounds.sums import growth, unless_overflowing

_TF32 = 2.0**-10  # the operands are truncated, not rounded


def _operand(step: Step, x: Ball) -> Ball:
    """What a term lets the kernel lose of an operand before it multiplies."""
    allowances = step.allowances
    if allowances.intermediates is not None:  # also pays for partial sums of a split K
        x = rounded(step.inner, x, 0.0)
    if allowances.tf32 and step.dtype.itemsize >= 4:
        x = x.widened(x.magnitude().mul_(_TF32))
    return x


def bilinear(
    step: Step, a: Ball, b: Ball, product: Callable[[Tensor, Tensor], Tensor], depth: int
) -> Ball:
    """Sums of `depth` products. With A = |a| + r and B = |b| + s, the radius is rB + |a|s + γAB.

    Tensor cores truncate where they add, so γ counts a whole ulp for each term, not a half.
    """
    bits = step.allowances.accumulator_bits
    share = growth(depth, 2 * UNIT if bits is None else 2.0 ** (1 - bits))
    if not step.dtype.is_floating_point:
        share = 0.0
    a, b = _operand(step, a), _operand(step, b)
    radius = product(_charged(a, share), b.magnitude())
    # This is at least γ times the sum of the products' magnitudes, which is seldom needed itself.
    may_overflow = share and not largest(radius) < share * precision(torch.float32).limit / 2
    if b.radius is not None:
        radius += product(a.value.abs(), b.radius)
    sums = Ball(product(a.value, b.value), radius)
    if not share:
        return rounded(step, sums)
    result = _flushed(step, sums, share, 2 * depth * TINY)
    integers = bits is None and both_integers(a, b)
    if not (may_overflow or integers):
        return result
    size = product(a.magnitude(), b.magnitude())
    result = unless_overflowing(result, size)
    return counted(step, result, size) if integers else result


@fused
def _charged(a: Ball, share: float) -> Tensor:
    """γA + r."""
    size = a.value.abs().mul_(share)
    return size if a.radius is None else size.add_(a.radius, alpha=1 + share)


@fused
def _flushed(step: Step, sums: Ball, share: float, most: float) -> Ball:
    """Products and sums may be flushed to zero, which loses no more than their magnitudes."""
    radius = (sums.spread / share).clamp_(max=most).add_(sums.spread)
    return rounded(step, Ball(sums.value, radius), 0.0)


@rule("matmul", "mm", "bmm", "mv", "dot", "_int_mm")
def matmul(step: Step, a: Ball, b: Ball, out_dtype: torch.dtype | None = None) -> Ball:
    batched = a.value.dim() == b.value.dim() == 3 and len(a.value) == len(b.value)
    product = torch.bmm if batched else torch.matmul  # which saves five views
    return bilinear(step, a, b, product, a.value.shape[-1])


@rule("addmm", "baddbmm", "addmv")
def addmm(step: Step, bias: Ball, a: Ball, b: Ball, *, beta: float = 1, alpha: float = 1) -> Ball:
    """The product may be rounded before the bias is added, as torch itself does on some paths."""
    product = matmul(step, a, b)
    if alpha != 1:
        product = mul(step.inner, product, alpha)
    if beta == 0:
        return rounded(step, product)
    return _with_bias(step, product, mul(step.inner, bias, beta), a.value.shape[-1])


def _with_bias(step: Step, product: Ball, bias: Ball, depth: int) -> Ball:
    """The accumulator may start from the bias, which then takes part in every addition."""
    carried = bias.widened(bias.magnitude().mul_(growth(depth, 2 * UNIT)))
    return add(step, product, dataclasses.replace(carried, exact_so_far=bias.integers))


@rule("convolution")
def convolution(step: Step, x: Ball, weight: Ball, bias: Ball | None, *options: Any) -> Ball:
    def convolve(signal: Tensor, taps: Tensor) -> Tensor:
        return torch.convolution(signal, taps, None, *options)

    shape, (*_, transposed, _, groups) = weight.value.shape, options
    depth = (shape[0] // groups if transposed else shape[1]) * math.prod(shape[2:])
    product = bilinear(step, x, weight, convolve, depth)
    if bias is None:
        return product
    by_channel = bias.moved(lambda each: each.reshape(-1, *[1] * (len(shape) - 2)))
    return _with_bias(step, product, by_channel, depth)


@rule("_scaled_mm")
def scaled_mm(
    step: Step, a: Ball, b: Ball, scale_a: Ball, scale_b: Ball, bias: Ball | None = None, *_: Any
) -> Ball:
    rows, columns = a.value.shape[0], b.value.shape[1]
    by_row = scale_a.value.numel() == 1 or scale_a.value.shape == (rows, 1)
    by_column = scale_b.value.numel() == 1 or scale_b.value.shape == (1, columns)
    if not (by_row and by_column) or step.dtype.itemsize == 1:
        return NotImplemented  # type: ignore[no-any-return]
    product = mul(step.inner, matmul(step.inner, a, b), scale_a)
    product = narrowed(step, mul(step.inner, product, scale_b))
    return product if bias is None else add(step, product, bias)
