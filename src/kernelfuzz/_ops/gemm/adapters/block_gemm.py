"""GEMMs with a scale for each block: the bundled kernel, vLLM, SGLang and FlashInfer."""

from typing import Any

import torch

from kernelfuzz._core.layout import ALL_LAYOUTS
from kernelfuzz._ops.adapter import Adapter, Gpus
from kernelfuzz._ops.declare import target
from kernelfuzz.oracles.formats import FP8

_BLOCKS = ((128, 128), (128, 128), (64, 64), (64, 128))
_WHOLE_BLOCKS = range(128, 2**31, 128)


@target(
    "block_gemm",
    dtypes=(*FP8, torch.int8),
    blocks=(*_BLOCKS, (1, 32), (48, 256)),
    deterministic=True,
    graph_capture=True,
    layouts=ALL_LAYOUTS,
)
def bundled(*args: Any) -> Any:
    from kernelfuzz.kernels.block_gemm import block_gemm

    return block_gemm(*args)


@target("block_gemm", dtypes=FP8[:1], blocks=_BLOCKS)
def vllm_triton(a: Any, b: Any, a_scale: Any, b_scale: Any, block: Any, out_dtype: Any) -> Any:
    from vllm.model_executor.layers.quantization.utils.fp8_utils import w8a8_triton_block_scaled_mm

    return w8a8_triton_block_scaled_mm(a, b, a_scale, b_scale, list(block), out_dtype)


# Both of SGLang's look their tiles up by the name of the GPU.
@target("block_gemm", dtypes=FP8[:1], blocks=_BLOCKS, devices=("cuda",))
def sglang_fp8(a: Any, b: Any, a_scale: Any, b_scale: Any, block: Any, out_dtype: Any) -> Any:
    from sglang.kernels.ops.gemm.fp8_kernel import w8a8_block_fp8_matmul_triton

    return w8a8_block_fp8_matmul_triton(a, b, a_scale, b_scale, list(block), out_dtype)


@target("block_gemm", dtypes=(torch.int8,), blocks=_BLOCKS, devices=("cuda",))
def sglang_int8(a: Any, b: Any, a_scale: Any, b_scale: Any, block: Any, out_dtype: Any) -> Any:
    from sglang.kernels.ops.gemm.int8_kernel import w8a8_block_int8_matmul

    return w8a8_block_int8_matmul(a, b, a_scale, b_scale, list(block), out_dtype)


@target(
    "block_gemm",
    dtypes=FP8[:1],
    sizes={"M": range(4, 2**31, 4), "N": _WHOLE_BLOCKS, "K": _WHOLE_BLOCKS},
    out_dtypes=(torch.bfloat16, torch.float16),
    devices=("cuda",),
    layouts=("huge_batch", "fenced"),
)
def flashinfer(a: Any, b: Any, a_scale: Any, b_scale: Any, block: Any, out_dtype: Any) -> Any:
    from flashinfer.gemm import gemm_fp8_nt_groupwise

    return gemm_fp8_nt_groupwise(a, b, a_scale, b_scale, "K", out_dtype=out_dtype)


_VLLM = "vllm.model_executor.layers.quantization.utils.fp8_utils"
_SGLANG = "sglang.kernels.ops.gemm"
_FLASHINFER = "flashinfer.gemm:gemm_fp8_nt_groupwise"
_BLACKWELL = Gpus("a Blackwell GPU", ("sm_10", "sm_12"))
_READ = "never run; checked against the source of"
ADAPTERS = [
    Adapter("bundled", bundled, "kernelfuzz.kernels.block_gemm", "run on an H100"),
    Adapter("vllm.triton", vllm_triton, _VLLM, "run on an H100 at 0.35.0"),
    Adapter("sglang.fp8", sglang_fp8, f"{_SGLANG}.fp8_kernel", "run on an H100 at 0.5.23"),
    Adapter("sglang.int8", sglang_int8, f"{_SGLANG}.int8_kernel", "run on an H100 at 0.5.23"),
    Adapter("flashinfer", flashinfer, _FLASHINFER, f"{_READ} 0.7.8", _BLACKWELL),
]
