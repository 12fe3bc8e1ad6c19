"""Rotary position embedding of queries and keys, in place and in one launch."""

import torch
import triton
import triton.language as tl

from kernelfuzz.kernels import _runtime

__all__ = ["rope"]

_TILE = 1024  # pairs


@triton.jit
def _rotate(
    ptr: tl.tensor,
    strides: tl.tuple,
    heads: int,
    tile: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    NEOX: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    head = tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    ptr += tl.program_id(0).to(tl.int64) * strides[0] + head * strides[1]
    if NEOX:
        pair = tl.arange(0, PAIRS).to(tl.int64)[None, :]
        inside = (head < heads) & (pair < HALF)
        a_ptr, b_ptr = ptr + pair * strides[2], ptr + (pair + HALF) * strides[2]
        a, b = tl.load(a_ptr, inside).to(tl.float32), tl.load(b_ptr, inside).to(tl.float32)
        tl.debug_barrier()  # a small tile is loaded by several threads, and stored by one
        tl.store(a_ptr, a * cos - b * sin, inside)
        tl.store(b_ptr, b * cos + a * sin, inside)
    else:  # whole rows are loaded and stored, since every other element would be slow
        column = tl.arange(0, 2 * PAIRS).to(tl.int64)[None, :]
        inside = (head < heads) & (column < 2 * HALF)
        row = tl.load(ptr + column * strides[2], inside).to(tl.float32)
        a, b = tl.split(tl.reshape(row, (ROWS, PAIRS, 2)))
        tl.debug_barrier()
        row = tl.interleave(a * cos - b * sin, b * cos + a * sin)
        tl.store(ptr + column * strides[2], row, inside)


@triton.jit
def _rope(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    table_ptr: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    table_strides: tl.tuple,
    q_heads: int,
    k_heads: int,
    sign: float,
    NEOX: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """A program has ROWS heads of a token. The tiles of q come first, and then those of k."""
    table_ptr += tl.load(positions_ptr + tl.program_id(0)).to(tl.int64) * table_strides[0]
    pair = tl.arange(0, PAIRS).to(tl.int64)[None, :]
    cos = tl.load(table_ptr + pair * table_strides[1], pair < HALF).to(tl.float32)
    sin = tl.load(table_ptr + (pair + HALF) * table_strides[1], pair < HALF).to(tl.float32) * sign
    tile, q_tiles = tl.program_id(1), (q_heads + ROWS - 1) // ROWS
    if tile < q_tiles:
        _rotate(q_ptr, q_strides, q_heads, tile, cos, sin, NEOX, HALF, ROWS, PAIRS)
    else:
        _rotate(k_ptr, k_strides, k_heads, tile - q_tiles, cos, sin, NEOX, HALF, ROWS, PAIRS)


def rope(
    q: torch.Tensor,
    k: torch.Tensor | None,
    positions: torch.Tensor,
    cos_sin: torch.Tensor,
    neox: bool,
    *,
    inverse: bool = False,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Turn each pair (a, b) into (a·cos - b·sin, b·cos + a·sin), in place. Returns (q, k).

    Args:
        q, k: [T, Hq, D] and [T, Hk, D] bfloat16 or float16, with any strides. k may be None.
        positions: [T] int64 or int32, each a row of the table.
        cos_sin: [P, R] float32 or of q's dtype: R/2 cosines, and then R/2 sines. Columns of a head
            from R on stay as they are.
        neox: Pairs are columns (i, i + R/2). Otherwise they are (2i, 2i + 1).
        inverse: Negate the sines.
    """
    device = q.device
    _runtime.require("q", q, (None, None, None), [torch.bfloat16, torch.float16], device)
    _runtime.require("k", k, (len(q), None, q.shape[2]), [q.dtype], device)
    _runtime.require("positions", positions, q.shape[:1], [torch.int64, torch.int32], device)
    _runtime.require("cos_sin", cos_sin, (None, None), [torch.float32, q.dtype], device)
    half, odd = divmod(cos_sin.shape[1], 2)
    if odd or not 0 < 2 * half <= q.shape[2]:
        raise ValueError(f"cos_sin should have an even number of columns, from 2 to {q.shape[2]}")
    keys = q[:, :0] if k is None else k
    pairs = _runtime.power_of_2(half)
    rows = min(_runtime.power_of_2(q.shape[1]), max(_TILE // pairs, 1))
    tiles = _runtime.cdiv(q.shape[1], rows) + _runtime.cdiv(keys.shape[1], rows)
    if len(q) and tiles:
        with _runtime.launching_on(device):
            _rope[len(q), tiles](
                *(q, q if k is None else k, positions.contiguous(), cos_sin),
                *(q.stride(), keys.stride(), cos_sin.stride()),
                *(q.shape[1], keys.shape[1], -1.0 if inverse else 1.0),
                NEOX=bool(neox),
                HALF=half,
                ROWS=rows,
                PAIRS=pairs,
                num_warps=min(max(rows * pairs // 256, 1), 8),
            )
    return q, k
