"""Writes to a KV cache: the bundled kernel, vLLM, SGLang and FlashInfer."""

from typing import Any

import torch

from kernelfuzz._core.gpus import architecture
from kernelfuzz._core.layout import ALL_LAYOUTS
from kernelfuzz._ops.adapter import NVIDIA, Adapter, native_fp8
from kernelfuzz._ops.attention.adapters._terms import ON_SGLANG, ON_VLLM, SOME
from kernelfuzz._ops.declare import target
from kernelfuzz.oracles.cache_write import E4M3, SCALES

# Those that leave the elements of a head together.
_WHOLE_HEADS = (
    *("padded", "inner_padded", "heads_first", "shared"),
    *("huge_stride", "huge_batch", "fenced"),
)


@target(
    "cache_write",
    options=SCALES,
    nan_padding=True,
    layouts=ALL_LAYOUTS,
    deterministic=True,
    graph_capture=True,
)
def bundled(*args: Any, **scales: Any) -> None:
    from kernelfuzz.kernels.cache_write import cache_write

    cache_write(*args, **scales)


def _sglang_takes(k: Any, v: Any, k_cache: Any, *others: Any, **scales: float) -> bool:
    """It has no stride for a token's heads, and Triton has e4m3fn only on some GPUs."""
    if k_cache.dtype == E4M3 and k.is_cuda:
        too_old = architecture(k.device) in ("sm_75", "sm_80", "sm_86", "gfx90a")
        if too_old or native_fp8(k.device) != E4M3:
            return False
    return bool(k.stride()[1:] == v.stride()[1:] == (k.shape[2], 1))


def _vllm_takes(k: Any, v: Any, k_cache: Any, v_cache: Any, slots: Any, **scales: float) -> bool:
    """It also uses the strides of k_cache for v_cache."""
    return _sglang_takes(k, v, k_cache) and bool(k_cache.stride() == v_cache.stride())


@target(
    "cache_write",
    accepts=_vllm_takes,
    options=SCALES,
    nan_padding=True,
    devices=("cuda",),  # its launcher asks for the card's capability
    layouts=(*_WHOLE_HEADS, "offset"),
)
def vllm_triton(
    k: Any, v: Any, k_cache: Any, v_cache: Any, slots: Any, k_scale: float = 1, v_scale: float = 1
) -> None:
    from vllm.v1.attention.ops.triton_reshape_and_cache_flash import triton_reshape_and_cache_flash

    scales = (torch.full((1,), float(scale), device=k.device) for scale in (k_scale, v_scale))
    kind = "fp8" if k_cache.itemsize == 1 else "auto"
    triton_reshape_and_cache_flash(k, v, k_cache, v_cache, slots, kind, *scales)


def _aligned(*tensors: Any) -> bool:
    """Whether every head starts at a multiple of 16 bytes."""
    starts = (n * one.itemsize for one in tensors for n in one.stride()[:-1])
    return not any(n % 16 for n in (*starts, *(one.data_ptr() for one in tensors)))


def _vllm_cuda_takes(*args: Any, **scales: float) -> bool:
    return _vllm_takes(*args) and _aligned(*args[:4])


# With fewer than 32 elements in a token it has no whole warp, and its loop over heads never ends.
@target(
    "cache_write",
    accepts=_vllm_cuda_takes,
    options=SCALES,
    nan_padding=True,
    sizes={"T": SOME, "D": range(32, 2**16, 16)},
    devices=("cuda",),
    layouts=_WHOLE_HEADS,
)
def vllm_cuda(
    k: Any, v: Any, k_cache: Any, v_cache: Any, slots: Any, k_scale: float = 1, v_scale: float = 1
) -> None:
    from vllm._custom_ops import reshape_and_cache_flash

    scales = (torch.full((1,), float(scale), device=k.device) for scale in (k_scale, v_scale))
    if k_cache.itemsize == 1:  # vLLM allocates an FP8 cache as bytes
        k_cache, v_cache = k_cache.view(torch.uint8), v_cache.view(torch.uint8)
    kind = "fp8" if k_cache.itemsize == 1 else "auto"
    reshape_and_cache_flash(k, v, k_cache, v_cache, slots, kind, *scales)


