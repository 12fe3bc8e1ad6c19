"""A router's scores and weights, each as the range in which an fp32 kernel's value may lie."""

from dataclasses import dataclass

import torch

from kernelfuzz.oracles.formats import ROUNDOFF, UNDERFLOW


@dataclass(frozen=True)
class Range:
    low: torch.Tensor
    high: torch.Tensor

    def gather(self, ids: torch.Tensor) -> "Range":
        return Range(self.low.gather(1, ids), self.high.gather(1, ids))

    def rounded(self, times: int = 1) -> "Range":
        slack = times * ROUNDOFF
        return Range(self.low - slack * self.low.abs(), self.high + slack * self.high.abs())


def _around(value: torch.Tensor, roundings: torch.Tensor, absolute: float) -> Range:
    factor = (roundings * ROUNDOFF).clamp(max=32).exp()  # errors in an exponent compound
    return Range((value / factor - absolute).clamp(min=0), value * factor + absolute)


def softmax(logits: torch.Tensor) -> Range:
    """Up to a factor that the whole row shares: the rounding of its sum."""
    peak = logits.amax(1, keepdim=True)
    # The subtraction, log2(e) and the product with it each round the exponent, and in
    # exp(x - logsumexp(x)) at the size of the peak. Then come exp's 2 ulps and the division's.
    roundings = 3 * (peak - logits + peak.abs()) + 8
    return _around(logits.softmax(1), roundings, UNDERFLOW)


def sigmoid(logits: torch.Tensor) -> Range:
    # vLLM and TensorRT-LLM compute (1 + tanh(x / 2)) / 2, whose 2 ulps are those of 1.
    return _around(logits.sigmoid(), 3 * (-logits).clamp(min=0) + 8, 2 * ROUNDOFF)


def weights(chosen: Range, renormalize: bool, scale: float) -> Range:
    low, high = chosen.low, chosen.high
    if renormalize:
        low_rest, high_rest = (x.sum(1, keepdim=True) - x for x in (low, high))
        # Kernels keep the sum from 0 with a guard, 1e-20 as a rule. Anything below u passes.
        low, high = low / (low + high_rest + ROUNDOFF), high / (high + low_rest)
    # One rounding for each term of the sum, two for the division, and two for the scale.
    return Range(low * scale, high * scale + UNDERFLOW).rounded(low.shape[1] + 4)
