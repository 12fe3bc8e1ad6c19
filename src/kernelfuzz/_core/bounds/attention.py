"""The rule for scaled_dot_product_attention, whichever backend torch would choose."""

import math
from collections.abc import Callable
from functools import partial
from operator import itemgetter

import torch
from torch import Tensor

from kernelfuzz._core.bounds.arithmetic import add, mul
from kernelfuzz._core.bounds.ball import Ball, largest
from kernelfuzz._core.bounds.choices import where
from kernelfuzz._core.bounds.fusion import fused
from kernelfuzz._core.bounds.products import bilinear, matmul
from kernelfuzz._core.bounds.rounding import Step, rounded
from kernelfuzz._core.bounds.softmax import softmax

Combine = Callable[[Step, Ball, Ball], Ball]

_SCORES = {"cpu": 2**18}  # held at one time; 2^24 on other devices
_CAUSAL_ROWS = {"cpu": 128}
_rounded = fused(rounded)


def attention(
    step: Step,
    read: Callable[[Tensor], Ball],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Ball:
    """The scores are fp32. The weights are rounded to the inputs' dtype, as in FlashAttention.

    It takes a few heads at a time, as the scores of all of them may not fit in memory.
    """
    rows, columns = query.shape[-2], key.shape[-2]
    batch = step.result.shape[:-2]
    scale = max(query.shape[-1], 1) ** -0.5 if scale is None else scale
    keys, values = read(key), read(value)
    if enable_gqa:
        keys, values = (
            each.moved(lambda part: part.repeat_interleave(query.shape[-3] // part.shape[-3], -3))
            for each in (keys, values)
        )
    if is_causal:
        attn_mask = torch.ones(rows, columns, dtype=torch.bool, device=step.device).tril_()
    bias, combine = _bias(step, read, attn_mask)
    operands = [mul(step.inner, read(query), scale), keys, values, *([bias] if bias else [])]

    def by_head(part: Tensor) -> Tensor:
        matrix = part.shape[-2:]
        return part.expand(*batch, *matrix).reshape(math.prod(batch), *matrix)

    operands = [each.moved(by_head) for each in operands]
    heads = max(_SCORES.get(step.device.type, 2**24) // max(rows * columns, 1), 1)
    skips = is_causal and rows > _causal_rows(step) and _all_fit(step, *operands[:3])
    attend = partial(_attend_causally if skips else _attend, step, combine)
    if heads >= math.prod(batch):
        return attend(*operands)
    results = [
        attend(*(each.moved(itemgetter(slice(start, start + heads))) for each in operands))
        for start in range(0, math.prod(batch), heads)
    ]
    return _joined(results, 0)


def _bias(
    step: Step, read: Callable[[Tensor], Ball], mask: Tensor | None
) -> tuple[Ball | None, Combine]:
    """What a mask adds to the scores, and the rule for adding it."""
    if mask is None:
        return None, add
    ball = read(mask.view(1, -1) if mask.dim() < 2 else mask)
    if mask.dtype != torch.bool:
        return ball, add
    if ball.radius is None:
        return Ball(1 - ball.value.reciprocal()), _masked  # 0 or -inf
    return where(step, ball, 0.0, -math.inf), add


@fused
def _masked(step: Step, scores: Ball, bias: Ball) -> Ball:
    """Adding 0 or -inf rounds nothing. A hidden score that is unknown may be NaN, and stays so."""
    shown = (bias.value + 1).clamp_(min=0)
    return Ball(scores.value + bias.value, scores.spread * shown)


def _causal_rows(step: Step) -> int:
    return _CAUSAL_ROWS.get(step.device.type, 2**12)


def _joined(parts: list[Ball], dim: int) -> Ball:
    values, radii = [each.value for each in parts], [each.spread for each in parts]
    return Ball(torch.cat(values, dim), torch.cat(radii, dim))


def _attend(
    step: Step,
    combine: Combine,
    query: Ball,
    key: Ball,
    value: Ball,
    bias: Ball | None = None,
    hidden: int = 0,
) -> Ball:
    """`hidden` counts further keys, which are masked for all of these queries."""
    scores = matmul(step.inner, query, key.moved(lambda part: part.mT))
    if bias is not None:
        scores = combine(step.inner, scores, bias)
    weights, depth = softmax(step, scores, [2], hidden), key.value.shape[1] + hidden
    return _rounded(step, bilinear(step.inner, weights, value, torch.bmm, depth))


def _all_fit(step: Step, query: Ball, key: Ball, value: Ball) -> bool:
    """Otherwise a masked key or value may turn a result into NaN, and cannot be left out."""
    sizes = [1 + largest(each.magnitude()) for each in (query, key, value)]
    return 2 * (sizes[0] * sizes[1] * query.value.shape[-1] + sizes[2]) < step.inner.precision.limit


def _attend_causally(
    step: Step, combine: Combine, query: Ball, key: Ball, value: Ball, bias: Ball
) -> Ball:
    """The same bound, from a few queries at a time and only the keys that they see."""
    rows, columns, results = query.value.shape[1], key.value.shape[1], []
    count = _causal_rows(step)
    for start in range(0, rows, count):
        own, seen = slice(start, start + count), slice(start + count)
        queries = query.moved(itemgetter((slice(None), own)))
        keys, values = (each.moved(itemgetter((slice(None), seen))) for each in (key, value))
        mask = bias.moved(itemgetter((slice(None), own, seen)))
        results.append(
            _attend(step, combine, queries, keys, values, mask, max(columns - start - count, 0))
        )
    return _joined(results, 1)
