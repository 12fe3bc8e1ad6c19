"""Writes new keys and values to their slots of a paged cache, in 16 bits or in FP8."""

import torch
import triton
import triton.language as tl

from kernelfuzz.kernels import _narrow, _runtime
from kernelfuzz.kernels._heads import tile, tiling
from kernelfuzz.kernels._narrow import to_fp8

__all__ = ["cache_write"]


@triton.jit
def _stored(values: tl.tensor, scale: float, FORMAT: tl.constexpr) -> tl.tensor:
    if FORMAT is not None:
        values = to_fp8(tl.clamp(values.to(tl.float32) / scale, -448.0, 448.0), FORMAT)
    return values


@triton.jit
def _write(
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    k_cache_ptr: tl.tensor,
    v_cache_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    k_cache_strides: tl.tuple,
    v_cache_strides: tl.tuple,
    slots_strides: tl.tuple,
    k_scale: float,
    v_scale: float,
    BLOCK_SIZE: tl.constexpr,
    FORMAT: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, head, column = tile(SIZE, ROWS, COLUMNS)
    inside = (head < HEADS) & (column < SIZE)
    # Padding is read like any token, so that these loads need not wait for the slot.
    k = tl.load(k_ptr + token * k_strides[0] + head * k_strides[1] + column * k_strides[2], inside)
    v = tl.load(v_ptr + token * v_strides[0] + head * v_strides[1] + column * v_strides[2], inside)
    slot = tl.load(slots_ptr + token * slots_strides[0]).to(tl.int64)
    block, position = slot // BLOCK_SIZE, slot % BLOCK_SIZE

    k_cache_ptr += block * k_cache_strides[0] + position * k_cache_strides[1]
    v_cache_ptr += block * v_cache_strides[0] + position * v_cache_strides[1]
    k_offsets = head * k_cache_strides[2] + column * k_cache_strides[3]
    v_offsets = head * v_cache_strides[2] + column * v_cache_strides[3]
    tl.store(k_cache_ptr + k_offsets, _stored(k, k_scale, FORMAT), inside & (slot >= 0))
    tl.store(v_cache_ptr + v_offsets, _stored(v, v_scale, FORMAT), inside & (slot >= 0))


def cache_write(
    k: torch.Tensor,
    v: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    slots: torch.Tensor,
    *,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
) -> None:
    """Store token t at position slots[t] % P of block slots[t] // P. Nothing else changes.

    Args:
        k, v: [T, G, D] bfloat16 or float16, with any strides.
        k_cache, v_cache: [blocks, P, G, D] of the same dtype, or float8_e4m3fn. They may have any
            strides, and so may lie heads first, or interleaved in one buffer.
        slots: [T] int64 or int32, distinct. A token with a negative slot is skipped.
        k_scale, v_scale: An FP8 cache holds the token over its scale, saturated at ±448.
    """
    device, fp8 = k.device, k_cache.dtype == torch.float8_e4m3fn
    _runtime.require("k", k, (None, None, None), [torch.bfloat16, torch.float16], device)
    _runtime.require("v", v, k.shape, [k.dtype], device)
    cache_shape = (None, None, *k.shape[1:])
    _runtime.require("k_cache", k_cache, cache_shape, [k.dtype, torch.float8_e4m3fn], device)
    _runtime.require("v_cache", v_cache, k_cache.shape, [k_cache.dtype], device)
    _runtime.require("slots", slots, k.shape[:1], [torch.int64, torch.int32], device)
    if not (k_scale > 0 and v_scale > 0) or not (fp8 or k_scale == v_scale == 1):
        raise ValueError("k_scale and v_scale should be positive, and 1 unless the caches are FP8")
    if not k.numel() or not k_cache.numel():
        return
    format_name = _narrow.format_of(k_cache.dtype, device) if fp8 else None
    if format_name:
        k_cache, v_cache = (_narrow.passed(cache, format_name) for cache in (k_cache, v_cache))
    tensors = (k, v, k_cache, v_cache, slots)
    grid, constants = tiling(*k.shape)
    with _runtime.launching_on(device):
        _write[grid](
            *tensors,
            *(one.stride() for one in tensors),
            *(float(k_scale), float(v_scale)),
            BLOCK_SIZE=k_cache.shape[1],
            FORMAT=format_name,
            **constants,
        )
