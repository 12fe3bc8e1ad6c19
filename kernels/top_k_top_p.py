"""Top-k, then top-p masking, in place."""

import torch
import triton
import triton.language as tl

from kernelfuzz.kernels import _cutoff, _rows, _runtime

__all__ = ["top_k_top_p", "warmup"]


@triton.jit(do_not_specialize=["k_ptr", "p_ptr", "batch", "vectors", "stride_row"])
def _mask_kernel(
    logits_ptr: tl.tensor,
    k_ptr: tl.tensor,
    p_ptr: tl.tensor,
    batch: tl.int32,
    vectors: tl.int32,
    stride_row: tl.int64,
    stride_col: tl.tensor,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    offs_row = _rows.tile_rows(ROWS)
    mask_row, width = offs_row < batch, vectors * VECTOR
    k, p, filtered = None, None, tl.zeros((ROWS, 1), tl.int1)
    if k_ptr is not None:
        k = tl.load(k_ptr + offs_row, mask_row, width)
        filtered |= k < width
    if p_ptr is not None:
        p = tl.load(p_ptr + offs_row, mask_row, 1.0)
        filtered |= p < 1.0
    if _rows.any_row(filtered):
        row_ptrs = logits_ptr + offs_row * (stride_row * VECTOR)
        cutoff, _ = _cutoff.find_cutoff((row_ptrs, filtered, stride_col, width), k, p, 1.0, BLOCK)
        # From the end, which the last sweep has left in the L2.
        WIDE: tl.constexpr = 2 * BLOCK
        tiles = tl.cdiv(width, WIDE)
        for done in range(tiles):
            offs_col = (tiles - 1 - done) * WIDE + tl.arange(0, WIDE)[None, :]
            ptrs = row_ptrs + offs_col.to(tl.int64) * stride_col
            mask = filtered & (offs_col < width)
            logits = tl.load(ptrs, mask)
            tl.store(ptrs, tl.where(logits < cutoff, -float("inf"), logits), mask)


def top_k_top_p(
    logits: torch.Tensor, k: torch.Tensor | None, p: torch.Tensor | None
) -> torch.Tensor:
    """Keep each row's k largest logits, then the fewest of those that hold p of their mass.

    The rest become -inf, in place. Tie rule: every token equal to a survivor survives, in both
    filters and at every batch size. k ≥ V and p ≥ 1 switch a filter off.

    A row gives the same bits in every batch and layout. No scratch memory is used.

    Args:
        logits: [B, V] float32, with any strides that do not overlap.
        k: [B] int32 or int64, or None.
        p: [B] float32, or None.
    """
    batch, width = _cutoff.require_filters(logits, k, p)
    if logits.numel() == 0 or (k is None and p is None):
        return logits
    stride_row, stride_col = logits.stride()
    if (batch > 1 and stride_row == 0) or (width > 1 and stride_col == 0):
        raise ValueError("logits is an expanded view, which cannot be masked in place")
    tiling = _rows.tiling(batch, width)
    vector = _rows.vector_width(logits)
    with _runtime.launching_on(logits.device):
        _mask_kernel[(_runtime.cdiv(batch, tiling["ROWS"]),)](
            logits,
            _runtime.packed(k),
            _runtime.packed(p),
            batch,
            width // vector,
            stride_row // vector,
            stride_col,
            VECTOR=vector,
            **tiling,
        )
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
