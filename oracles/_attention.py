"""The attention formula in float64, and how far from it a right kernel can be.

Such a kernel multiplies 16-bit operands and sums in fp32, in any order, in tiles or in splits. For
one query, s are the scores, p the weights, and u is the roundoff of the output's format.

1. A score is off by at most e. Its m nonzero products go through a sum that may truncate, which
   costs (m + 4)·2⁻²³ of scale·Σ|q·k|. Rounding scale·q to 16 bits or cutting it to TF32 costs
   max(u, 2⁻¹⁰) of the same, and so does that of an FP8 key times its scale. But in a lane in which
   all keys are equal, those roundings move all scores alike, and change no weight.
2. A soft cap passes e on through tanh, and an approximate tanh adds 2⁻¹⁰·|s| + 2⁻²¹·cap.
3. The exponential, with the subtraction of a maximum and a change of base, adds
   η = 2⁻²¹(1 + |s| + |lse|). A kernel may add ALiBi as slope × position, so slope × length
   joins that sum.
4. A weight is largest if its own score is e too high and all others are e too low, and the other
   way round. A kernel that divides by exp(lse) may be off by another factor of exp(η). So each
   weight moves by at most Δ, and the output by S = ΣΔ·|v|.
5. With A = Σp·|v|, rounding the weights to 16 bits costs u·A above the line and u·|out| below it.
   Partial results in 16 bits cost u·A, the last rounding u·|out|, and an FP8 value times its scale
   u·A. Each fp32 sum of N terms costs γ = (N + 16)·2⁻²⁴ of its size.
6. A weight or a result that underflows loses at most t, half the smallest subnormal. That costs
   F = Σmin(p, t)(|v| + |out|) + 3t.

So |error| ≤ S + (2u + γ)(A + |out| + S) + F to first order in u, with 3u for an FP8 cache. The lse
is off by at most log Σp·exp(e), plus what all scores share, plus u + γ + Σmin(p, t).
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

_FLUSHED = 2.0**-100  # more than all the products together that fp32 may flush to zero
_TF32 = 2.0**-10  # tensor cores cut an fp32 operand off after ten bits

Count = TypeVar("Count", Tensor, float)


def _summing(keys: Count) -> Count:
    return (keys + 16) * 2.0**-24


@dataclass(frozen=True)
class Precision:
    dtype: torch.dtype  # of q and the output
    fp8: bool = False
    # These may be applied before or after a rounding.
    k_scale: float = 1
    v_scale: float = 1

    @property
    def roundoff(self) -> float:
        return torch.finfo(self.dtype).eps / 2

    def of_sums(self, keys: Count) -> Count:
        """Step 5: the share of A, and of the output, that roundings and sums may cost."""
        return (2 + self.fp8) * self.roundoff + _summing(keys)

    @property
    def underflow(self) -> float:
        """A GPU may flush bf16's subnormals, as they are fp32's."""
        smallest = 2.0**-25 if self.dtype == torch.float16 else 2.0**-126
        return smallest * max(self.v_scale, 1 / self.v_scale)


@dataclass(frozen=True)
class Scoring:
    """What makes a score of a dot product. The tensors broadcast against [..., queries, keys]."""

    scale: float
    seen: Tensor
    softcap: float | None = None
    bias: Tensor | None = None
    largest_bias: Tensor | float = 0.0  # that a kernel may add on its way there
    sinks: Tensor | None = None

    def scores(self, dots: Tensor) -> Tensor:
        """`dots` is scale·q·k. A sink comes last, as one more key."""
        scores = self.softcap * torch.tanh(dots / self.softcap) if self.softcap else dots
        scores = scores if self.bias is None else scores + self.bias
        scores = scores.masked_fill(~self.seen, -math.inf)
        if self.sinks is None:
            return scores
        return torch.cat([scores, self.sinks.expand(*scores.shape[:-1], 1)], -1)


class Answer(NamedTuple):
    out: Tensor
    out_error: Tensor
    lse: Tensor
    lse_error: Tensor


def attend(q: Tensor, k: Tensor, v: Tensor, how: Scoring, precision: Precision) -> Answer:
    """q is [..., queries, D], and k and v are [..., keys, D]. Each query has to see a key."""
    dots = how.scale * q @ k.mT
    scores = how.scores(dots)
    lse = scores.logsumexp(-1, keepdim=True)
    weights = (scores - lse).exp()[..., : k.shape[-2]]  # a sink's value is 0
    out = weights @ v

    error, shared = _score_errors(q, k, dots, how, precision)
    lowest, highest, lse_error = _weight_ranges(scores, error, lse, how)
    moved = torch.maximum(highest - weights, weights - lowest)
    lost = highest.clamp(max=precision.underflow)
    all_lost = lost.sum(-1, keepdim=True)
    keys = how.seen.sum(-1, keepdim=True).double()
    rounding = precision.of_sums(keys)
    out_error = (moved + rounding * (weights + moved) + lost) @ v.abs()
    out_error += (rounding + all_lost) * out.abs() + 3 * precision.underflow + _FLUSHED
    lse_error += shared + precision.roundoff + _summing(keys) + all_lost
    return Answer(out, out_error, lse[..., 0], lse_error[..., 0])


def _score_errors(
    q: Tensor, k: Tensor, dots: Tensor, how: Scoring, precision: Precision
) -> tuple[Tensor, Tensor | float]:
    """Steps 1 and 2: each score's own error, and the error that all of a query's scores share."""

    def sizes(values: Tensor, factor: float = 1) -> Tensor:
        """A subnormal is rounded as coarsely as the smallest normal number. A kernel may round
        the values times this factor."""
        smallest = torch.finfo(precision.dtype).tiny / min(factor, 1)
        return values.abs().clamp(min=smallest) * (values != 0)

    q_sizes = sizes(how.scale * q, precision.k_scale)
    k_sizes = sizes(k) if precision.fp8 else k.abs()
    total = q_sizes @ k_sizes.mT
    summing = ((q != 0).sum(-1, keepdim=True).double() + 4) * 2.0**-23
    rounding = (1 + precision.fp8) * max(precision.roundoff, _TF32)
    error = (summing + rounding) * total
    if cap := how.softcap:
        capped = cap * torch.tanh(dots.abs() / cap)
        error = capped - cap * torch.tanh((dots.abs() - error) / cap)
        return error + 2.0**-10 * capped + 2.0**-21 * cap, 0.0
    if how.sinks is not None:  # a sink does not move with the other scores
        return error, 0.0
    equal = (k == k[..., :1, :]).all(-2, keepdim=True)
    shared = rounding * q_sizes @ (k_sizes[..., :1, :] * equal).mT
    return error - shared, shared


def _weight_ranges(
    scores: Tensor, error: Tensor, lse: Tensor, how: Scoring
) -> tuple[Tensor, Tensor, Tensor]:
    """Steps 3 and 4: the lowest and highest weight of each key, and the error of the lse."""
    keys = error.shape[-1]
    exponent = 2.0**-21 * (scores.nan_to_num(neginf=0).abs() + (1 + lse.abs() + how.largest_bias))
    error = torch.nn.functional.pad(error, (0, scores.shape[-1] - keys)) + exponent
    raised = scores - lse + error
    # Beyond exp(600) a key takes all the weight anyway.
    high, low = raised.clamp(max=600).exp(), (scores - lse - error).exp()
    high_sum, low_sum = high.sum(-1, keepdim=True), low.sum(-1, keepdim=True)
    # The sum of the others is a difference, which float64 knows only so well.
    lowest = low / (low + (high_sum * (1 + 2.0**-40) - high))
    highest = (high / (high + (low_sum * (1 - 2.0**-40) - low).clamp(min=0))).nan_to_num(1)
    slack = exponent.exp()
    lowest, highest = (lowest / slack)[..., :keys], (highest * slack)[..., :keys]
    return lowest, highest * how.seen, raised.logsumexp(-1, keepdim=True)
