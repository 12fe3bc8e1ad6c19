"""The k largest scores in each row's window, by radix select."""

import torch
import triton
import triton.language as tl

from kernelfuzz.kernels import _runtime
from kernelfuzz.kernels._keys import float_to_key

__all__ = ["decode_windows", "window_top_k"]


@triton.jit
def _load_keys(window: tl.tuple, offs: tl.tensor) -> tl.tensor:
    """Keys from 0 to 2^32 - 1 in the scores' order, with -0 as +0."""
    window_ptr, stride_col, length = window
    scores = tl.load(window_ptr + offs.to(tl.int64) * stride_col, offs < length, 0.0)
    return float_to_key(tl.where(scores == 0, 0.0, scores)).to(tl.uint32, bitcast=True) ^ 0x80000000


@triton.jit
def _select(window: tl.tuple, k: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """Settle the k-th key a byte at a time, from the top, until its bucket is needed whole.

    Returns the settled bytes, their mask, and how many of the keys that share them are needed.
    """
    length, offs_bin = window[2], tl.arange(0, 256)
    prefix, settled = tl.zeros((), tl.uint32), tl.zeros((), tl.uint32)
    needed, sharing, shift = k, length, tl.full((), 24, tl.int32)
    while (sharing > needed) & (shift >= 0):
        counts = tl.zeros((256,), tl.int32)
        for start in range(0, length, BLOCK):
            offs = start + tl.arange(0, BLOCK)
            keys = _load_keys(window, offs)
            digits = ((keys >> shift.to(tl.uint32)) & 255).to(tl.int32)
            counts += tl.histogram(digits, 256, mask=(offs < length) & ((keys & settled) == prefix))
        digit = tl.max(tl.where(tl.cumsum(counts, 0, reverse=True) >= needed, offs_bin, 0))
        needed -= tl.sum(tl.where(offs_bin > digit, counts, 0))
        sharing = tl.sum(tl.where(offs_bin == digit, counts, 0))
        prefix |= digit.to(tl.uint32) << shift.to(tl.uint32)
        settled |= tl.full((), 255, tl.uint32) << shift.to(tl.uint32)
        shift -= 8
    return prefix, settled, needed


@triton.jit(
    do_not_specialize=["ids_ptr", "scores_ptr", "ks_ptr", "ke_ptr", "k", "width", "stride_row"]
)
def _top_k_kernel(
    ids_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    ks_ptr: tl.tensor,
    ke_ptr: tl.tensor,
    k: tl.int32,
    width: tl.int32,
    stride_row: tl.int64,
    stride_col: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    first = tl.maximum(tl.load(ks_ptr + row), 0)
    length = tl.maximum(tl.minimum(tl.load(ke_ptr + row), width), first) - first
    window = (scores_ptr + row * stride_row + first.to(tl.int64) * stride_col, stride_col, length)
    prefix, settled, needed = _select(window, k, BLOCK)

    ids_ptr += row * k
    above_before, tied_before = 0, 0
    for start in range(0, length, BLOCK):
        offs = start + tl.arange(0, BLOCK)
        keys = _load_keys(window, offs) & settled
        above, tied = (offs < length) & (keys > prefix), (offs < length) & (keys == prefix)
        # One scan counts both: | tied so far, 15 bits | above so far, 16 bits |
        counts = tl.cumsum(above.to(tl.int32) + (tied.to(tl.int32) << 16), 0)
        above_rank, tied_rank = above_before + (counts & 0xFFFF), tied_before + (counts >> 16)
        slots = above_rank + tl.minimum(tied_rank, needed) - 1
        tl.store(ids_ptr + slots, offs, above | (tied & (tied_rank <= needed)))
        above_before, tied_before = tl.max(above_rank), tl.max(tied_rank)
    for start in range(length, k, BLOCK):
        offs = start + tl.arange(0, BLOCK)
        tl.store(ids_ptr + offs, -1, offs < k)


def window_top_k(scores: torch.Tensor, ks: torch.Tensor, ke: torch.Tensor, k: int) -> torch.Tensor:
    """The positions of the k largest scores in [ks, ke), relative to ks. Nothing else is read.

    Returns [R, k] int32, ascending and then padded with -1. The lowest position wins a tie.
    Windows are clipped to the row, and one with ke ≤ ks is empty.

    Args:
        scores: [R, L] float32, with any strides.
        ks, ke: [R] int32.
    """
    _runtime.require("scores", scores, (None, None), [torch.float32], scores.device)
    rows, width = scores.shape
    ks, ke = _runtime.require_windows(ks, ke, rows, scores.device)
    if k < 0:
        raise ValueError(f"k is {k}, but cannot be negative")
    ids = torch.empty(rows, k, dtype=torch.int32, device=scores.device)
    if ids.numel():
        block = 256 if width <= 1024 else 16384 if _runtime.INTERPRETED else 2048
        with _runtime.launching_on(scores.device):
            _top_k_kernel[(rows,)](
                ids, scores, ks, ke, k, width, *scores.stride(), BLOCK=block, num_warps=8
            )
    return ids


def decode_windows(seq_lens: torch.Tensor, next_n: int) -> tuple[torch.Tensor, torch.Tensor]:
    """ks and ke for decoding: row j of a sequence's next_n sees its first len - next_n + j + 1."""
    steps = torch.arange(1 - next_n, 1, dtype=torch.int32, device=seq_lens.device)
    ke = (seq_lens[:, None] + steps).clamp(min=0).flatten().int()
    return torch.zeros_like(ke), ke
