"""The k largest scores in each row's window: thin it out, find the cutoff, list the survivors."""

import torch
import triton
import triton.language as tl

from kernelfuzz.kernels import _candidates, _cutoff, _rows, _runtime, _tally

__all__ = ["decode_windows", "window_top_k"]

_ROOM = 4096  # for candidates
_PROGRAMS = 2112  # each has scratch of its own; this is 16 for each of Hopper's units


@triton.jit
def _list_survivors(
    ids_ptr: tl.tensor,
    rows: tl.tuple,
    positions_ptr: tl.tensor,
    thinned: tl.tensor,
    k: tl.tensor,
    floor: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """All that lie above the cutoff, and as many of the first at it as make k; then -1."""
    offs_lane, length = tl.arange(0, BLOCK)[None, :], rows[3]
    shortlist, one = _tally.first_sweep(rows, 1, BLOCK), tl.full((1, 1), 1.0, tl.float32)
    scale = (_rows.row_max(shortlist[0]), 1.0)
    cutoff = _cutoff.raise_cutoff(
        rows, shortlist, scale, floor * one, k * one, rows[1] & (k < length), False
    )
    lanes = tl.zeros((1, BLOCK), tl.int32)
    for start in range(0, length, BLOCK):
        lanes += (_rows.load_columns(rows, start + offs_lane, -float("inf")) > cutoff).to(tl.int32)
    ties = tl.maximum(k - tl.sum(tl.sum(lanes, 1)), 0)

    above_before, tied_before = 0, 0
    for start in range(0, length, BLOCK):
        offs = start + offs_lane
        scores = _rows.load_columns(rows, offs, -float("inf"))
        above, tied = scores > cutoff, (scores == cutoff) & (offs < length) & (tied_before < ties)
        # One scan counts both: | tied so far, 15 bits | above so far, 16 bits |
        flags = above.to(tl.int32) + (tied.to(tl.int32) << 16)
        total = tl.sum(tl.sum(flags, 1))
        if total > 0:
            counts = tl.cumsum(flags, 1)
            tied_rank = tied_before + (counts >> 16)
            slots = above_before + (counts & 0xFFFF) + tl.minimum(tied_rank, ties) - 1
            chosen = (above | (tied & (tied_rank <= ties))) & (slots < k)
            ids = tl.load(positions_ptr + 2 * offs, chosen & thinned)
            tl.store(ids_ptr + slots, tl.where(thinned, ids, offs), chosen)
        above_before, tied_before = above_before + (total & 0xFFFF), tied_before + (total >> 16)
    for start in range(above_before + tl.minimum(tied_before, ties), k, BLOCK):
        tl.store(ids_ptr + start + offs_lane, -1, start + offs_lane < k)


@triton.jit(
    do_not_specialize=[
        *("ids_ptr", "scores_ptr", "ks_ptr", "ke_ptr", "batch", "k", "width", "stride_row")
    ]
)
def _top_k_kernel(
    ids_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    ks_ptr: tl.tensor,
    ke_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    batch: tl.int32,
    k: tl.int32,
    width: tl.int32,
    stride_row: tl.int64,
    stride_col: tl.tensor,
    ROOM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    list_ptr = scratch_ptr + tl.program_id(0) * ROOM
    values_ptr = list_ptr.to(tl.pointer_type(tl.float32))
    positions_ptr = list_ptr.to(tl.pointer_type(tl.int32)) + 1
    for number in range(tl.program_id(0), batch, tl.num_programs(0)):
        row = tl.cast(number, tl.int64)
        first = tl.maximum(tl.load(ks_ptr + row), 0)
        length = tl.maximum(tl.minimum(tl.load(ke_ptr + row), width), first) - first
        source_ptr = scores_ptr + row * stride_row + first.to(tl.int64) * stride_col
        count, floor = ROOM + 1, -float("inf")
        if (length > ROOM) & (k <= ROOM * 9 // 16):
            window = (source_ptr, stride_col, length)
            floor = _candidates.floor_of_top_k(window, k, ROOM)
            count = _candidates.gather(list_ptr, window, floor, ROOM, 2 * BLOCK)
        thinned = count <= ROOM
        if thinned:
            source_ptr, length = values_ptr, count
        rows = (source_ptr, tl.full((1, 1), 1, tl.int1), tl.where(thinned, 2, stride_col), length)
        _list_survivors(ids_ptr + row * k, rows, positions_ptr, thinned, k, floor, BLOCK)
        tl.debug_barrier()


def window_top_k(scores: torch.Tensor, ks: torch.Tensor, ke: torch.Tensor, k: int) -> torch.Tensor:
    """The positions of the k largest scores in [ks, ke), relative to ks. Nothing else is read.

    Returns [R, k] int32, ascending and then padded with -1. The lowest position wins a tie.
    Windows are clipped to the row, and one with ke ≤ ks is empty.

    Args:
        scores: [R, L] float32, with any strides.
        ks, ke: [R] int32.
    """
    device = scores.device
    _runtime.require("scores", scores, (None, None), [torch.float32], device)
    rows, width = scores.shape
    ks, ke = _runtime.require_windows(ks, ke, rows, device)
    if k < 0:
        raise ValueError(f"k is {k}, but cannot be negative")
    ids = torch.empty(rows, k, dtype=torch.int32, device=device)
    if ids.numel():
        programs = min(rows, _PROGRAMS)
        scratch = torch.empty(
            programs * _ROOM * (width > _ROOM) + 1, dtype=torch.int64, device=device
        )
        with _runtime.launching_on(device):
            _top_k_kernel[(programs,)](
                *(ids, scores, ks, ke, scratch, rows, k, width, *scores.stride()),
                ROOM=_ROOM,
                BLOCK=8192 if _runtime.INTERPRETED and width > _ROOM else 1024,
                # The rare long search would take registers that four programs on a unit need.
                **({"maxnreg": 128} if _runtime.capability(device) else {}),
            )
    return ids


def decode_windows(seq_lens: torch.Tensor, next_n: int) -> tuple[torch.Tensor, torch.Tensor]:
    """ks and ke for decoding: row j of a sequence's next_n sees its first len - next_n + j + 1."""
    steps = torch.arange(1 - next_n, 1, dtype=torch.int32, device=seq_lens.device)
    ke = (seq_lens[:, None] + steps).clamp(min=0).flatten().int()
    return torch.zeros_like(ke), ke
