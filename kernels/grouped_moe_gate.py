"""DeepSeek-V3's grouped router, in one launch."""

import torch

from kernelfuzz.kernels._routing import route

__all__ = ["grouped_moe_gate"]


def grouped_moe_gate(
    logits: torch.Tensor,
    bias: torch.Tensor,
    k: int,
    groups: int,
    top_groups: int,
    renormalize: bool,
    scale: float,
) -> tuple[torch.Tensor, ...]:
    """Rank experts by sigmoid(logits) + bias, and groups by the sum of their two best experts.
    Choose the k best experts of the `top_groups` best groups, and weigh them by their sigmoids.

    Returns (weights, ids) as `moe_gate` does. The lowest id wins a tie, among groups too.

    Args:
        logits: [T, E] float32, float16 or bfloat16, with any strides. E is at most 1024.
        bias: [E] float32.
        groups: They are contiguous, and hold at least 2 experts each.
        renormalize: Divide the weights by their sum + 1e-20.
        scale: Multiplies the weights, last.
    """
    return route(
        logits, bias, k, (groups, top_groups), softmax=False, renormalize=renormalize, scale=scale
    )
