"""8-bit GEMMs: the bundled kernel, PyTorch, vLLM and aiter."""

from typing import Any

import torch

from kernelfuzz._core.layout import ALL_LAYOUTS
from kernelfuzz._ops.adapter import AITER_SOURCE, AMD, Adapter, Gpus, native_fp8
from kernelfuzz._ops.declare import target
from kernelfuzz.oracles.formats import FP8

BUNDLED: dict[str, Any] = {
    "options": ("preshuffled", "split_k"),
    "deterministic": True,
    "graph_capture": True,
    "layouts": ALL_LAYOUTS,
}
_FORMATS = (*FP8, torch.int8)
_VENDOR_FP8 = FP8 if torch.version.hip else FP8[:1]  # only AMD has e4m3fnuz
_SIXTEENS = range(16, 2**31, 16)
# cuBLAS and CUTLASS want 16-byte rows, and a bias only with 16-bit outputs.
_LIBRARY: dict[str, Any] = {
    "sizes": {"N": _SIXTEENS, "K": _SIXTEENS},
    "out_dtypes": (torch.bfloat16, torch.float16),
    "devices": ("cuda",),
    "layouts": ("padded", "transposed", "huge_batch", "fenced"),
}


@target("w8a8_gemm", dtypes=_FORMATS, **BUNDLED)
def bundled(*args: Any, **options: Any) -> Any:
    from kernelfuzz.kernels.w8a8_gemm import w8a8_gemm

    return w8a8_gemm(*args, **options)


@target("w8a8_gemm", dtypes=_FORMATS, per_tensor=("a", "b"), **BUNDLED)
def bundled_per_tensor(
    a: Any, b: Any, a_scale: Any, b_scale: Any, *rest: Any, **options: Any
) -> Any:
    from kernelfuzz.kernels.w8a8_gemm import w8a8_gemm

    return w8a8_gemm(a, b, a_scale[:1], b_scale[:1], *rest, **options)


def _is_native(a: Any, *args: Any, **options: Any) -> bool:
    return a.dtype in (torch.int8, native_fp8(a.device))


@target(
    "w8a8_gemm",
    accepts=_is_native,
    dtypes=_VENDOR_FP8,
    **{**_LIBRARY, "out_dtypes": (torch.bfloat16,)},
)
def scaled_mm(a: Any, b: Any, a_scale: Any, b_scale: Any, bias: Any, out_dtype: Any) -> Any:
    bias = None if bias is None else bias.to(out_dtype)
    return torch._scaled_mm(a, b.T, a_scale, b_scale.T, bias, out_dtype=out_dtype)


@target("w8a8_gemm", accepts=_is_native, dtypes=_VENDOR_FP8, per_tensor=("a", "b"), **_LIBRARY)
def scaled_mm_fast(a: Any, b: Any, a_scale: Any, b_scale: Any, bias: Any, out_dtype: Any) -> Any:
    bias = None if bias is None else bias.to(out_dtype)
    scales = a_scale[0, 0].clone(), b_scale[0, 0].clone()
    return torch._scaled_mm(a, b.T, *scales, bias, out_dtype=out_dtype, use_fast_accum=True)


_EIGHTS = range(8, 2**31, 8)


@target(
    "w8a8_gemm",
    dtypes=(torch.int8,),
    sizes={"M": range(17, 2**31), "N": _EIGHTS, "K": _EIGHTS},
    layouts=("padded", "transposed", "huge_batch", "fenced"),
)
def int_mm(a: Any, b: Any, a_scale: Any, b_scale: Any, bias: Any, out_dtype: Any) -> Any:
    out = torch._int_mm(a, b.T) * a_scale * b_scale.T
    return (out if bias is None else out + bias).to(out_dtype)


@target("w8a8_gemm", **_LIBRARY)
def vllm_cutlass(a: Any, b: Any, a_scale: Any, b_scale: Any, bias: Any, out_dtype: Any) -> Any:
    import vllm._custom_ops  # noqa: F401

    out = torch.empty(len(a), len(b), dtype=out_dtype, device=a.device)
    scales = [s[:1] if (s == s[0]).all() else s for s in (a_scale, b_scale)]
    bias = None if bias is None else bias.to(out_dtype)
    torch.ops._C.cutlass_scaled_mm(out, a, b.T, *scales, bias)
    return out


