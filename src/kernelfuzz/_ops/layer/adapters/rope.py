"""RoPE: the bundled kernel, vLLM, SGLang, FlashInfer and Liger."""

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

_FP32 = [torch.float32]
_FUSED = (*PACKED, "shared")
_HEAD_SIZES = (64, 128, 256, 512)


@target("rope", options=["inverse"], **BUNDLED)
def bundled(q: Any, k: Any, positions: Any, cos_sin: Any, neox: bool, **options: Any) -> Any:
    from kernelfuzz.kernels.rope import rope

    return rope(q, k, positions, cos_sin, neox, **options)


def _has_whole_groups(q: Any, k: Any, *others: Any, **options: Any) -> bool:
    return k is None or bool(q.shape[1] % k.shape[1] == 0)


@target("rope", accepts=_has_whole_groups, options=["inverse"], devices=("cuda",), layouts=_FUSED)
def vllm(q: Any, k: Any, positions: Any, cos_sin: Any, neox: bool, inverse: bool = False) -> Any:
    from vllm._custom_ops import rotary_embedding

    rotary_embedding(positions, q, k, q.shape[2], cos_sin, neox, inverse=inverse)
    return q, k


def _has_keys(q: Any, k: Any, *others: Any) -> bool:
    return k is not None


@target("rope", accepts=_has_keys, layouts=(*ROW_STRIDES, "shared"))
def vllm_mrope(q: Any, k: Any, positions: Any, cos_sin: Any, neox: bool) -> Any:
    from vllm.model_executor.layers.rotary_embedding.mrope import triton_mrope

    # Text has the same position on all three axes, among which the pairs are shared out.
    cos, sin = cos_sin[positions.expand(3, -1)].chunk(2, dim=-1)
    half, size = cos.shape[-1], q.shape[2]
    sections = [half - 2 * (half // 3), half // 3, half // 3]
    triton_mrope(q.flatten(1), k.flatten(1), cos, sin, sections, size, 2 * half, False, neox)
    return q, k


@target(
    "rope",
    accepts=_has_keys,
    table_dtypes=_FP32,
    sizes={"D": _HEAD_SIZES, "R": _HEAD_SIZES},
    devices=("cuda",),
    layouts=_FUSED,
)
def sglang(q: Any, k: Any, positions: Any, cos_sin: Any, neox: bool) -> Any:
    from sglang.kernels.ops.attention.rope import apply_rope_with_cos_sin_cache_inplace

    rotated = q[..., : cos_sin.shape[1]], k[..., : cos_sin.shape[1]]
    apply_rope_with_cos_sin_cache_inplace(*rotated, cos_sin, positions, is_neox=neox)
    return q, k


@target(
    "rope",
    accepts=_has_keys,
    table_dtypes=_FP32,
    sizes={"D": _HEAD_SIZES, "R": range(32, 513, 32)},
    devices=("cuda",),
    layouts=_FUSED,
)
def flashinfer(q: Any, k: Any, positions: Any, cos_sin: Any, neox: bool) -> Any:
    from flashinfer.rope import apply_rope_with_cos_sin_cache_inplace

    rows = q.flatten(1), k.flatten(1)
    apply_rope_with_cos_sin_cache_inplace(positions, *rows, q.shape[2], cos_sin, neox)
    return q, k


def _has_keys_and_pairs_halves(q: Any, k: Any, positions: Any, cos_sin: Any, neox: bool) -> bool:
    return k is not None and neox


@target("rope", accepts=_has_keys_and_pairs_halves, layouts=(*PACKED, "offset"))
def liger(q: Any, k: Any, positions: Any, cos_sin: Any, neox: bool) -> Any:
    from liger_kernel.ops.rope import rope_forward

    cos, sin = cos_sin[positions].chunk(2, dim=-1)
    heads_first = q.transpose(0, 1)[None], k.transpose(0, 1)[None]
    rope_forward(*heads_first, cos, sin, rotary_dim=cos_sin.shape[1])  # in place on packed tokens
    return q, k


ADAPTERS = [
    Adapter("bundled", bundled, "kernelfuzz.kernels.rope", "run on an H100"),
    Adapter("vllm", vllm, "vllm._custom_ops:rotary_embedding", ON_HOPPER.format("0.35.0"), NVIDIA),
    Adapter(
        "vllm.mrope",
        vllm_mrope,
        "vllm.model_executor.layers.rotary_embedding.mrope",
        ON_HOPPER.format("0.35.0"),
    ),
    Adapter(
        "sglang", sglang, "sglang.kernels.ops.attention.rope", ON_HOPPER.format("0.5.23"), NVIDIA
    ),
    Adapter("flashinfer", flashinfer, "flashinfer.rope", ON_HOPPER.format("0.7.8"), NVIDIA),
    Adapter("liger", liger, "liger_kernel.ops.rope", ON_HOPPER.format("0.8.7")),
]
