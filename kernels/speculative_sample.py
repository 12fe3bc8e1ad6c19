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


@triton.jit
def _uniform(noise: tl.tuple, uniforms_ptr: tl.tensor, step: tl.tensor) -> tl.tensor:
    seed, offs_row, mask_row, steps = noise
    if uniforms_ptr is not None:
        u = tl.load(uniforms_ptr + offs_row * (steps + 1) + step, mask_row, 0.0)
    else:
        u = _draw.uniform(seed, offs_row, step)
    return u


@triton.jit(
    do_not_specialize=[
        *("ids_ptr", "uniforms_ptr", "seed", "batch", "steps", "width"),
        *("stride_db", "stride_dn", "stride_ib", "stride_in", "stride_tb", "stride_tn"),
    ],
    do_not_specialize_on_alignment=["draft_ptr", "target_ptr"],
)
def _chain_kernel(
    out_ptr: tl.tensor,
    draft_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    target_ptr: tl.tensor,
    uniforms_ptr: tl.tensor,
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
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    offs_row = _rows.tile_rows(ROWS)
    mask_row = offs_row < batch
    out_ptrs = out_ptr + offs_row * (steps + 1)
    draft_ptrs = draft_ptr + offs_row * stride_db
    target_ptrs = target_ptr + offs_row * stride_tb

    noise = (seed, offs_row, mask_row, steps)
    alive = mask_row
    accepted = tl.zeros((ROWS, 1), tl.int64)
    for step in range(steps):
        token = tl.load(ids_ptr + offs_row * stride_ib + accepted * stride_in, alive, 0)
        alive &= (token >= 0) & (token < width)
        column = token.to(tl.int64)
        draft = tl.load(draft_ptrs + accepted * stride_dn + column * stride_dv, alive, 0.0)
        target = tl.load(target_ptrs + accepted * stride_tn + column * stride_tv, alive, 0.0)
        alive &= _uniform(noise, uniforms_ptr, step) * draft.to(tl.float64) < target.to(tl.float64)
        tl.store(out_ptrs + step, token, alive)
        accepted += alive.to(tl.int64)

    u = _uniform(noise, uniforms_ptr, steps)
    target_rows = (target_ptrs + accepted * stride_tn, mask_row, stride_tv, width)
    draft_ptrs += accepted * stride_dn
    rejected = mask_row & ~alive
    if PADDED:  # a chain that stopped at padding has no draft to subtract
        rejected &= tl.load(ids_ptr + offs_row * stride_ib + accepted * stride_in, rejected, 0) >= 0
    draft_rows = (draft_ptrs, rejected, stride_dv, width)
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
    draft_probs: torch.Tensor,
    draft_ids: torch.Tensor,
    target_probs: torch.Tensor,
    seed: int,
    *,
    uniforms: torch.Tensor | None = None,
    padded: bool = False,
) -> torch.Tensor:
    """Accept each draft token with probability min(1, target / draft), until one is rejected.

    The rejected token is redrawn from max(target - draft, 0); if there is none, one more token
    comes from the last target row. Returns [B, n + 1] int32, with -1 after the last token. A chain
    with NaN gives some tokens in range.

    Args:
        draft_probs: [B, n, V] float32, the distributions that the draft tokens were drawn from.
        draft_ids: [B, n] int32 or int64.
        target_probs: [B, n + 1, V] float32.
        seed: With the row's number, it decides every draw.
        uniforms: [B, n + 1] float64 in [0, 1), in place of the seed. Draft token j is accepted if
            uniforms[:, j] · draft < target, and the last column draws the last token.
        padded: Whether `draft_ids` may end in -1. A chain that reaches the first -1 takes its last
            token from that step's target row.
    """
    device = draft_probs.device
    _runtime.require("draft_probs", draft_probs, (None, None, None), [torch.float32], device)
    batch, steps, width = draft_probs.shape
    _runtime.require("draft_ids", draft_ids, (batch, steps), [torch.int32, torch.int64], device)
    _runtime.require(
        "target_probs", target_probs, (batch, steps + 1, width), [torch.float32], device
    )
    _runtime.require("uniforms", uniforms, (batch, steps + 1), [torch.float64], device)
    if not 0 < width <= _rows.MAX_WIDTH:
        raise ValueError(f"the vocabulary has {width} tokens, but needs 1 to {_rows.MAX_WIDTH}")
    out = torch.empty(batch, steps + 1, dtype=torch.int32, device=device)
    if batch == 0:
        return out
    tiling = _rows.tiling(batch, width)
    with _runtime.launching_on(device):
        _chain_kernel[(_runtime.cdiv(batch, tiling["ROWS"]),)](
            *(out, draft_probs, draft_ids, target_probs, _runtime.packed(uniforms)),
            *(seed % 2**63, batch, steps, width),
            *draft_probs.stride(),
            *draft_ids.stride(),
            *target_probs.stride(),
            PADDED=padded,
            **tiling,
        )
    return out
