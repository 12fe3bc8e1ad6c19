"""A fused MoE router: scores, the k best experts and their weights, in one launch."""

from typing import Literal

import torch

from kernelfuzz.kernels._routing import route

__all__ = ["moe_gate"]


def moe_gate(
    logits: torch.Tensor,
    k: int,
    renormalize: bool,
    *,
    scoring: Literal["softmax", "sigmoid"] = "softmax",
    bias: torch.Tensor | None = None,
    scale: float = 1.0,
    token_expert_indices: bool = False,
) -> tuple[torch.Tensor, ...]:
    """Choose each token's k experts with the highest score + bias, and weigh them by their scores.

    Returns (weights, ids): [T, k] float32 and int32, the best first. The lowest id wins a tie. A
    row with NaN gets distinct experts that exist.

    Args:
        logits: [T, E] float32, float16 or bfloat16, with any strides. E is at most 1024.
        renormalize: Divide the weights by their sum + 1e-20.
        bias: [E] float32. It moves the choice, not the weights.
        scale: Multiplies the weights, last.
        token_expert_indices: Also return vLLM's third output, whose [t, j] is j·T + t.
    """
    if scoring not in ("softmax", "sigmoid"):
        raise ValueError(f"scoring is {scoring!r}, but should be 'softmax' or 'sigmoid'")
    return route(
        *(logits, bias, k, (1, 1)),
        softmax=scoring == "softmax",
        renormalize=renormalize,
        scale=scale,
        positions=token_expert_indices,
    )
