"""Plain routers: the bundled kernel, vLLM, SGLang and aiter."""

from typing import Any

import torch

from kernelfuzz._core.layout import ALL_LAYOUTS
from kernelfuzz._ops.adapter import AITER_SOURCE, AMD, Adapter
from kernelfuzz._ops.declare import target

BUNDLED: dict[str, Any] = {
    "dtypes": (torch.float32, torch.float16, torch.bfloat16),
    "ties": "first",
    "order": "by_score",
    "sigmoid_error": 0,
    "nan_rows": True,
    "deterministic": True,
    "graph_capture": True,
    "layouts": ALL_LAYOUTS,
}
_OPTIONS = ("scoring", "bias", "scale", "token_expert_indices")
TOKENS = range(1, 2**31)
# These kernels add nothing to the divisor, and compute a sigmoid as 1 / (1 + exp(-x)).
UNGUARDED: dict[str, Any] = {"renormalize_eps": 0, "sigmoid_error": 0}


@target("moe_gate", options=_OPTIONS, **BUNDLED)
def bundled(logits: Any, k: int, renormalize: bool, **options: Any) -> Any:
    from kernelfuzz.kernels.moe_gate import moe_gate

    return moe_gate(logits, k, renormalize, **options)


# It is given no strides, and its callers keep the logits packed and aligned.
@target(
    "moe_gate",
    options=("scoring", "bias", "token_expert_indices"),
    order="by_score",
    nan_rows=True,
    sizes={"T": TOKENS},
    devices=("cuda",),
    layouts=("fenced",),
    **UNGUARDED,
)
def vllm(
    logits: Any,
    k: int,
    renormalize: bool,
    scoring: str = "softmax",
    bias: Any = None,
    token_expert_indices: bool = False,
) -> Any:
    from vllm import _custom_ops

    dtypes = (torch.float32, torch.int32, torch.int32)
    out = [torch.empty(len(logits), k, dtype=dtype, device=logits.device) for dtype in dtypes]
    route = _custom_ops.topk_softmax if scoring == "softmax" else _custom_ops.topk_sigmoid
    route(*out, logits, renormalize, bias)
    return out[: 2 + token_expert_indices]


@target("moe_gate", options=("scale",), ties="first", order="by_score", nan_rows=True, **UNGUARDED)
def sglang(logits: Any, k: int, renormalize: bool, scale: float = 1.0) -> Any:
    from sglang.kernels.ops.moe.moe_fused_gate import moe_fused_gate

    return moe_fused_gate(logits, None, k, "softmax", 0, renormalize, scale, True)


@target(
    "moe_gate",
    options=("token_expert_indices",),
    order="by_score",
    sizes={"T": TOKENS},
    devices=("cuda",),
    layouts=("padded",),
    **UNGUARDED,
)
def aiter(logits: Any, k: int, renormalize: bool, token_expert_indices: bool = False) -> Any:
    from aiter import topk_softmax

    dtypes = (torch.float32, torch.int32, torch.int32)
    out = [torch.empty(len(logits), k, dtype=dtype, device=logits.device) for dtype in dtypes]
    topk_softmax(*out, logits, renormalize)
    return out[: 2 + token_expert_indices]


ADAPTERS = [
    Adapter("bundled", bundled, "kernelfuzz.kernels.moe_gate", "run on an H200"),
    Adapter("vllm", vllm, "vllm._custom_ops:topk_softmax", "run on an H200 at 0.35.0 and 0.36.0"),
    Adapter(
        "sglang",
        sglang,
        "sglang.kernels.ops.moe.moe_fused_gate",
        "run on an H200 at 0.5.23 and 1.0.1",
    ),
    Adapter("aiter", aiter, "aiter:topk_softmax", AITER_SOURCE, AMD),
]
