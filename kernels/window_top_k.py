"""The k largest scores in each row's window: find the cutoff in registers, and list the survivors.

A window that is too long for that is first thinned out to the scores above a floor, which a sample
suggests. If that leaves too few or too many, the cutoff is found by sweeps over the whole window.
"""

import torch
import triton
import triton.language as tl

from kernelfuzz.kernels import _compact, _cutoff, _rows, _runtime, _select, _tally

__all__ = ["decode_windows", "window_top_k"]

_ROOM = 8192  # scores that a program can search in its registers
_SAMPLE = tl.constexpr(2048)
_LANES = tl.constexpr(8192 if _runtime.INTERPRETED else 512)  # of the sweeps
_PROGRAMS = 8 * _runtime.SMS  # each has scratch of its own


@triton.jit
def _load(window: tl.tuple, start: tl.tensor, offs: tl.tensor) -> tl.tensor:
    """`window` is (pointer, stride, length). Past its end lies NaN, which reaches no cutoff."""
    window_ptr, stride_col, length = window
    ptrs = window_ptr + tl.cast(start, tl.int64) * stride_col + offs.to(tl.int64) * stride_col
    return tl.load(ptrs, offs < length - start, float("nan"))


@triton.jit
def _gather_candidates(
    lists: tl.tuple, window: tl.tuple, k: tl.tensor, ROOM: tl.constexpr
) -> tl.tensor:
    """List in order the scores that reach a floor, and their positions. Returns their number.

    A sample sets the floor, so that the number is as many times above k as it is below ROOM.
    """
    wanted = tl.sqrt(k * (1.0 * ROOM)) * _SAMPLE / window[2]
    need = tl.maximum(wanted.to(tl.int32), 8)
    floor, _, _ = _select.search(_select.load_sample(window, _SAMPLE), None, need, need // 4)
    count = 0
    for start in range(0, window[2], _compact.BLOCK):
        tile = _compact.load_tile(window, start)
        chosen = [scores >= floor for scores in tile]
        ranks, found = _compact.rank(chosen)
        if count + found <= ROOM:
            for step in tl.static_range(_compact.STEPS):
                slots = count + ranks[step]
                tl.store(lists[0] + slots, tile[step], chosen[step])
                tl.store(lists[1] + slots, start + _compact.columns(step), chosen[step])
        count += found
    tl.debug_barrier()
    return count


@triton.jit
def _cutoff_by_sweeps(window: tl.tuple, k: tl.tensor) -> tl.tuple:
    """For a window of any length: its k-th largest score, and how many lie above that."""
    one = tl.full((1, 1), 1.0, tl.float32)
    rows = (window[0], one > 0, window[1], window[2])
    shortlist = _tally.first_sweep(rows, 1, _LANES)
    scale = (_rows.row_max(shortlist[0]), 1.0)
    cutoff = _cutoff.raise_cutoff(
        rows, shortlist, scale, -float("inf") * one, k * one, rows[1] & (k < window[2]), False
    )
    cutoff, lanes = tl.max(cutoff), tl.zeros((_LANES,), tl.int32)
    for start in range(0, window[2], _LANES):
        lanes += (_load(window, start, tl.arange(0, _LANES)) > cutoff).to(tl.int32)
    return cutoff, tl.sum(lanes)


@triton.jit
def _list_survivors(
    ids_ptr: tl.tensor,
    window: tl.tuple,
    positions_ptr: tl.tensor,
    thinned: tl.tensor,
    k: tl.tensor,
    cutoff: tl.tensor,
    ties: tl.tensor,
) -> None:
    """All that lie above the cutoff, and the first `ties` at it, or every tie if that is -1.

    The ids of a `thinned` window are at `positions_ptr`. The rest of the k are set to -1.
    """
    count, tied_before = 0, 0
    for start in range(0, window[2], _compact.BLOCK):
        tile = _compact.load_tile(window, start)
        if ties >= 0:
            places, tied = _compact.rank([scores == cutoff for scores in tile])
            kept: tl.tuple = ()
            for step in tl.static_range(_compact.STEPS):
                late = (tile[step] == cutoff) & (places[step] >= ties - tied_before)
                kept += (tl.where(late, float("nan"), tile[step]),)
            tile, tied_before = kept, tied_before + tied
        chosen = [scores >= cutoff for scores in tile]
        ranks, found = _compact.rank(chosen)
        ids: tl.tuple = ()
        for step in tl.static_range(_compact.STEPS):
            offs = start + _compact.columns(step)
            if positions_ptr is not None:
                offs = tl.load(positions_ptr + offs, chosen[step] & thinned, offs)
            ids += (offs,)
        if count + found <= k:  # only a window with NaN can have more
            for step in tl.static_range(_compact.STEPS):
                tl.store(ids_ptr + (count + ranks[step]), ids[step], chosen[step])
            count += found
    for start in range(count, k, 1024):
        tl.store(ids_ptr + start + tl.arange(0, 1024), -1, start + tl.arange(0, 1024) < k)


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
    LONG: tl.constexpr,
    ROOM: tl.constexpr,
) -> None:
    values_ptr = scratch_ptr + tl.program_id(0) * (2 * ROOM)
    positions_ptr = (values_ptr + ROOM).to(tl.pointer_type(tl.int32)) if LONG else None
    for number in range(tl.program_id(0), batch, tl.num_programs(0)):
        row = tl.cast(number, tl.int64)
        first = tl.maximum(tl.load(ks_ptr + row), 0)
        length = tl.maximum(tl.minimum(tl.load(ke_ptr + row), width), first) - first
        source_ptr = scores_ptr + row * stride_row + first.to(tl.int64) * stride_col
        thinned = False
        if LONG and ((length > ROOM) & (k <= ROOM * 3 // 4)):
            whole = (source_ptr, stride_col, length)
            count = _gather_candidates((values_ptr, positions_ptr), whole, k, ROOM)
            thinned = (k <= count) & (count <= ROOM)
            if thinned:
                source_ptr, length = values_ptr, count
        window = (source_ptr, tl.where(thinned, 1, stride_col), length)
        if LONG and length > ROOM:
            cutoff, above = _cutoff_by_sweeps(window, k)
            ties = tl.maximum(k - above, 0)
        else:
            scores = _load(window, 0, tl.arange(0, ROOM))
            cutoff, reached, above = _select.search(scores, None, k, 0)
            ties = tl.where(reached > k, k - above, -1)
        _list_survivors(ids_ptr + row * k, window, positions_ptr, thinned, k, cutoff, ties)
        tl.debug_barrier()


def window_top_k(scores: torch.Tensor, ks: torch.Tensor, ke: torch.Tensor, k: int) -> torch.Tensor:
    """The positions of the k largest scores in [ks, ke), relative to ks. Nothing else is read.

    Returns [R, k] int32, ascending and then padded with -1. The lowest position wins a tie.
    Windows are clipped to the row, and one with ke ≤ ks is empty. Rows of more than 8192 scores
    take 64 KiB of scratch each, and at most 66 MiB in all.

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
        is_long = width > _ROOM
        scratch = scores.new_empty(programs * 2 * _ROOM * is_long + 1)
        with _runtime.launching_on(device):
            _top_k_kernel[(programs,)](
                *(ids, scores, ks, ke, scratch, rows, k, width, *scores.stride()),
                LONG=is_long,
                ROOM=_ROOM,
                **_compact.options(device),
            )
    return ids


def decode_windows(seq_lens: torch.Tensor, next_n: int) -> tuple[torch.Tensor, torch.Tensor]:
    """ks and ke for decoding: row j of a sequence's next_n sees its first len - next_n + j + 1."""
    steps = torch.arange(1 - next_n, 1, dtype=torch.int32, device=seq_lens.device)
    ke = (seq_lens[:, None] + steps).clamp(min=0).flatten().int()
    return torch.zeros_like(ke), ke
