"""A router's scores and weights, each as the range in which an fp32 kernel's value may lie."""

from dataclasses import dataclass

import torch

from kernelfuzz.oracles.formats import ROUNDOFF, UNDERFLOW

# TensorRT-LLM and some kernels of vLLM and FlashInfer compute a sigmoid as (1 + tanh(x / 2)) / 2.
# Near -1, tanh is 2 / (1 + exp(-x)) - 1 rounded to either neighbour. These lie a roundoff apart,
# and the sigmoid halves that. Its other errors are relative ones.
SIGMOID_ERROR = ROUNDOFF / 2
# What transformers, TensorRT-LLM, FlashInfer and vLLM add to the sum, or take as its least value.
# SGLang and aiter add nothing.
RENORMALIZE_EPS = 1e-20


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


def sigmoid(logits: torch.Tensor, absolute: float = SIGMOID_ERROR) -> Range:
    # As for softmax, the exponent is rounded three times, and then come exp and the division.
    return _around(logits.sigmoid(), 3 * (-logits).clamp(min=0) + 8, absolute + UNDERFLOW)


def weights(chosen: Range, renormalize: bool, scale: float, eps: float = RENORMALIZE_EPS) -> Range:
    # The product with the scale may underflow, before the division or after it.
    low, high = (chosen.low - UNDERFLOW / scale).clamp(min=0), chosen.high
    if renormalize:
        low_rest, high_rest = (x.sum(1, keepdim=True) - x for x in (low, high))
        low, high = (low / (low + high_rest + eps)).nan_to_num(0), high / (high + low_rest)
    # One rounding for each term of the sum, two for the division, and two for the scale.
    scaled = Range((low * scale - UNDERFLOW).clamp(min=0), high * scale + UNDERFLOW)
    return scaled.rounded(low.shape[1] + 4)
