"""The one fused kernel behind both routers. A tile holds whole rows of experts.

    lane = group · BLOCK_SIZE + place in the group

Without groups, all experts are one group.
"""

import torch
import triton
import triton.language as tl

from kernelfuzz.kernels import _rows, _runtime
from kernelfuzz.kernels._keys import float_to_key

MAX_EXPERTS = 1024
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)

_BARRED = tl.constexpr(-(2**31))  # a key below that of -inf
_LANES = tl.constexpr(MAX_EXPERTS - 1)  # as a mask


@triton.jit
def _keys(ranks: tl.tensor) -> tl.tensor:
    """NaN counts as -inf, and -0 as 0."""
    return float_to_key(tl.where(ranks == ranks, tl.where(ranks == 0, 0.0, ranks), -float("inf")))


@triton.jit
def _scores(logits: tl.tensor, softmax: tl.tuple) -> tl.tensor:
    """`softmax` is (the largest logit, 1 / the sum), or None for a sigmoid."""
    return tl.sigmoid(logits) if softmax is None else tl.exp(logits - softmax[0]) * softmax[1]


@triton.jit
def _take_best(keys: tl.tensor, TAGGED: tl.constexpr) -> tl.tuple:
    """The lane of each row's highest key, the lowest on a tie, and the keys without it."""
    best = _rows.row_max(keys)
    if TAGGED:
        winner, taken = ~best & _LANES, keys == best
    else:
        offs_lane = tl.arange(0, keys.shape[1])[None, :]
        winner = _rows.row_min(tl.where(keys == best, offs_lane, keys.shape[1]))
        taken = offs_lane == winner
    return winner, tl.where(taken, _BARRED, keys)


@triton.jit
def _in_best_groups(
    ranks: tl.tensor, groups: tl.tensor, top_groups: tl.tensor, BLOCK_SIZE: tl.constexpr
) -> tl.tensor:
    ROWS: tl.constexpr = ranks.shape[0]
    BLOCK_GROUPS: tl.constexpr = ranks.shape[1] // BLOCK_SIZE
    grouped = tl.reshape(ranks, (ROWS, BLOCK_GROUPS, BLOCK_SIZE))
    best = tl.max(grouped, 2)
    is_best = grouped == best[:, :, None]
    second = tl.max(tl.where(is_best, -float("inf"), grouped), 2)
    second = tl.where(tl.sum(is_best.to(tl.int32), 2) > 1, best, second)
    keys = tl.where(tl.arange(0, BLOCK_GROUPS)[None, :] < groups, _keys(best + second), _BARRED)
    for _ in range(top_groups):
        keys = _take_best(keys, False)[1]
    kept = keys == _BARRED
    return tl.reshape(tl.broadcast_to(kept[:, :, None], grouped.shape), ranks.shape)


