"""The rule for scaled_dot_product_attention, whichever backend torch would choose."""

import math

import torch

from kernelfuzz._core.bounds.arithmetic import add, mul
from kernelfuzz._core.bounds.ball import Ball
from kernelfuzz._core.bounds.choices import where
from kernelfuzz._core.bounds.products import matmul
from kernelfuzz._core.bounds.rounding import Step, rounded
from kernelfuzz._core.bounds.softmax import softmax


def attention(
    step: Step,
    query: Ball,
    key: Ball,
    value: Ball,
    attn_mask: Ball | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Ball:
    """The scores are fp32. The weights are rounded to the inputs' dtype, as in FlashAttention.

    A mask comes as a bias: 0 or -inf where it was boolean.
    """
    inner = step.inner
    if enable_gqa:
        heads = query.value.shape[-3]
        key, value = (
            each.moved(lambda part: part.repeat_interleave(heads // part.shape[-3], -3))
            for each in (key, value)
        )
    scale = query.value.shape[-1] ** -0.5 if scale is None else scale
    scores = matmul(inner, mul(inner, query, scale), key.moved(lambda part: part.mT))
    if is_causal:
        visible = torch.ones(scores.value.shape[-2:], device=step.device).tril_()
        scores = where(inner, Ball(visible), scores, -math.inf)
    if attn_mask is not None:
        scores = add(inner, scores, attn_mask)
    weights = softmax(step, scores, [scores.value.dim() - 1])
    del scores
    return rounded(step, matmul(inner, weights, value))
