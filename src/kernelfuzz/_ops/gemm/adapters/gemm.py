"""GEMMs in 16 bits: the bundled kernel, vLLM, SGLang and FlashInfer."""

from typing import Any

import torch

from kernelfuzz._core.layout import ALL_LAYOUTS
from kernelfuzz._ops.adapter import NVIDIA, Adapter
from kernelfuzz._ops.declare import target

_EIGHTS = range(8, 2**31, 8)


@target("gemm", options=("split_k",), deterministic=True, graph_capture=True, layouts=ALL_LAYOUTS)
def bundled(*args: Any, **options: Any) -> Any:
    from kernelfuzz.kernels.gemm import gemm

    return gemm(*args, **options)


@target("gemm", batch_invariant=True)
def vllm_triton(a: Any, b: Any, bias: Any, out_dtype: Any) -> Any:
    from vllm.model_executor.determinism.batch_invariant import matmul_persistent

    return matmul_persistent(a, b.T, bias, out_dtype)


@target("gemm", batch_invariant=True)
def sglang(a: Any, b: Any, bias: Any, out_dtype: Any) -> Any:
    from sglang.srt.batch_invariant_ops.batch_invariant_ops import matmul_persistent

    return matmul_persistent(a, b.T, bias, out_dtype)


def _bias_only_in_bfloat16(a: Any, b: Any, bias: Any, out_dtype: Any) -> bool:
    return bias is None or out_dtype == torch.bfloat16


@target(
    "gemm",
    accepts=_bias_only_in_bfloat16,
    dtypes=(torch.bfloat16,),
    partial_sums="output",  # it leaves cuBLASLt free to choose how splits are added
    sizes={"N": _EIGHTS, "K": _EIGHTS},
    devices=("cuda",),
    layouts=("huge_batch", "fenced"),
)
def flashinfer(a: Any, b: Any, bias: Any, out_dtype: Any) -> Any:
    from flashinfer.gemm import mm_bf16

    return mm_bf16(a, b.T, bias, out_dtype=out_dtype, backend="cublaslt")


_VLLM = "vllm.model_executor.determinism.batch_invariant"
_SGLANG = "sglang.srt.batch_invariant_ops.batch_invariant_ops"
ADAPTERS = [
    Adapter("bundled", bundled, "kernelfuzz.kernels.gemm", "run on an H100"),
    Adapter("vllm.triton", vllm_triton, _VLLM, "run on an H100 at 0.35.0"),
    Adapter("sglang", sglang, _SGLANG, "run on an H100 at 0.5.23"),
    Adapter("flashinfer", flashinfer, "flashinfer.gemm:mm_bf16", "run on an H100 at 0.7.8", NVIDIA),
]
