"""Top-k, then top-p masking, in place."""

import torch
import triton
import triton.language as tl

from kernelfuzz.kernels import _cutoff, _launch, _nucleus, _rows, _runtime

__all__ = ["top_k_top_p", "warmup"]


_MOST_SPLITS = 8
_STEPS = tl.constexpr(1 if _runtime.INTERPRETED else 8)  # loads in flight


@triton.jit
def _mask_below(
    rows: tl.tuple, cutoff: tl.tensor, live: tl.tensor, split: tl.tensor, splits: tl.tensor
) -> None:
    """Masks every `splits`-th tile. `live` says which vectors of 4 lanes may have a survivor, and
    the others are not read. It starts at the end, which the last sweep has left in the L2."""
    row_ptrs, mask_row, stride_col, width = rows
    LANES: tl.constexpr = live.shape[1] * 4
    offs_lane = tl.arange(0, LANES // 4)[None, :, None] * 4 + tl.arange(0, 4)[None, None, :]
    tiles = tl.cdiv(width, _STEPS * LANES)
    for done in range(split, tiles, splits):
        steps: tl.tuple = ()
        for step in tl.static_range(_STEPS):
            offs_col = ((tiles - 1 - done) * _STEPS + step) * LANES + offs_lane
            ptrs = row_ptrs[:, :, None] + offs_col.to(tl.int64) * stride_col
            mask = mask_row[:, :, None] & (offs_col < width)
            steps += ((ptrs, mask, tl.load(ptrs, mask & live[:, :, None], -float("inf"))),)
        for step in tl.static_range(_STEPS):
            ptrs, mask, logits = steps[step]
            tl.store(ptrs, tl.where(logits < cutoff[:, :, None], -float("inf"), logits), mask)


@triton.jit(do_not_specialize=["k_ptr", "p_ptr", "batch", "vectors", "stride_row"])
def _mask_kernel(
    logits_ptr: tl.tensor,
    k_ptr: tl.tensor,
    p_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    batch: tl.int32,
    vectors: tl.int32,
    stride_row: tl.int64,
    stride_col: tl.tensor,
    VECTOR: tl.constexpr,
    ROOM: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    offs_row, split = _rows.tile_rows(ROWS), tl.program_id(1)
    mask_row, width = offs_row < batch, vectors * VECTOR
    k, p, filtered = None, None, tl.zeros((ROWS, 1), tl.int1)
    if k_ptr is not None:
        k = tl.load(k_ptr + offs_row, mask_row, width)
        filtered |= k < width
    if p_ptr is not None:
        p = tl.load(p_ptr + offs_row, mask_row, 1.0)
        filtered |= p < 1.0
    rows = (logits_ptr + offs_row * (stride_row * VECTOR), filtered, stride_col, width)
    cutoff, is_listed, row = tl.zeros((ROWS, 1), tl.float32), False, tl.program_id(0)
    if scratch_ptr is not None and _nucleus.has_only_top_p(k_ptr, p_ptr, row, width):  # ROWS is 1
        is_listed, found = _nucleus.search_list(scratch_ptr, row, tl.load(p_ptr + row), width, ROOM)
        cutoff += found
    # Sweeps have to see the row unmasked, so a row that needs them is left to its first program.
    if is_listed | ((split == 0) & _rows.any_row(filtered)):
        VECTORS: tl.constexpr = min(BLOCK, _cutoff.LANES) // 4
        peaks = tl.full((ROWS, VECTORS), float("inf"), tl.float32)
        if not is_listed:
            cutoff, _, shortlist = _cutoff.find_cutoff(rows, k, p, 1.0, BLOCK)
            peaks = tl.max(tl.reshape(shortlist[0], (ROWS, VECTORS, 4)), 2)
        splits = tl.where(is_listed, tl.num_programs(1), 1)
        _mask_below(rows, cutoff, ~(peaks < cutoff), split, splits)


@_launch.planned
def _plan(
    logits: torch.Tensor, k: torch.Tensor | None, p: torch.Tensor | None
) -> tuple[int, list[_launch.Launch]]:
    """The words of scratch, and the launches."""
    batch, width = _cutoff.require_filters(logits, k, p)
    if logits.numel() == 0 or (k is None and p is None):
        return 0, []
    stride_row, stride_col = logits.stride()
    if (batch > 1 and stride_row == 0) or (width > 1 and stride_col == 0):
        raise ValueError("logits is an expanded view, which cannot be masked in place")
    tiling, vector = _rows.tiling(batch, width), _rows.vector_width(logits)
    words, room, splits, launches = 0, 0, 1, list[_launch.Launch]()
    if p is not None and width in _nucleus.WIDTHS:
        words, room, launches = _nucleus.plan(logits)
        splits, tiling["ROWS"] = min(max(_runtime.SMS // batch, 1), _MOST_SPLITS), 1
    grid = (_runtime.cdiv(batch, tiling["ROWS"]), splits, 1)
    sizes = batch, width // vector, stride_row // vector, stride_col
    constants = {"VECTOR": vector, "ROOM": room, **tiling}
    return words, [*launches, _launch.bind(_mask_kernel, logits.device, grid, *sizes, **constants)]


def top_k_top_p(
    logits: torch.Tensor, k: torch.Tensor | None, p: torch.Tensor | None
) -> torch.Tensor:
    """Keep each row's k largest logits, then the fewest of those that hold p of their mass.

    The rest become -inf, in place. Tie rule: every token equal to a survivor survives, in both
    filters and at every batch size. k ≥ V and p ≥ 1 switch a filter off. A row with NaN may lose
    any of its tokens, its NaNs too, so look for those before masking.

    A row gives the same bits in every batch and layout. With p, rows of 16,385 to 524,288 logits
    take up to 66 KiB of scratch each, and 66 MiB in all. It comes from torch's allocator for each
    call, so streams and CUDA graphs share none.

    Args:
        logits: [B, V] float32, with any strides that do not overlap.
        k: [B] int32 or int64, or None.
        p: [B] float32, or None.
    """
    k, p = _runtime.packed(k), _runtime.packed(p)
    words, launches = _plan(logits, k, p)
    if words > _nucleus.MOST_WORDS:
        half = max(len(logits) // 8 * 4, 1)  # in fours, so that both parts are aligned alike
        for rows in (slice(half), slice(half, None)):
            top_k_top_p(logits[rows], *(None if one is None else one[rows] for one in (k, p)))
        return logits
    scratch = logits.new_empty(words) if words else None
    for launch in launches:
        launch(logits, k, p, scratch)
    return logits


def warmup(logits: torch.Tensor) -> None:
    """Compile for every later call on logits of this width, row stride and alignment, whatever
    their number of rows and their filters. The logits stay as they are."""
    rows, width = _cutoff.require_filters(logits, None, None)
    p = torch.ones(rows, device=logits.device)
    top_k_top_p(logits, None, p)
    for dtype in (torch.int32, torch.int64):
        k = torch.full((rows,), width, dtype=dtype, device=logits.device)
        top_k_top_p(logits, k, None)
        top_k_top_p(logits, k, p)
