"""Dense MQA logits: the bundled kernel, DeepGEMM and aiter."""

from collections.abc import Callable
from typing import Any

import torch

from kernelfuzz._core.layout import ALL_LAYOUTS
from kernelfuzz._ops.adapter import AITER_SOURCE, AMD, HOPPER, Adapter, native_fp8
from kernelfuzz._ops.declare import target
from kernelfuzz.oracles.formats import FP8

# What the bundled indexer kernels all promise.
BUNDLED: dict[str, Any] = {
    "deterministic": True,
    "batch_invariant": True,
    "graph_capture": True,
    "layouts": ALL_LAYOUTS,
}


@target(
    "mqa_logits",
    dtypes=(torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.uint8),
    options=("clean_logits", "q_exponents", "kv_exponents"),
    sizes={"H": (8, 12, 16, 32, 64)},
    negative_lengths=True,
    **BUNDLED,
)
def bundled(*args: Any, **options: Any) -> Any:
    from kernelfuzz.kernels.mqa_logits import mqa_logits

    return mqa_logits(*args, **options)


@target(
    "mqa_logits",
    sizes={"M": range(1, 2**31), "H": (32, 64)},
    devices=("cuda",),
    layouts=("huge_batch",),
    reads_padding=True,
    deterministic=True,
)
def deep_gemm(q: Any, kv: Any, kv_scale: Any, weights: Any, ks: Any, ke: Any) -> Any:
    try:
        from deep_gemm import fp8_fp4_mqa_logits
    except ModuleNotFoundError:
        from vllm.third_party.deep_gemm import fp8_fp4_mqa_logits

    args = (q, None), (kv, kv_scale), weights, ks, ke
    try:
        from_start = fp8_fp4_mqa_logits(*args, clean_logits=False, max_seqlen_k=len(kv))
    except TypeError:  # newer releases never clean, and have no such argument
        from_start = fp8_fp4_mqa_logits(*args, max_seqlen_k=len(kv))
    columns = torch.arange(len(kv), device=q.device) - ks[:, None]
    return from_start.gather(1, columns.clamp(min=0))


def _aiter_takes(q: Any, *args: Any, **options: Any) -> bool:
    # On gfx942 it converts the other format, which halves the values and so loses the smallest.
    return bool(q.dtype == native_fp8(q.device))


@target(
    "mqa_logits",
    accepts=_aiter_takes,
    dtypes=FP8,
    options=("clean_logits",),
    sizes={"M": range(1, 2**31), "H": (16, 32, 64)},
    devices=("cuda",),
    layouts=("offset", "padded"),
)
def aiter(
    q: Any, kv: Any, kv_scale: Any, weights: Any, ks: Any, ke: Any, clean_logits: bool = False
) -> Any:
    from aiter.ops.triton.attention.fp8_mqa_logits import fp8_mqa_logits

    return fp8_mqa_logits(q, kv, kv_scale, weights, ks, ke, clean_logits)


def deep_gemm_adapter(function: Callable[..., Any], name: str) -> Adapter:
    """Like vLLM, it prefers a DeepGEMM that is installed by itself to the copy in vLLM's wheel.

    Blackwell's kernels take other scales and another schedule.
    """
    verified = "run on an H200 in vLLM 0.35.0 and 0.36.0, and as sgl-deep-gemm 0.1.2"
    copy = f"vllm.third_party.deep_gemm:{name}"
    return Adapter("deep_gemm", function, f"deep_gemm:{name}", verified, HOPPER, vendored=copy)


ADAPTERS = [
    Adapter("bundled", bundled, "kernelfuzz.kernels.mqa_logits", "run on an H200"),
    deep_gemm_adapter(deep_gemm, "fp8_fp4_mqa_logits"),
    Adapter("aiter", aiter, "aiter.ops.triton.attention.fp8_mqa_logits", AITER_SOURCE, AMD),
]
