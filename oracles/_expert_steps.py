"""The steps of an expert, each with its error. A radius of NaN means that a step may overflow."""

import math
from dataclasses import dataclass

import torch

from kernelfuzz._core.bounds.ball import Ball
from kernelfuzz.oracles._dots import DECODING_ERROR, WIDE_BITS
from kernelfuzz.oracles.formats import FP8, ROUNDOFF, lowest_bit

# Covers whatever fp32 loses by underflow or by flushing, even when a factor of 2^40 follows.
TINY = 2.0**-84
_HUGE = 2.0**120
_FP8_MAX = 448
_SCALE_FLOOR = 1 / (_FP8_MAX * 512)  # the highest that a library puts under a group's scale


@dataclass(frozen=True)
class Scales:
    values: torch.Tensor
    block: tuple[int, int]
    accumulator_bits: int


@dataclass(frozen=True)
class Product:
    ball: Ball
    magnitude: torch.Tensor  # the sum of the terms' magnitudes
    terms: torch.Tensor  # at most so many are not 0


def times(a: Ball, b: Ball) -> Ball:
    """With two roundings, as a kernel may regroup its factors."""
    size = a.magnitude() * b.magnitude()
    radius = a.spread * b.magnitude() + a.value.abs() * b.spread + 2 * ROUNDOFF * size + TINY
    return Ball(a.value * b.value, radius).unknown_at(size > _HUGE)


def _without(weight: Ball, loss: torch.Tensor) -> torch.Tensor:
    """The loss of a weighted value, as one of the value itself."""
    return (loss / weight.value.abs()).masked_fill(weight.value == 0, 0)


def stored(x: Ball, dtype: torch.dtype | None, rounding: str, weight: Ball | None = None) -> Ball:
    """x, rounded to `dtype` or not. With a `weight`, their product may be rounded as well.

    Rounding to nearest moves a number by half an ulp at most. Nor does it move it further than to
    the rounded midpoint, which is next to nothing if the midpoint needs no rounding.
    """
    if dtype is None:
        return x
    limits = torch.finfo(dtype)

    def loss(y: Ball) -> torch.Tensor:
        size = y.magnitude()
        ulp = limits.eps * size.clamp(min=limits.smallest_normal)
        to_midpoint = (y.value.to(dtype).double() - y.value).abs() + y.spread
        # Truncation costs an ulp as soon as a number is off at all.
        lost = ulp * (to_midpoint != 0) if rounding == "any" else (ulp / 2).minimum(to_midpoint)
        return lost.masked_fill(size > limits.max, math.nan)

    x = x.widened(loss(x))
    return x if weight is None else x.widened(_without(weight, loss(times(x, weight))))


