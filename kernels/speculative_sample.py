"""Chain rejection sampling of draft tokens."""

import torch
import triton
import triton.language as tl

from kernelfuzz.kernels import _draw, _rows, _runtime

__all__ = ["speculative_sample"]


@triton.jit
def _residual(source: tl.tuple, offs_col: tl.tensor) -> tl.tensor:
    target_rows, draft_rows = source
    target = _rows.load_columns(target_rows, offs_col, 0.0)
    return tl.maximum(target - _rows.load_columns(draft_rows, offs_col, 0.0), 0.0)


@triton.jit(
    do_not_specialize=[
        *("ids_ptr", "seed", "batch", "steps", "width"),
        *("stride_db", "stride_dn", "stride_ib", "stride_in", "stride_tb", "stride_tn"),
    ],
    do_not_specialize_on_alignment=["draft_ptr", "target_ptr"],
)
def _chain_kernel(
    out_ptr: tl.tensor,
    draft_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    target_ptr: tl.tensor,
    seed: tl.int64,
    batch: tl.int32,
    steps: tl.int32,
    width: tl.int32,
    stride_db: tl.int64,
    stride_dn: tl.int64,
    stride_dv: tl.tensor,
    stride_ib: tl.int64,
    stride_in: tl.int64,
    stride_tb: tl.int64,
    stride_tn: tl.int64,
    stride_tv: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    offs_row = _rows.tile_rows(ROWS)
    mask_row = offs_row < batch
    out_ptrs = out_ptr + offs_row * (steps + 1)
    draft_ptrs = draft_ptr + offs_row * stride_db
    target_ptrs = target_ptr + offs_row * stride_tb

    alive = mask_row
    accepted = tl.zeros((ROWS, 1), tl.int64)
    for step in range(steps):
        token = tl.load(ids_ptr + offs_row * stride_ib + accepted * stride_in, alive, 0)
        alive &= (token >= 0) & (token < width)
        column = token.to(tl.int64)
        draft = tl.load(draft_ptrs + accepted * stride_dn + column * stride_dv, alive, 0.0)
        target = tl.load(target_ptrs + accepted * stride_tn + column * stride_tv, alive, 0.0)
        alive &= _draw.uniform(seed, offs_row, step) * draft.to(tl.float64) < target.to(tl.float64)
        tl.store(out_ptrs + step, token, alive)
        accepted += alive.to(tl.int64)

    u = _draw.uniform(seed, offs_row, steps)
    target_rows = (target_ptrs + accepted * stride_tn, mask_row, stride_tv, width)
    draft_ptrs += accepted * stride_dn
    draft_rows = (draft_ptrs, mask_row & ~alive, stride_dv, width)
    last = _draw.draw_column(_residual, (target_rows, draft_rows), width, u, BLOCK)
    # Rows that sum to 1 only within rounding can reject and yet leave no residual.
    if tl.max((mask_row & (last < 0)).to(tl.int32)) > 0:
        no_rows = (draft_ptrs, offs_row < 0, stride_dv, width)
        plain = _draw.draw_column(_residual, (target_rows, no_rows), width, u, BLOCK)
        last = tl.where(last < 0, tl.maximum(plain, 0), last)
    for step in range(steps + 1):
        tl.store(
            out_ptrs + step, tl.where(step == accepted, last, -1), mask_row & (step >= accepted)
        )


def speculative_sample(
    draft_probs: torch.Tensor, draft_ids: torch.Tensor, target_probs: torch.Tensor, seed: int
) -> torch.Tensor:
    """Accept each draft token with probability min(1, target / draft), until one is rejected.

    The rejected token is redrawn from max(target - draft, 0); if there is none, one more token
    comes from the last target row. Returns [B, n + 1] int32, with -1 after the last token.

    Args:
        draft_probs: [B, n, V] float32, the distributions that the draft tokens were drawn from.
        draft_ids: [B, n] int32 or int64.
        target_probs: [B, n + 1, V] float32.
        seed: With the row's number, it decides every draw.
    """
    device = draft_probs.device
    _runtime.require("draft_probs", draft_probs, (None, None, None), [torch.float32], device)
    batch, steps, width = draft_probs.shape
    _runtime.require("draft_ids", draft_ids, (batch, steps), [torch.int32, torch.int64], device)
    _runtime.require(
        "target_probs", target_probs, (batch, steps + 1, width), [torch.float32], device
    )
    if not 0 < width <= _rows.MAX_WIDTH:
        raise ValueError(f"the vocabulary has {width} tokens, but needs 1 to {_rows.MAX_WIDTH}")
    out = torch.empty(batch, steps + 1, dtype=torch.int32, device=device)
    if batch == 0:
        return out
    tiling = _rows.tiling(batch, width)
    with _runtime.launching_on(device):
        _chain_kernel[(_runtime.cdiv(batch, tiling["ROWS"]),)](
            *(out, draft_probs, draft_ids, target_probs),
            *(seed % 2**63, batch, steps, width),
            *draft_probs.stride(),
            *draft_ids.stride(),
            *target_probs.stride(),
            **tiling,
        )
    return out
