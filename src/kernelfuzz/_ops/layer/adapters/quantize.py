"""Quantisers: the bundled kernel, vLLM, SGLang and FlashInfer."""

from typing import Any

import torch

from kernelfuzz._ops.adapter import NVIDIA, Adapter
from kernelfuzz._ops.declare import target
from kernelfuzz._ops.layer.adapters._terms import (
    BUNDLED,
    ON_HOPPER,
    PACKED,
    ROW_STRIDES,
)

_E4M3, _INT8 = [torch.float8_e4m3fn], [torch.int8]
_GROUPS = {"group": (64, 128)}  # those of its models


@target("quantize", options=["scale", "ceiling", "power_of_two"], scale_floor=1e-10, **BUNDLED)
def bundled(x: Any, group: Any, dtype: Any, **options: Any) -> Any:
    from kernelfuzz.kernels.quantize import quantize

    return quantize(x, group, dtype, **options)


def _caps_tokens_only(x: Any, group: Any, dtype: Any, **options: Any) -> bool:
    return group is not None or "ceiling" not in options


@target(
    "quantize",
    accepts=_caps_tokens_only,
    options=["scale", "ceiling"],
    out_dtypes=_E4M3,
    granularities=["token", "tensor"],
    devices=("cuda",),
    layouts=PACKED,
)
def vllm_fp8(x: Any, group: Any, dtype: Any, scale: Any = None, ceiling: Any = None) -> Any:
    from vllm._custom_ops import scaled_fp8_quant

    cap = ceiling and torch.full((1,), ceiling, device=x.device)
    given = None if scale is None else scale.view(1)
    q, scales = scaled_fp8_quant(x, given, scale_ub=cap, use_per_token_if_dynamic=bool(group))
    return q, scales.view(-1, 1)


def _finds_scales_of_tokens_only(x: Any, group: Any, dtype: Any, scale: Any = None) -> bool:
    return group is not None or scale is not None


@target(
    "quantize",
    accepts=_finds_scales_of_tokens_only,
    options=["scale"],
    out_dtypes=_INT8,
    granularities=["token", "tensor"],
    devices=("cuda",),
    layouts=PACKED,
)
def vllm_int8(x: Any, group: Any, dtype: Any, scale: Any = None) -> Any:
    from vllm._custom_ops import scaled_int8_quant

    return scaled_int8_quant(x, scale)[:2]


def _has_a_kernel(x: Any, *others: Any, **options: Any) -> bool:
    """Packed rows go to its CUDA kernel, and any others to Triton."""
    return bool(not x.is_cuda or not x.is_contiguous() or x.data_ptr() % 16 == 0)


@target(
    "quantize",
    accepts=_has_a_kernel,
    options=["power_of_two"],
    out_dtypes=_E4M3,
    sizes=_GROUPS,
    layouts=ROW_STRIDES,
)
def vllm_group_fp8(x: Any, group: Any, dtype: Any, power_of_two: bool = False) -> Any:
    from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8

    return per_token_group_quant_fp8(x, group, dtype=dtype, use_ue8m0=power_of_two)


@target("quantize", out_dtypes=_INT8, granularities=["token"], layouts=ROW_STRIDES)
def vllm_token_int8(x: Any, group: Any, dtype: Any) -> Any:
    from vllm.model_executor.layers.quantization.utils.int8_utils import per_token_quant_int8

    return per_token_quant_int8(x)


# A GPU gets its CUDA kernel. The Triton one, for other devices, truncates.
@target("quantize", rounding="any", out_dtypes=_INT8, sizes=_GROUPS, layouts=PACKED)
def vllm_group_int8(x: Any, group: Any, dtype: Any) -> Any:
    from vllm.model_executor.layers.quantization.utils.int8_utils import per_token_group_quant_int8

    return per_token_group_quant_int8(x, group)


@target("quantize", out_dtypes=_INT8, granularities=["token"], layouts=(*PACKED, "offset"))
def sglang_token_int8(x: Any, group: Any, dtype: Any) -> Any:
    from sglang.kernels.ops.quantization.int8_kernel import per_token_quant_int8

    return per_token_quant_int8(x)


@target(
    "quantize",
    rounding="any",  # it truncates
    out_dtypes=_INT8,
    granularities=["group"],
    layouts=(*PACKED, "offset"),
)
def sglang_group_int8(x: Any, group: Any, dtype: Any) -> Any:
    from sglang.kernels.ops.quantization.int8_kernel import per_token_group_quant_int8

    return per_token_group_quant_int8(x, group)


@target(
    "quantize",
    options=["power_of_two"],
    out_dtypes=[*_E4M3, *_INT8],
    sizes=_GROUPS,
    devices=("cuda",),
    layouts=PACKED,
)
def flashinfer(x: Any, group: Any, dtype: Any, power_of_two: bool = False) -> Any:
    from flashinfer.quantization.fp8_quantization import per_token_group_quant_8bit

    # It gives powers of two only in columns.
    return per_token_group_quant_8bit(
        x, group, dst_dtype=dtype, column_major_scales=power_of_two, scale_ue8m0=power_of_two
    )


# The one above goes to cuTile, which needs a compiler from after CUDA 13.0. This needs only nvcc.
@target(
    "quantize",
    options=["power_of_two"],
    out_dtypes=[*_E4M3, *_INT8],
    sizes={"group": (128,)},
    devices=("cuda",),
    layouts=(*PACKED, "offset"),
)
def flashinfer_cuda(x: Any, group: Any, dtype: Any, power_of_two: bool = False) -> Any:
    from flashinfer.quantization.fp8_quantization import per_token_group_quant_8bit

    scales = {"column_major_scales": power_of_two, "scale_ue8m0": power_of_two}
    return per_token_group_quant_8bit(x, group, dst_dtype=dtype, backend="cuda", **scales)


_OPS, _UTILS = "vllm._custom_ops", "vllm.model_executor.layers.quantization.utils"
_SGLANG = "sglang.kernels.ops.quantization.int8_kernel"
_FLASHINFER = "flashinfer.quantization.fp8_quantization:per_token_group_quant_8bit"
_VLLM_RUN, _SGLANG_RUN = ON_HOPPER.format("0.35.0"), ON_HOPPER.format("0.5.23")
ADAPTERS = [
    Adapter("bundled", bundled, "kernelfuzz.kernels.quantize", "run on an H100"),
    Adapter("vllm.fp8", vllm_fp8, f"{_OPS}:scaled_fp8_quant", _VLLM_RUN, NVIDIA),
    Adapter("vllm.int8", vllm_int8, f"{_OPS}:scaled_int8_quant", _VLLM_RUN, NVIDIA),
    Adapter("vllm.group_fp8", vllm_group_fp8, f"{_UTILS}.fp8_utils", _VLLM_RUN, NVIDIA),
    Adapter("vllm.token_int8", vllm_token_int8, f"{_UTILS}.int8_utils", _VLLM_RUN),
    Adapter("vllm.group_int8", vllm_group_int8, f"{_UTILS}.int8_utils", _VLLM_RUN),
    Adapter("sglang.token_int8", sglang_token_int8, _SGLANG, _SGLANG_RUN),
    Adapter("sglang.group_int8", sglang_group_int8, _SGLANG, _SGLANG_RUN),
    Adapter("flashinfer", flashinfer, _FLASHINFER, ON_HOPPER.format("0.7.8"), NVIDIA),
    Adapter("flashinfer.cuda", flashinfer_cuda, _FLASHINFER, ON_HOPPER.format("0.7.8"), NVIDIA),
]
