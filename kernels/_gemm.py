"""What the GEMMs share: their launch configurations, their tiles, and the sum over splits of K."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
import triton
import triton.language as tl

from kernelfuzz.kernels import _runtime
from kernelfuzz.kernels.tuned_lookup import bundled_tables

_OUT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
# For a GPU without a table. It fits the 64 KiB of shared memory that the smallest have.
_UNTUNED = {
    **{"BLOCK_SIZE_M": 64, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 128, "GROUP_SIZE_M": 8},
    **{"NUM_KSPLIT": 1, "num_warps": 4, "num_stages": 2},
}
_SUMMED_AT_ONCE = 1024


@functools.lru_cache(4096)
def _config(arch: str, dtype: object, m: int, n: int, k: int) -> Mapping[str, Any]:
    entry = bundled_tables().find(arch=arch, dtype=dtype, m=m, n=n, k_elements=k)
    return entry.config if entry else _UNTUNED


def tiling(rows: int, columns: int, depth: int, warps: int, stages: int) -> dict[str, int]:
    """A configuration for a GEMM that has no tuned tables."""
    tile = {"BLOCK_SIZE_M": rows, "BLOCK_SIZE_N": columns, "BLOCK_SIZE_K": depth}
    return {**_UNTUNED, **tile, "num_warps": warps, "num_stages": stages}


def depth_within(block: tuple[int, int]) -> int:
    """The depth of a tile that has one scale along K."""
    if len(block) != 2 or block[0] < 1 or block[1] < 1 or block[1] % 32:
        raise ValueError(f"block is {block}, but should be (bn, bk) with bk a multiple of 32")
    return min(block[1] & -block[1], 128)


def multiply(
    launch: Callable[..., object],
    like: torch.Tensor,
    shape: tuple[int, int, int],
    dtype: object,
    out_dtype: torch.dtype,
    split_k: int | None,
    tiles_to_use: Mapping[str, int] | None = None,
) -> torch.Tensor:
    """`launch(grid, out, **config)` fills [splits, M, N]. In `shape`, K counts elements.

    Without `tiles_to_use`, the tuned tables for `dtype` give the configuration.
    """
    (m, n, k), device = shape, like.device
    if out_dtype not in _OUT_DTYPES:
        raise ValueError(f"out_dtype is {out_dtype}, but should be one of {_OUT_DTYPES}")
    if split_k is not None and split_k < 1:
        raise ValueError(f"split_k is {split_k}, but should be at least 1")
    if k == 0:
        raise ValueError("a and b have no columns")
    out = torch.empty(m, n, dtype=out_dtype, device=device)
    if out.numel() == 0:
        return out
    config = dict(tiles_to_use or _config(_runtime.architecture(device), dtype, m, n, k))
    tuned_splits = config.pop("NUM_KSPLIT")
    # Every split takes whole tiles, and none is empty.
    steps = _runtime.cdiv(k, config["BLOCK_SIZE_K"])
    steps_each = _runtime.cdiv(steps, split_k or tuned_splits)
    splits = _runtime.cdiv(steps, steps_each)
    tiles = _runtime.cdiv(m, config["BLOCK_SIZE_M"]) * _runtime.cdiv(n, config["BLOCK_SIZE_N"])
    parts = out if splits == 1 else torch.empty(splits, m, n, dtype=torch.float32, device=device)
    with _runtime.launching_on(device):
        launch(
            (tiles, splits),
            parts,
            steps_each=steps_each,
            WHOLE_TILES=k % config["BLOCK_SIZE_K"] == 0,
            **config,
        )
        if splits > 1:
            block = 2**16 if _runtime.INTERPRETED else _SUMMED_AT_ONCE
            _sum_kernel[(_runtime.cdiv(m * n, block),)](out, parts, m * n, splits, BLOCK=block)
    return out


@triton.jit(do_not_specialize=["splits"])
def _sum_kernel(
    out_ptr: tl.tensor, parts_ptr: tl.tensor, size: tl.tensor, splits: tl.int32, BLOCK: tl.constexpr
) -> None:
    """In a fixed order and in fp32, which atomics on the output would not give."""
    offs = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for split in tl.range(splits, loop_unroll_factor=4):
        total += tl.load(parts_ptr + split.to(tl.int64) * size + offs, offs < size)
    tl.store(out_ptr + offs, total, offs < size)


@triton.jit
def tile_corner(
    m: tl.tensor, n: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, GROUP: tl.constexpr
) -> tl.tuple:
    """This program's first row and column. GROUP tiles in a column share the L2."""
    per_group = GROUP * tl.cdiv(n, BLOCK_N)
    first, place = tl.program_id(0) // per_group * GROUP, tl.program_id(0) % per_group
    height = tl.minimum(tl.cdiv(m, BLOCK_M) - first, GROUP)
    return (first + place % height) * BLOCK_M, place // height * BLOCK_N


@triton.jit
def row_starts(offs: tl.tensor, rows: tl.tensor, stride: tl.tensor) -> tl.tensor:
    """A column of offsets. Rows past the end repeat the last one, which spares the loop a mask."""
    return tl.minimum(offs, rows - 1).to(tl.int64)[:, None] * stride


@triton.jit
def weight_offsets(
    offs_n: tl.tensor, offs_k: tl.tensor, n: tl.tensor, strides: tl.tuple, SHUFFLED: tl.constexpr
) -> tl.tuple:
    """The offsets of a tile of bytes, and the step for each further byte of K, by whole 16s.

    Shuffled, byte (n, k) lies at (n // 16)·16K + (k // 16)·256 + (n % 16)·16 + k % 16.
    """
    if SHUFFLED:
        rows = row_starts(offs_n // 16, n // 16, 16 * strides[0]) + (offs_n % 16 * 16)[:, None]
        offsets, step = rows + (offs_k // 16 * 256 + offs_k % 16)[None, :], 16
    else:
        rows = row_starts(offs_n, n, strides[0])
        offsets, step = rows + offs_k.to(tl.int64)[None, :] * strides[1], strides[1]
    return offsets, step


@triton.jit
def block_scales(
    ptr: tl.tensor,
    left: tl.tensor,
    n: tl.tensor,
    stride: tl.tensor,
    BN: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """The scales of the columns from `left` on: a row, or one number if a block holds them all."""
    if BN % COLUMNS == 0:
        scales = tl.load(ptr + (left // BN).to(tl.int64) * stride)
    else:
        blocks = tl.minimum(left + tl.arange(0, COLUMNS), n - 1) // BN
        scales = tl.load(ptr + blocks.to(tl.int64) * stride)[None, :]
    return scales


@triton.jit
def load_tile(ptrs: tl.tensor, mask: tl.tensor, WHOLE_TILES: tl.constexpr) -> tl.tensor:
    return tl.load(ptrs) if WHOLE_TILES else tl.load(ptrs, mask, 0.0)


@triton.jit
def store_tile(
    out_ptr: tl.tensor, values: tl.tensor, offs_m: tl.tensor, offs_n: tl.tensor, shape: tl.tuple
) -> None:
    """Into this program's split. The offsets broadcast to the shape of `values`."""
    rows = tl.program_id(1).to(tl.int64) * shape[0] + offs_m
    tl.store(out_ptr + rows * shape[1] + offs_n, values, (offs_m < shape[0]) & (offs_n < shape[1]))
