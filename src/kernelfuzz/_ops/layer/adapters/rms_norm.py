"""RMSNorm: the bundled kernel, vLLM, SGLang, FlashInfer and Liger."""

from typing import Any

from kernelfuzz._ops.adapter import NVIDIA, Adapter
from kernelfuzz._ops.declare import target
from kernelfuzz._ops.layer.adapters._terms import (
    BUNDLED,
    ON_HOPPER,
    PACKED,
    ROW_STRIDES,
    WHOLE_VECTORS,
)

_BOTH = ["residual", "weight_offset"]


@target("rms_norm", options=_BOTH, **BUNDLED)
def bundled(x: Any, weight: Any, eps: float, **options: Any) -> Any:
    from kernelfuzz.kernels.rms_norm import rms_norm

    return rms_norm(x, weight, eps, **options)


def _has_a_packed_residual(x: Any, weight: Any, eps: float, residual: Any = None) -> bool:
    return residual is None or bool(residual.is_contiguous())


@target(
    "rms_norm",
    accepts=_has_a_packed_residual,
    options=["residual"],
    devices=("cuda",),
    layouts=ROW_STRIDES,
)
def vllm(x: Any, weight: Any, eps: float, residual: Any = None) -> Any:
    from vllm._custom_ops import fused_add_rms_norm, rms_norm

    if residual is not None:
        fused_add_rms_norm(x, residual, weight, eps)
        return x, residual
    rms_norm(out := x.new_empty(x.shape), x, weight, eps)
    return out


# With a residual, it would call the kernel above.
@target("rms_norm", intermediates="fp32", deterministic=True, batch_invariant=True)
def vllm_batch_invariant(x: Any, weight: Any, eps: float) -> Any:
    from vllm.model_executor.determinism.batch_invariant import rms_norm_batch_invariant

    return rms_norm_batch_invariant(x, weight, eps)


def _has_a_weight_and_a_residual(x: Any, weight: Any, eps: float, residual: Any = None) -> bool:
    return weight is not None and residual is not None


@target(
    "rms_norm",
    accepts=_has_a_weight_and_a_residual,
    options=["residual"],
    sizes={"D": range(16, 8193, 16)},
    devices=("cuda",),
    layouts=PACKED,
)
def sglang(x: Any, weight: Any, eps: float, residual: Any) -> Any:
    from sglang.kernels.ops.layernorm.norm import fused_add_rmsnorm

    fused_add_rmsnorm(x, residual, weight, eps)
    return x, residual


def _has_a_plain_or_gemmas_weight(x: Any, weight: Any, eps: float, **options: Any) -> bool:
    return weight is not None and options.get("weight_offset", 0) in (0, 1)


@target(
    "rms_norm",
    accepts=_has_a_plain_or_gemmas_weight,
    options=_BOTH,
    sizes={"D": WHOLE_VECTORS[:4096]},
    devices=("cuda",),
    layouts=PACKED,
)
def flashinfer(
    x: Any, weight: Any, eps: float, residual: Any = None, weight_offset: int = 0
) -> Any:
    from flashinfer import norm

    if residual is None:
        return (norm.gemma_rmsnorm if weight_offset else norm.rmsnorm)(x, weight, eps)
    fused = norm.gemma_fused_add_rmsnorm if weight_offset else norm.fused_add_rmsnorm
    fused(x, residual, weight, eps)
    return x, residual


def _has_a_weight(x: Any, weight: Any, eps: float, residual: Any = None) -> bool:
    return weight is not None


@target("rms_norm", accepts=_has_a_weight, options=["residual"], layouts=ROW_STRIDES)
def flashinfer_triton(x: Any, weight: Any, eps: float, residual: Any = None) -> Any:
    from flashinfer.triton.norm import rms_norm, rms_norm_add_residual

    if residual is not None:
        rms_norm_add_residual(x, residual, weight, eps)
        return x, residual
    rms_norm(x, weight, out := x.new_empty(x.shape), eps)
    return out


@target("rms_norm", options=["weight_offset"], sizes={"D": range(1, 65537)}, layouts=ROW_STRIDES)
def liger(x: Any, weight: Any, eps: float, weight_offset: float = 0.0) -> Any:
    from liger_kernel.ops.rms_norm import rms_norm_forward

    mode = "gemma" if weight_offset else "llama"
    return rms_norm_forward(x, weight, eps, weight_offset, mode, None)[0]


ADAPTERS = [
    Adapter("bundled", bundled, "kernelfuzz.kernels.rms_norm", "run on an H100"),
    Adapter("vllm", vllm, "vllm._custom_ops:rms_norm", ON_HOPPER.format("0.35.0"), NVIDIA),
    Adapter(
        "vllm.batch_invariant",
        vllm_batch_invariant,
        "vllm.model_executor.determinism.batch_invariant",
        ON_HOPPER.format("0.35.0"),
    ),
    Adapter(
        "sglang", sglang, "sglang.kernels.ops.layernorm.norm", ON_HOPPER.format("0.5.23"), NVIDIA
    ),
    Adapter("flashinfer", flashinfer, "flashinfer.norm", ON_HOPPER.format("0.7.8"), NVIDIA),
    Adapter(
        "flashinfer.triton",
        flashinfer_triton,
        "flashinfer.triton.norm",
        ON_HOPPER.format("0.7.8"),
    ),
    Adapter("liger", liger, "liger_kernel.ops.rms_norm", ON_HOPPER.format("0.8.7")),
]