@target("w8a8_gemm")
def vllm_triton(a: Any, b: Any, a_scale: Any, b_scale: Any, bias: Any, out_dtype: Any) -> Any:
    from vllm.model_executor.layers.quantization.compressed_tensors.triton_scaled_mm import (
        triton_scaled_mm,
    )

    return triton_scaled_mm(a, b.T, a_scale, b_scale, out_dtype, bias)


def _ck_takes(a: Any, *args: Any, preshuffled: bool = False) -> bool:
    # Only FP8 weights can be preshuffled, and the default kernels for them need whole tiles.
    tiled = a.dtype != torch.int8 and a.shape[1] in range(192, 2**31, 64)
    return _is_native(a) and (tiled or not preshuffled)


# Composable Kernel may truncate to bf16 instead of rounding.
@target(
    "w8a8_gemm",
    accepts=_ck_takes,
    dtypes=_FORMATS,
    options=("preshuffled",),
    rounding="any",
    **{**_LIBRARY, "layouts": ()},
)
def aiter_ck(
    a: Any, b: Any, a_scale: Any, b_scale: Any, bias: Any, out_dtype: Any, preshuffled: bool = False
) -> Any:
    from aiter import gemm_a8w8, gemm_a8w8_bpreshuffle

    bias = None if bias is None else bias.to(out_dtype)
    if not preshuffled:
        return gemm_a8w8(a, b, a_scale, b_scale, bias, out_dtype)
    out = gemm_a8w8_bpreshuffle(a, b, a_scale, b_scale, None, out_dtype)  # it takes no bias
    return out if bias is None else out + bias


@target("w8a8_gemm", accepts=_is_native, dtypes=_FORMATS, devices=("cuda",))
def aiter_triton(a: Any, b: Any, a_scale: Any, b_scale: Any, bias: Any, out_dtype: Any) -> Any:
    from aiter.ops.triton.gemm.basic.gemm_a8w8 import gemm_a8w8

    return gemm_a8w8(a, b, a_scale, b_scale.T, bias, out_dtype)


_VLLM_TRITON = "vllm.model_executor.layers.quantization.compressed_tensors.triton_scaled_mm"
_FP8_NVIDIA = Gpus("an NVIDIA GPU with FP8", ("sm_89", "sm_9", "sm_1"))
_FP8_GPU = Gpus("a GPU with FP8", (*_FP8_NVIDIA.architectures, "gfx942", "gfx950", "gfx12"))
_KERNEL = "kernelfuzz.kernels.w8a8_gemm"
ADAPTERS = [
    Adapter("bundled", bundled, _KERNEL, "run on an H200"),
    Adapter("bundled.per_tensor", bundled_per_tensor, _KERNEL, "run on an H200"),
    Adapter("torch.scaled_mm", scaled_mm, "torch:_scaled_mm", "run on an H200 at 2.11.0", _FP8_GPU),
    Adapter(
        "torch.scaled_mm.fast",
        scaled_mm_fast,
        "torch:_scaled_mm",
        "run on an H200 at 2.11.0",
        _FP8_GPU,
    ),
    Adapter("torch.int_mm", int_mm, "torch:_int_mm", "run on an H200 at 2.11.0"),
    Adapter(
        "vllm.cutlass", vllm_cutlass, "vllm._custom_ops", "run on an H200 at 0.35.0", _FP8_NVIDIA
    ),
    Adapter(
        "vllm.triton",
        vllm_triton,
        _VLLM_TRITON,
        "run on an H200 at 0.35.0; a whole vLLM runs it only on a GPU",
    ),
    Adapter("aiter.ck", aiter_ck, "aiter:gemm_a8w8", AITER_SOURCE, AMD),
    Adapter(
        "aiter.triton",
        aiter_triton,
        "aiter.ops.triton.gemm.basic.gemm_a8w8",
        AITER_SOURCE,
        AMD,
    ),
]
