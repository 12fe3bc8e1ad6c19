"""Dense MQA logits: the bundled kernel, DeepGEMM and aiter."""

from typing import Any

import torch

from kernelfuzz._core.contract import ALL_LAYOUTS
from kernelfuzz._ops.adapter import Adapter
from kernelfuzz._ops.declare import target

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
    layouts=("vast",),
    reads_padding=True,
    deterministic=True,
)
def deep_gemm(q: Any, kv: Any, kv_scale: Any, weights: Any, ks: Any, ke: Any) -> Any:
    from deep_gemm import fp8_fp4_mqa_logits

    from_start = fp8_fp4_mqa_logits((q, None), (kv, kv_scale), weights, ks, ke, len(kv))
    columns = torch.arange(len(kv), device=q.device) - ks[:, None]
    return from_start.gather(1, columns.clamp(min=0))


@target(
    "mqa_logits",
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


ADAPTERS = [
    Adapter("bundled", bundled, "kernelfuzz.kernels.mqa_logits", "run on an H200"),
    Adapter("deep_gemm", deep_gemm, "deep_gemm:fp8_fp4_mqa_logits", "run on an H200 at 2.8.1"),
    Adapter(
        "aiter", aiter, "aiter.ops.triton.attention.fp8_mqa_logits", "only checked against source"
    ),
]
