"""Gated activations: the bundled kernel, vLLM, SGLang, FlashInfer and Liger."""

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

_OPTIONS = ["limit", "alpha", "beta", "interleaved"]


@target("act_and_mul", options=_OPTIONS, **BUNDLED)
def bundled(x: Any, activation: str, **options: Any) -> Any:
    from kernelfuzz.kernels.act_and_mul import act_and_mul

    return act_and_mul(x, activation, **options)


# These three call what the layers' `forward_cuda` do, since a layer needs a model's configuration.
@target("act_and_mul", devices=("cuda",), layouts=PACKED)
def vllm(x: Any, activation: str) -> Any:
    import vllm._custom_ops  # noqa: F401 (it registers the operators)

    out = x.new_empty(len(x), x.shape[1] // 2)
    getattr(torch.ops._C, f"{activation}_and_mul")(out, x)
    return out


def _has_a_limit(x: Any, activation: str, **options: Any) -> bool:
    return "limit" in options


@target(
    "act_and_mul",
    accepts=_has_a_limit,
    options=_OPTIONS[:3],
    activations=["silu"],
    devices=("cuda",),
    layouts=PACKED,
)
def vllm_clamp(x: Any, activation: str, limit: float, alpha: float = 1, beta: float = 0) -> Any:
    import vllm._custom_ops  # noqa: F401

    out = x.new_empty(len(x), x.shape[1] // 2)
    torch.ops._C.silu_and_mul_with_clamp(out, x, limit, alpha, beta)
    return out


def _is_as_in_gpt_oss(x: Any, activation: str, **options: Any) -> bool:
    return "limit" in options and options.get("beta") == 1 and bool(options.get("interleaved"))


@target(
    "act_and_mul",
    accepts=_is_as_in_gpt_oss,
    options=_OPTIONS,
    activations=["silu"],
    devices=("cuda",),
    layouts=PACKED,
)
def vllm_oai(x: Any, activation: str, limit: float, alpha: float = 1, **fixed: Any) -> Any:
    import vllm._custom_ops  # noqa: F401

    out = x.new_empty(len(x), x.shape[1] // 2)
    torch.ops._C.swigluoai_and_mul(out, x, alpha, limit)
    return out


@target(
    "act_and_mul",
    accepts=_has_a_limit,
    options=["limit"],
    activations=["silu"],
    clamps="after",
    intermediates="fp32",
    layouts=ROW_STRIDES,
)
def vllm_step(x: Any, activation: str, limit: float) -> Any:
    from vllm.model_executor.layers.activation import swiglustep_and_mul_triton

    swiglustep_and_mul_triton(out := x.new_empty(len(x), x.shape[1] // 2), x, limit)
    return out


@target(
    "act_and_mul",
    options=["limit"],
    activations=["silu", "gelu_tanh"],
    layouts=(*PACKED, "offset"),
)
def sglang_triton(x: Any, activation: str, limit: Any = None) -> Any:
    from sglang.kernels.ops.moe.fused_moe_triton_kernels import act_and_mul_triton

    out, name = x.new_empty(len(x), x.shape[1] // 2), activation.removesuffix("_tanh")
    act_and_mul_triton(x, out, {}, activation=name, swiglu_limit=limit)
    return out


@target("act_and_mul", tanh_bits=11, devices=("cuda",), layouts=PACKED)  # it uses tanh.approx
def flashinfer(x: Any, activation: str) -> Any:
    import flashinfer.activation

    return getattr(flashinfer.activation, f"{activation}_and_mul")(x)


@target("act_and_mul", activations=["silu"], sizes={"D": range(1, 65537)})
def liger(x: Any, activation: str) -> Any:
    from liger_kernel.ops.swiglu import swiglu_forward

    return swiglu_forward(*(half.contiguous() for half in x.chunk(2, dim=1)))[2]


_OPS, _VLLM_RUN = "vllm._custom_ops", ON_HOPPER.format("0.35.0")
ADAPTERS = [
    Adapter("bundled", bundled, "kernelfuzz.kernels.act_and_mul", "run on an H100"),
    Adapter("vllm", vllm, _OPS, _VLLM_RUN, NVIDIA),
    Adapter("vllm.clamp", vllm_clamp, _OPS, _VLLM_RUN, NVIDIA),
    Adapter("vllm.oai", vllm_oai, _OPS, _VLLM_RUN, NVIDIA),
    Adapter(
        "vllm.step",
        vllm_step,
        "vllm.model_executor.layers.activation",
        ON_HOPPER.format("0.35.0"),
    ),
    Adapter(
        "sglang.triton",
        sglang_triton,
        "sglang.kernels.ops.moe.fused_moe_triton_kernels",
        ON_HOPPER.format("0.5.23"),
    ),
    Adapter("flashinfer", flashinfer, "flashinfer.activation", ON_HOPPER.format("0.7.8"), NVIDIA),
    Adapter("liger", liger, "liger_kernel.ops.swiglu", ON_HOPPER.format("0.8.7")),
]