@target(
    "cache_write",
    accepts=_sglang_takes,
    options=SCALES,
    nan_padding=True,
    layouts=(*_WHOLE_HEADS, "offset"),
)
def sglang_triton(k: Any, v: Any, k_cache: Any, v_cache: Any, slots: Any, **scales: float) -> None:
    from sglang.kernels.ops.kvcache.cache_ops import launch_reshape_and_cache_flash

    tensors = {name: torch.full((1,), scale, device=k.device) for name, scale in scales.items()}
    launch_reshape_and_cache_flash(k, v, k_cache, v_cache, slots, **tensors)


# It sees a cache as one row for each slot, and `view` refuses a layout that is not that.
_AS_ROWS: dict[str, Any] = {
    "reserved_slot": 0,
    "nan_padding": True,
    "sizes": {"T": SOME, "D": (64, 80, 96, 128, 192, 256)},
    "layouts": ("padded", "shared", "huge_stride", "huge_batch", "fenced"),
}


@target("cache_write", devices=("cuda",), **_AS_ROWS)
def sglang_store_cache(k: Any, v: Any, k_cache: Any, v_cache: Any, slots: Any) -> None:
    from sglang.kernels.ops.kvcache.kvcache import store_cache

    store_cache(*(one.view(-1, k[0].numel()) for one in (k, v, k_cache, v_cache)), slots)


def _has_no_padding(k: Any, v: Any, k_cache: Any, v_cache: Any, slots: Any) -> bool:
    return bool((slots > 0).all())


# The pool's wrapper takes `store_cache` if that compiles, and otherwise torch's indexing, which
# writes padding to the reserved slot. Nothing reads that slot, so both ways are right.
@target("cache_write", accepts=_has_no_padding, **_AS_ROWS)
def sglang(k: Any, v: Any, k_cache: Any, v_cache: Any, slots: Any) -> None:
    from sglang.srt.mem_cache.memory_pool import _set_kv_buffer_impl

    caches = [cache.view(-1, *k.shape[1:]) for cache in (k_cache, v_cache)]
    module = torch.get_device_module(k.device)
    _set_kv_buffer_impl(k, v, *caches, slots, k[0].numel(), k.dtype, module, len(caches[0]))


def _flashinfer_takes(k: Any, v: Any, k_cache: Any, v_cache: Any, slots: Any) -> bool:
    """It skips no token, has one block of threads for all heads, and keeps strides in 32 bits."""
    fits = k.shape[1] * min(k.shape[2] // 8, 32) <= 1024 and k_cache.stride(0) < 2**32
    return bool(fits and _aligned(k, v, k_cache, v_cache) and (slots >= 0).all())


@target(
    "cache_write",
    accepts=_flashinfer_takes,
    nan_padding=True,
    sizes={"T": SOME, "D": (64, 128, 256, 512)},
    devices=("cuda",),
    layouts=_WHOLE_HEADS,
)
def flashinfer(k: Any, v: Any, k_cache: Any, v_cache: Any, slots: Any) -> None:
    from flashinfer.page import append_paged_kv_cache

    # As one request that has every block in order, so that a position is a slot.
    blocks, block_size = k_cache.shape[:2]
    table = torch.arange(blocks, device=k.device)
    starts, last_block = slots.new_tensor([0, blocks]), slots.new_tensor([block_size])
    requests = torch.zeros_like(slots)
    append_paged_kv_cache(k, v, requests, slots, (k_cache, v_cache), table, starts, last_block)


_ONE_WIDTH = f"{ON_SGLANG}, with one width"
ADAPTERS = [
    Adapter("bundled", bundled, "kernelfuzz.kernels.cache_write", "run on an H100"),
    Adapter(
        "vllm.triton", vllm_triton, "vllm.v1.attention.ops.triton_reshape_and_cache_flash", ON_VLLM
    ),
    Adapter("vllm.cuda", vllm_cuda, "vllm._custom_ops:reshape_and_cache_flash", ON_VLLM, NVIDIA),
    Adapter("sglang", sglang, "sglang.srt.mem_cache.memory_pool:_set_kv_buffer_impl", _ONE_WIDTH),
    Adapter("sglang.triton", sglang_triton, "sglang.kernels.ops.kvcache.cache_ops", ON_SGLANG),
    Adapter(
        "sglang.store_cache", sglang_store_cache, "sglang.kernels.ops.kvcache.kvcache", _ONE_WIDTH
    ),
    Adapter("flashinfer", flashinfer, "flashinfer.page", "run on an H100 at 0.7.8", NVIDIA),
]