@triton.jit(do_not_specialize=["tokens", "k", "groups", "top_groups", "renormalize"])
def _route_kernel(
    weights_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    tokens: tl.int32,
    k: tl.int32,
    groups: tl.int32,
    top_groups: tl.int32,
    renormalize: tl.int32,
    scale: tl.tensor,
    size: tl.tensor,
    stride_row: tl.tensor,
    stride_col: tl.tensor,
    SOFTMAX: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    offs_row = _rows.tile_rows(ROWS)
    offs_lane = tl.arange(0, BLOCK_GROUPS * BLOCK_SIZE)[None, :]
    experts, mask_lane = offs_lane, offs_lane < size
    if BLOCK_GROUPS > 1:
        group, place = offs_lane // BLOCK_SIZE, offs_lane % BLOCK_SIZE
        experts, mask_lane = group * size + place, (group < groups) & (place < size)
    row_ptrs, mask_row = logits_ptr + offs_row * stride_row, offs_row < tokens
    ptrs = row_ptrs + experts.to(tl.int64) * stride_col
    logits = tl.load(ptrs, mask_row & mask_lane, -float("inf")).to(tl.float32)
    softmax = None
    if SOFTMAX:
        peak = _rows.row_max(logits)
        softmax = peak, 1 / _rows.row_sum(tl.exp(logits - peak))

    ranks = logits  # they order the scores even where those underflow
    if bias_ptr is not None:
        ranks = _scores(logits, softmax) + tl.load(bias_ptr + experts, mask_lane, -float("inf"))
    if BLOCK_GROUPS > 1:
        mask_lane &= _in_best_groups(ranks, groups, top_groups, BLOCK_SIZE)
    # A 16-bit logit leaves room for the lane in its key, which saves a reduction for each slot.
    TAGGED: tl.constexpr = bias_ptr is None and logits_ptr.dtype.element_ty != tl.float32
    keys = (_keys(ranks) | _LANES) - offs_lane if TAGGED else _keys(ranks)
    keys = tl.where(mask_lane, keys, _BARRED)
    offs_slot, ids = tl.arange(0, BLOCK_K)[None, :], tl.zeros((ROWS, BLOCK_K), tl.int32)
    for slot in range(k):
        winner, keys = _take_best(keys, TAGGED)
        ids = tl.where(offs_slot == slot, winner, ids)
    if BLOCK_GROUPS > 1:
        ids = ids // BLOCK_SIZE * size + ids % BLOCK_SIZE

    mask, offs_out = mask_row & (offs_slot < k), offs_row * k + offs_slot
    chosen = tl.load(row_ptrs + ids.to(tl.int64) * stride_col, mask, -float("inf"))
    weights = _scores(chosen.to(tl.float32), softmax)
    if renormalize:
        weights /= _rows.row_sum(weights) + 1e-20
    tl.store(weights_ptr + offs_out, weights * scale, mask)
    tl.store(ids_ptr + offs_out, ids, mask)
    if positions_ptr is not None:
        tl.store(positions_ptr + offs_out, offs_slot * tokens + offs_row, mask)


def route(
    logits: torch.Tensor,
    bias: torch.Tensor | None,
    k: int,
    groups: tuple[int, int],
    *,
    softmax: bool,
    renormalize: bool,
    scale: float,
    positions: bool = False,
) -> tuple[torch.Tensor, ...]:
    """`groups` is (how many there are, how many stay)."""
    device = logits.device
    _runtime.require("logits", logits, (None, None), _DTYPES, device)
    (tokens, experts), (count, kept) = logits.shape, groups
    _runtime.require("bias", bias, (experts,), [torch.float32], device)
    if experts > MAX_EXPERTS:
        raise ValueError(f"logits has {experts} experts, but at most {MAX_EXPERTS} are supported")
    if not 1 <= kept <= count or experts % count or (count > 1 and experts < 2 * count):
        raise ValueError(f"{experts} experts cannot form {count} groups of which {kept} stay")
    size = experts // count
    if not 1 <= k <= kept * size:
        raise ValueError(f"k is {k}, but should be from 1 to {kept * size}")

    dtypes = (torch.float32, torch.int32, torch.int32)[: 2 + positions]
    outputs = tuple(torch.empty(tokens, k, dtype=dtype, device=device) for dtype in dtypes)
    block_groups, block_size = _runtime.power_of_2(count), _runtime.power_of_2(size)
    # One warp keeps every reduction out of shared memory.
    rows = max(128 // (block_groups * block_size), 1)
    if _runtime.INTERPRETED:
        rows = min(_runtime.power_of_2(tokens), 2**17 // (block_groups * block_size))
    if tokens:
        with _runtime.launching_on(device):
            _route_kernel[(_runtime.cdiv(tokens, rows),)](
                *(*outputs, None)[:3],
                *(logits, _runtime.packed(bias), tokens, k, count, kept, int(renormalize)),
                *(float(scale), size, *logits.stride()),
                SOFTMAX=softmax,
                ROWS=rows,
                BLOCK_GROUPS=block_groups,
                BLOCK_SIZE=block_size,
                BLOCK_K=_runtime.power_of_2(k),
                num_warps=1,
            )
    return outputs
