"""Merges of attention states: the bundled kernel, vLLM, SGLang and FlashInfer."""

from typing import Any

from kernelfuzz._core.layout import ALL_LAYOUTS
from kernelfuzz._ops.adapter import HOPPER, NVIDIA, Adapter
from kernelfuzz._ops.attention.adapters._terms import ON_SGLANG, ON_VLLM, SOME
from kernelfuzz._ops.declare import target

_PACKED = ("huge_batch", "fenced")
_FLASHINFER_SIZES = {"T": SOME, "D": (64, 128, 256, 512)}


@target(
    "merge_states",
    empty_rows="zero",
    layouts=ALL_LAYOUTS,
    deterministic=True,
    batch_invariant=True,
    graph_capture=True,
)
def bundled(a: Any, a_lse: Any, b: Any, b_lse: Any) -> Any:
    from kernelfuzz.kernels.merge_states import merge_states

    return merge_states(a, a_lse, b, b_lse)


def _has_one_head_stride(a: Any, a_lse: Any, b: Any, b_lse: Any) -> bool:
    """vLLM knows the stride of a's heads, and takes all others of a and b to follow from that."""
    return bool(a.stride() == b.stride() == (a.shape[1] * a.stride(1), a.stride(1), 1))


def _has_whole_vectors(a: Any, a_lse: Any, b: Any, b_lse: Any) -> bool:
    """Its CUDA kernel, which it takes where D is a multiple of 8, also loads 16 bytes at a time."""
    aligned = a.stride(1) % 8 == a.data_ptr() % 16 == b.data_ptr() % 16 == 0
    return _has_one_head_stride(a, a_lse, b, b_lse) and bool(aligned or a.shape[2] % 8)


_VLLM_LAYOUTS = (*_PACKED, "inner_padded", "transposed")


@target(
    "merge_states",
    accepts=_has_whole_vectors,
    empty_rows="zero",
    sizes={"T": SOME},
    layouts=_VLLM_LAYOUTS,
)
def vllm(a: Any, a_lse: Any, b: Any, b_lse: Any) -> Any:
    from vllm.v1.attention.ops.merge_attn_states import merge_attn_states

    out, lse = a.new_empty(a.shape), a_lse.new_empty(a_lse.T.shape)  # its lse are [H, T]
    merge_attn_states(out, a, a_lse.T, b, b_lse.T, lse)
    return out, lse.T


@target(
    "merge_states",
    accepts=_has_one_head_stride,
    empty_rows="zero",
    layouts=(*_VLLM_LAYOUTS, "offset"),
)
def vllm_triton(a: Any, a_lse: Any, b: Any, b_lse: Any) -> Any:
    from vllm.v1.attention.ops.triton_merge_attn_states import merge_attn_states

    out, lse = a.new_empty(a.shape), a_lse.new_empty(a_lse.T.shape)
    merge_attn_states(out, a, a_lse.T, b, b_lse.T, lse)
    return out, lse.T


@target(
    "merge_states",
    accepts=_has_whole_vectors,
    empty_rows="zero",
    sizes={"T": SOME, "D": range(8, 2**16, 8)},
    devices=("cuda",),
    layouts=_VLLM_LAYOUTS,
)
def vllm_cuda(a: Any, a_lse: Any, b: Any, b_lse: Any) -> Any:
    from vllm._custom_ops import merge_attn_states

    out, lse = a.new_empty(a.shape), a_lse.new_empty(a_lse.T.shape)
    merge_attn_states(out, a, a_lse.T, b, b_lse.T, lse)
    return out, lse.T


# Like vLLM's wrapper, it chooses by D.
@target("merge_states", sizes={"T": SOME}, layouts=_PACKED)
def sglang(a: Any, a_lse: Any, b: Any, b_lse: Any) -> Any:
    from sglang.srt.layers.attention.merge_state import merge_state

    return merge_state(a, a_lse, b, b_lse)


@target("merge_states", empty_rows="ignored", layouts=(*_PACKED, "offset"))
def sglang_triton(a: Any, a_lse: Any, b: Any, b_lse: Any) -> Any:
    from sglang.kernels.ops.attention.merge_state import merge_state_triton

    return merge_state_triton(a, a_lse, b, b_lse)


# Its caller passes what FlashInfer's attention returns, and it chooses a kernel by H.
@target("merge_states", sizes=_FLASHINFER_SIZES, devices=("cuda",), layouts=_PACKED)
def sglang_flashinfer(a: Any, a_lse: Any, b: Any, b_lse: Any) -> Any:
    from math import log

    from sglang.srt.layers.attention.flashinfer_backend import _safe_merge_state

    out, lse = _safe_merge_state(a, a_lse / log(2), b, b_lse / log(2))
    return out, lse * log(2)


def _fits_one_block(a: Any, *others: Any) -> bool:
    """A token's heads share one block of threads, each of which has 8 elements or more."""
    return bool(a.shape[1] * min(a.shape[2] // 8, 32) <= 1024)


@target(
    "merge_states",
    accepts=_fits_one_block,
    empty_rows="zero",
    sizes=_FLASHINFER_SIZES,
    devices=("cuda",),
    layouts=_PACKED,
)
def flashinfer(a: Any, a_lse: Any, b: Any, b_lse: Any) -> Any:
    from math import log

    from flashinfer.cascade import merge_state

    out, lse = merge_state(a, a_lse / log(2), b, b_lse / log(2))  # its lse have base 2
    return out, lse * log(2)


@target("merge_states", empty_rows="ignored", devices=("cuda",), layouts=("fenced", "offset"))
def flashinfer_triton(a: Any, a_lse: Any, b: Any, b_lse: Any) -> Any:
    from math import log

    from flashinfer.triton.cascade import merge_state

    out, lse = merge_state(a, a_lse / log(2), b, b_lse / log(2))
    return out, lse * log(2)


_VLLM, _SGLANG = "vllm.v1.attention.ops", "sglang.srt.layers.attention"
_ON_FLASHINFER = "run on an H100 at 0.7.8"
ADAPTERS = [
    Adapter("bundled", bundled, "kernelfuzz.kernels.merge_states", "run on an H100"),
    Adapter("vllm", vllm, f"{_VLLM}.merge_attn_states", ON_VLLM),
    Adapter("vllm.triton", vllm_triton, f"{_VLLM}.triton_merge_attn_states", ON_VLLM),
    Adapter("vllm.cuda", vllm_cuda, "vllm._custom_ops:merge_attn_states", ON_VLLM, NVIDIA),
    Adapter("sglang", sglang, f"{_SGLANG}.merge_state", f"{ON_SGLANG}, over sglang-kernel 0.4.4"),
    Adapter("sglang.triton", sglang_triton, "sglang.kernels.ops.attention.merge_state", ON_SGLANG),
    Adapter(
        "sglang.flashinfer",
        sglang_flashinfer,
        f"{_SGLANG}.flashinfer_backend",
        ON_SGLANG,
        NVIDIA,
        beside=("flashinfer",),
    ),
    Adapter("flashinfer", flashinfer, "flashinfer.cascade", _ON_FLASHINFER, NVIDIA),
    Adapter(
        "flashinfer.triton", flashinfer_triton, "flashinfer.triton.cascade", _ON_FLASHINFER, HOPPER
    ),
]
