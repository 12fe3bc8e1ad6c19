"""Causal convolutions: the bundled kernel, vLLM, SGLang and FlashInfer."""

from typing import Any

import torch

from kernelfuzz._core.layout import ALL_LAYOUTS
from kernelfuzz._ops.adapter import Adapter, Gpus
from kernelfuzz._ops.attention.adapters._terms import SOME
from kernelfuzz._ops.declare import target

_BLACKWELL = Gpus("a Blackwell GPU", ("sm_100", "sm_103"))
# A server's x is a slice of a projection, and its states lie in pages, with the channels innermost.
_SERVED = ("offset", "padded", "inner_padded", "permuted", "huge_stride", "huge_batch", "fenced")


@target(
    "causal_conv",
    options=("silu",),
    intermediates="fp32",
    empty_sequences=True,
    layouts=ALL_LAYOUTS,
    deterministic=True,
    batch_invariant=True,
    graph_capture=True,
)
def bundled(*arguments: Any, **options: Any) -> Any:
    from kernelfuzz.kernels.causal_conv import causal_conv

    return causal_conv(*arguments, **options)


def _has_packed_taps(x: Any, weight: Any, *others: Any, **options: Any) -> bool:
    return bool(weight.is_contiguous())


_TRITON: dict[str, Any] = {"accepts": _has_packed_taps, "options": ("silu",), "layouts": _SERVED}
_VLLM: dict[str, Any] = _TRITON | {
    "null_slot": 0,
    "sizes": {"W": range(2, 8), "T": SOME},
}


# It fills a tensor while it works out its grid, which the interpreter does not allow.
@target("causal_conv", empty_sequences=True, devices=("cuda",), **_VLLM)
def vllm_prefill(
    x: Any,
    weight: Any,
    bias: Any,
    states: Any,
    starts: Any,
    slots: Any,
    has_state: Any,
    silu: bool = True,
) -> Any:
    from vllm.model_executor.layers.mamba.ops.causal_conv1d import causal_conv1d_fn

    activation = "silu" if silu else None
    return causal_conv1d_fn(x.T, weight, bias, states, starts, slots, has_state, activation).T


@target("causal_conv", lengths=(1,), **_VLLM)
def vllm_decode(
    x: Any,
    weight: Any,
    bias: Any,
    states: Any,
    starts: Any,
    slots: Any,
    has_state: Any,
    silu: bool = True,
) -> Any:
    from vllm.model_executor.layers.mamba.ops.causal_conv1d import causal_conv1d_update

    states[slots[~has_state]] = 0  # a decode always has a state
    return causal_conv1d_update(x, states, weight, bias, silu, slots)


# With more than five taps, it does not compile.
@target("causal_conv", empty_sequences=True, sizes={"W": range(2, 6), "T": SOME}, **_TRITON)
def sglang_prefill(
    x: Any,
    weight: Any,
    bias: Any,
    states: Any,
    starts: Any,
    slots: Any,
    has_state: Any,
    silu: bool = True,
) -> Any:
    from sglang.kernels.ops.mamba.causal_conv1d_triton import causal_conv1d_fn

    batch = starts, starts.diff().tolist(), slots, has_state
    return causal_conv1d_fn(x.T, weight, bias, states, *batch, "silu" if silu else None).T


@target("causal_conv", lengths=(1,), **_TRITON)
def sglang_decode(
    x: Any,
    weight: Any,
    bias: Any,
    states: Any,
    starts: Any,
    slots: Any,
    has_state: Any,
    silu: bool = True,
) -> Any:
    from sglang.kernels.ops.mamba.causal_conv1d_triton import causal_conv1d_update

    states[slots[~has_state & (slots >= 0)]] = 0  # a decode always has a state
    return causal_conv1d_update(x, states, weight, bias, silu, conv_state_indices=slots)


_FLASHINFER: dict[str, Any] = {
    "sizes": {"W": (4,)},
    "dtypes": (torch.bfloat16,),
    "devices": ("cuda",),
    "layouts": _SERVED,
    "empty_sequences": True,
}


@target("causal_conv", **_FLASHINFER)
def flashinfer_prefill(
    x: Any, weight: Any, bias: Any, states: Any, starts: Any, slots: Any, has_state: Any
) -> Any:
    from flashinfer.mamba.causal_conv1d import causal_conv1d_fn

    return causal_conv1d_fn(x, weight, states, starts, slots, has_state, bias=bias)


@target("causal_conv", lengths=range(1, 9), **_FLASHINFER)
def flashinfer_decode(
    x: Any, weight: Any, bias: Any, states: Any, starts: Any, slots: Any, has_state: Any
) -> Any:
    from flashinfer.mamba.causal_conv1d import causal_conv1d_update

    states[slots[~has_state & (slots >= 0)]] = 0  # a decode always has a state
    return causal_conv1d_update(x, weight, states, slots, cu_seqlens=starts, bias=bias)


_IN_VLLM = "vllm.model_executor.layers.mamba.ops.causal_conv1d"
_IN_SGLANG = "sglang.kernels.ops.mamba.causal_conv1d_triton"
_IN_FLASHINFER = "flashinfer.mamba.causal_conv1d"
_SOURCE = "never run; checked against the source of {}"
_H100 = "run on an H100, at {}"
ADAPTERS = [
    Adapter("bundled", bundled, "kernelfuzz.kernels.causal_conv", "run on an H100"),
    Adapter("vllm.prefill", vllm_prefill, _IN_VLLM, _H100.format("0.35.0")),
    Adapter("vllm.decode", vllm_decode, _IN_VLLM, _H100.format("0.35.0")),
    Adapter("sglang.prefill", sglang_prefill, _IN_SGLANG, _H100.format("0.5.23")),
    Adapter("sglang.decode", sglang_decode, _IN_SGLANG, _H100.format("0.5.23")),
    Adapter(
        "flashinfer.prefill",
        flashinfer_prefill,
        _IN_FLASHINFER,
        _SOURCE.format("0.7.8"),
        _BLACKWELL,
    ),
    Adapter(
        "flashinfer.decode", flashinfer_decode, _IN_FLASHINFER, _SOURCE.format("0.7.8"), _BLACKWELL
    ),
]
