"""Top-k, then top-p masking, in place."""

import torch
import triton
import triton.language as tl

from kernelfuzz.kernels import _cut, _rows, _runtime

__all__ = ["top_k_top_p"]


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
    row_ptrs = logits_ptr + offs_row * (stride_row * VECTOR)
    width = vectors * VECTOR
    rows = (row_ptrs, offs_row < batch, stride_col, width)
    cut, _ = _cut.find_cut(rows, offs_row, k_ptr, p_ptr, 1.0, BLOCK)

    mask_row = (offs_row < batch) & (cut > -float("inf"))
    for start in range(0, width, BLOCK):
        offs_col = start + tl.arange(0, BLOCK)[None, :]
        ptrs = row_ptrs + offs_col.to(tl.int64) * stride_col
        mask = mask_row & (offs_col < width)
        logits = tl.load(ptrs, mask)
        tl.store(ptrs, tl.where(logits < cut, -float("inf"), logits), mask)


def top_k_top_p(
    logits: torch.Tensor, k: torch.Tensor | None, p: torch.Tensor | None
) -> torch.Tensor:
    """Keep each row's k largest logits, then the fewest of those that hold p of their mass.

    The rest become -inf, in place. Tie rule: every token equal to a survivor survives, in both
    filters and at every batch size. k ≥ V and p ≥ 1 switch a filter off.

    Masses are summed in fp32, in an order that follows the strides and the alignment. A p within
    rounding of a prefix sum can therefore cut one token apart in two layouts of the same row.

    Args:
        logits: [B, V] float32, with any strides that do not overlap.
        k: [B] int32 or int64, or None.
        p: [B] float32, or None.
    """
    batch, width = _cut.require_filters(logits, k, p)
    if logits.numel() == 0 or (k is None and p is None):
        return logits
    if any(
        size > 1 and stride == 0 for size, stride in zip(logits.shape, logits.stride(), strict=True)
    ):
        raise ValueError("logits is an expanded view, which cannot be masked in place")
    tiling = _rows.tiling(batch, width)
    vector = _rows.vector_width(logits)
    with _runtime.launching_on(logits.device):
        _mask_kernel[(triton.cdiv(batch, tiling["ROWS"]),)](
            logits,
            _runtime.packed(k),
            _runtime.packed(p),
            batch,
            width // vector,
            logits.stride(0) // vector,
            logits.stride(1),
            VECTOR=vector,
            **tiling,
        )
    return logits
