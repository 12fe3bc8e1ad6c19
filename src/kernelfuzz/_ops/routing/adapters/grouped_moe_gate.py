"""Grouped routers: the bundled kernel, vLLM, SGLang and aiter."""

from typing import Any

import torch

from kernelfuzz._ops.adapter import AITER_SOURCE, AMD, NVIDIA, Adapter
from kernelfuzz._ops.declare import target
from kernelfuzz._ops.routing.adapters.moe_gate import BUNDLED, TOKENS, UNGUARDED
from kernelfuzz.oracles.formats import ROUNDOFF


@target("grouped_moe_gate", **BUNDLED)
def bundled(*args: Any) -> Any:
    from kernelfuzz.kernels.grouped_moe_gate import grouped_moe_gate

    return grouped_moe_gate(*args)


def _vllm_takes(
    logits: Any, bias: Any, k: int, groups: int, top_groups: int, renormalize: bool, scale: float
) -> bool:
    if not logits.isfinite().all():  # to it, -inf means "never this expert" and not a score of 0
        return False
    # With one group a weight is (score + bias) - bias, so it keeps the rounding of that sum. Below
    # 2 that is at most one roundoff. Above, it is no fault either, unless the bias swallows every
    # score, and weights that should sum to 1 come out as 0.
    swallowed = renormalize and (logits.sigmoid() + bias == bias).all()
    return bool(groups > 1 or bias.abs().max() <= 1 or swallowed)


# It computes the scores in the logits' dtype, so only fp32 has ours.
@target(
    "grouped_moe_gate",
    accepts=_vllm_takes,
    sizes={"T": TOKENS, "k": range(1, 33), "groups": range(1, 33)},
    devices=("cuda",),
    layouts=("fenced",),
    renormalize_eps=1e-20,
    sigmoid_error=1.5 * ROUNDOFF,  # half a roundoff from its tanh, and one from that sum
)
def vllm(
    logits: Any, bias: Any, k: int, groups: int, top_groups: int, renormalize: bool, scale: float
) -> Any:
    from vllm._custom_ops import grouped_topk

    return grouped_topk(logits, groups, top_groups, k, renormalize, scale, bias, 1)


# It promises no order: for 16 of 896 experts in one group, it gives them by id.
@target("grouped_moe_gate", dtypes=BUNDLED["dtypes"], nan_rows=True, **UNGUARDED)
def sglang(
    logits: Any, bias: Any, k: int, groups: int, top_groups: int, renormalize: bool, scale: float
) -> Any:
    from sglang.kernels.ops.moe.moe_fused_gate import moe_fused_gate

    return moe_fused_gate(
        logits, bias, k, "sigmoid", 0, renormalize, scale, True, 0.0, groups, top_groups
    )


def _aiter_takes(
    logits: Any, bias: Any, k: int, groups: int, top_groups: int, renormalize: bool, scale: float
) -> bool:
    # Large batches of small groups go to a second kernel, which asserts that it is to renormalise.
    units = torch.cuda.get_device_properties(logits.device).multi_processor_count
    return bool(renormalize or len(logits) <= 212 * units or logits.shape[1] // groups > 32)


# It reads the bias in the logits' dtype, so only fp32 has ours.
@target(
    "grouped_moe_gate",
    accepts=_aiter_takes,
    sizes={"T": TOKENS, "groups": (1, 2, 4, 8)},
    devices=("cuda",),
    layouts=(),
    **UNGUARDED,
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
    Adapter(
        "vllm", vllm, "vllm._custom_ops:grouped_topk", "run on an H200 at 0.35.0 and 0.36.0", NVIDIA
    ),
    Adapter(
        "sglang",
        sglang,
        "sglang.kernels.ops.moe.moe_fused_gate",
        "run on an H200 at 0.5.23 and 1.0.1",
    ),
    Adapter("aiter", aiter, "aiter:biased_grouped_topk", AITER_SOURCE, AMD),
]
