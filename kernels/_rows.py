"""Sweeping rows of any width and layout in tiles of ROWS × BLOCK."""

from typing import Any

import torch
import triton
import triton.language as tl

from kernelfuzz.kernels._runtime import INTERPRETED, power_of_2

# Counts are summed in fp32.
MAX_WIDTH = 2**24
# Tiles in flight. One program has to keep its unit's share of the memory busy.
UNROLL = tl.constexpr(4)


def tiling(rows: int, width: int) -> dict[str, Any]:
    """Launch options. BLOCK follows the width alone, so a row is summed alike in every batch."""
    if width <= 96:
        tile_rows, block, warps = 16, 32, 4
    elif width <= 1536:
        tile_rows, block, warps = 1, 512, 4
    else:
        tile_rows, block, warps = 1, 4096, 16
    if INTERPRETED:  # its time goes by the number of tiles, hardly by their size
        tile_rows = min(power_of_2(rows), 2**17 // block)
    return {"ROWS": tile_rows, "BLOCK": block, "num_warps": warps}


def vector_width(matrix: torch.Tensor) -> int:
    """4 if rows split into whole 16-byte loads, else 1.

    Kernels take sizes in these units. That tells the compiler what it needs, and spares it a
    variant for each size's divisibility.
    """
    return 4 if matrix.shape[-1] % 4 == 0 and matrix.stride(-2) % 4 == 0 else 1


@triton.jit
def tile_rows(ROWS: tl.constexpr) -> tl.tensor:
    """This program's row numbers, as a column of int64."""
    return tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]


@triton.jit
def load_columns(rows: tl.tuple, offs_col: tl.tensor, other: tl.constexpr) -> tl.tensor:
    """`rows` is (pointers to the rows, which of them exist, column stride, width)."""
    row_ptrs, mask_row, stride_col, width = rows
    mask = mask_row & (offs_col < width)
    return tl.load(row_ptrs + offs_col.to(tl.int64) * stride_col, mask, other)


@triton.jit
def row_sum(tile: tl.tensor) -> tl.tensor:
    return tl.sum(tile, 1, keep_dims=True)


@triton.jit
def row_max(tile: tl.tensor) -> tl.tensor:
    return tl.max(tile, 1, keep_dims=True)


@triton.jit
def row_min(tile: tl.tensor) -> tl.tensor:
    return tl.min(tile, 1, keep_dims=True)


@triton.jit
def any_row(column: tl.tensor) -> tl.tensor:
    """Axis by axis, since a reduction over all of them at once goes through shared memory."""
    return tl.max(tl.max(column.to(tl.int32), 1), 0) > 0