def _lost_to_fp8(x: Ball, group: int) -> torch.Tensor:
    """The scale is a group's largest magnitude over 448, or the next power of two, or a floor.

    So an element moves by at most 2^-4 of itself, or by half a subnormal of the doubled scale. If
    the scale is all but a power of two, it moves no further than to the midpoint's own code.
    """
    x = x.moved(lambda values: values.view(len(values), values.shape[1] // group, group))
    size = x.magnitude()
    high = size.amax(2, keepdim=True) / _FP8_MAX
    low = (x.value.abs() - x.spread).amax(2, keepdim=True) / _FP8_MAX
    general = (size / 16).maximum(high.clamp(min=_SCALE_FLOOR) / 500).minimum(size)

    power = high.log2().round().exp2()
    # Some add 1e-8 or less to the scale, in place of a floor.
    doubt = ((high - power).maximum(power - low) + 1e-8) / power + 8 * ROUNDOFF
    code = (x.value / (2 * power)).clamp(-_FP8_MAX / 2, _FP8_MAX / 2).to(FP8[0]).double()
    to_code = (code * 2 * power - x.value).abs() + x.spread + 4 * doubt * size
    sharper = (doubt < 2**-7) & (low > 2 * _SCALE_FLOOR) & (to_code < general)
    return (to_code.where(sharper, general) + 8 * ROUNDOFF * size).flatten(1)


def quantised(x: Ball, group: int, weight: Ball | None) -> Ball:
    """x as it comes back from FP8, or as it was. It may be quantised with its `weight` on it."""
    lost = _lost_to_fp8(x, group)
    if weight is not None:
        lost = lost.maximum(_without(weight, _lost_to_fp8(times(x, weight), group)))
    return x.widened(lost)


def share_of(gate: Ball, activation: str, tanh_bits: int | None) -> Ball:
    """The activation over its argument, which rises from 0 to 1.

    Its own error is absolute, because 1 + erf and 1 + tanh cancel. 16 roundoffs cover their
    polynomials, and the 3|gate| + 8 relative ones of a sigmoid by the fast exponential.
    """

    def share(g: torch.Tensor) -> torch.Tensor:
        if activation == "gelu":
            return torch.special.ndtr(g)  # type: ignore[no-any-return]
        cubic = math.sqrt(8 / math.pi) * (g + 0.044715 * g**3)
        return (g if activation == "silu" else cubic).sigmoid()

    value = share(gate.value)
    radius = (share(gate.high) - value).maximum(value - share(gate.low))
    return Ball(value, radius + 16 * ROUNDOFF + (2.0**-tanh_bits if tanh_bits else 0))


def product(
    x: Ball, matrices: torch.Tensor, experts: torch.Tensor, scales: Scales | None = None
) -> Product:
    """Each row of x times its expert's matrix. The rows are sorted by expert.

    Each term that is not 0 costs the accumulator's last bit, as in the GEMMs.
    """
    size = x.magnitude()
    aligned = size if scales is None else _as_aligned(size, scales.block[1])
    value, radius, magnitude, terms = (size.new_empty(len(size), matrices.shape[1]) for _ in "1234")
    used, counts = (part.tolist() for part in torch.unique_consecutive(experts, return_counts=True))
    spread, start = x.spread, 0
    for expert, count in zip(used, counts, strict=True):
        rows, w = slice(start, start := start + count), matrices[expert].float().double()
        live = w != 0
        # Tensor cores align a subnormal as if it were the smallest normal.
        w_size = w.abs().clamp(min=torch.finfo(matrices.dtype).smallest_normal) * live
        if scales:
            scale = scales.values[expert].double()
            scale = scale.repeat_interleave(scales.block[0], 0).repeat_interleave(
                scales.block[1], 1
            )
            w, w_size = w * scale, w_size * scale
        value[rows], radius[rows] = x.value[rows] @ w.T, spread[rows] @ w_size.T
        magnitude[rows], terms[rows] = aligned[rows] @ w_size.T, live.sum(1)
    terms = terms.minimum((size != 0).sum(1, keepdim=True))
    share = (terms + 4) * 2.0**-WIDE_BITS
    if scales:
        # Within a block, the sum so far is cut after each 32 terms.
        losses = terms.clamp(max=scales.block[1]) + math.ceil(scales.block[1] / 32)
        share += losses * 2.0**-scales.accumulator_bits + DECODING_ERROR
        # A kernel may also multiply the weights by their scales first, and keep them in bf16.
        share += 2.0**-8 * (lowest_bit(scales.values.double()) != scales.values).any()
    ball = Ball(value, radius + share * magnitude + TINY).unknown_at(magnitude > _HUGE)
    return Product(ball, magnitude, terms)


def _as_aligned(size: torch.Tensor, group: int) -> torch.Tensor:
    """No code but 0 counts for less than FP8's smallest normal, under the doubled scale."""
    groups = size.view(len(size), size.shape[1] // group, group)
    smallest = (groups.amax(2, keepdim=True) / _FP8_MAX).clamp(min=_SCALE_FLOOR) / 32
    return (groups.maximum(smallest.minimum(16 * groups))).flatten(1)
