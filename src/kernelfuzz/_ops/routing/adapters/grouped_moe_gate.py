"""Grouped routers: the bundled kernel, vLLM, SGLang and aiter."""

from typing import Any

import torch

from kernelfuzz._ops.adapter import Adapter
from kernelfuzz._ops.declare import target
from kernelfuzz._ops.routing.adapters.moe_gate import BUNDLED, TOKENS


@target("grouped_moe_gate", **BUNDLED)
def bundled(*args: Any) -> Any:
    from kernelfuzz.kernels.grouped_moe_gate import grouped_moe_gate

    return grouped_moe_gate(*args)


# It computes the scores in the logits' dtype, so only fp32 has ours.
@target(
    "grouped_moe_gate",
    sizes={"T": TOKENS, "k": range(1, 33), "groups": range(1, 33)},
    devices=("cuda",),
    layouts=("fenced",),
)
def vllm(
    logits: Any, bias: Any, k: int, groups: int, top_groups: int, renormalize: bool, scale: float
) -> Any:
    from vllm._custom_ops import grouped_topk

    return grouped_topk(logits, groups, top_groups, k, renormalize, scale, bias, 1)


@target("grouped_moe_gate", dtypes=BUNDLED["dtypes"], order="by_score", nan_rows=True)
def sglang(
    logits: Any, bias: Any, k: int, groups: int, top_groups: int, renormalize: bool, scale: float
) -> Any:
    from sglang.kernels.ops.moe.moe_fused_gate import moe_fused_gate

    return moe_fused_gate(
        logits, bias, k, "sigmoid", 0, renormalize, scale, True, 0.0, groups, top_groups
    )


# It reads the bias in the logits' dtype, so only fp32 has ours.
@target(
    "grouped_moe_gate", sizes={"T": TOKENS, "groups": (1, 2, 4, 8)}, devices=("cuda",), layouts=()
)
def aiter(
    logits: Any, bias: Any, k: int, groups: int, top_groups: int, renormalize: bool, scale: float
) -> Any:
    from aiter import biased_grouped_topk

    dtypes = (torch.float32, torch.int32)
    out = [torch.empty(len(logits), k, dtype=dtype, device=logits.device) for dtype in dtypes]
    biased_grouped_topk(logits, bias, *out, groups, top_groups, renormalize, scale)
    return out


ADAPTERS = [
    Adapter("bundled", bundled, "kernelfuzz.kernels.grouped_moe_gate", "run on an H200"),
    Adapter("vllm", vllm, "vllm._custom_ops:grouped_topk", "run on an H200 at 0.35.0"),
    Adapter("sglang", sglang, "sglang.kernels.ops.moe.moe_fused_gate", "run on an H200 at 0.5.23"),
    Adapter("aiter", aiter, "aiter:biased_grouped_topk", "only checked against source"),
]
