"""Finds each row's cut, the lowest logit that survives top-k and then top-p, without sorting.

Both filters ask for the highest cut whose survivors weigh enough: top-k weighs each token as 1,
top-p by its probability. The search halves a range of integer keys, so it ends on the exact float.

One sweep leaves the three largest logits of each lane in registers: the shortlist. A cut found
there is final if it is no lower than the spill, the largest logit left off the list. Otherwise the
true cut lies between the two, and further sweeps find it.
"""

import torch
import triton
import triton.language as tl

from kernelfuzz.kernels._keys import float_to_key, key_to_float
from kernelfuzz.kernels._rows import MAX_WIDTH, load_columns, row_sum
from kernelfuzz.kernels._runtime import require


def require_filters(
    logits: torch.Tensor, k: torch.Tensor | None, p: torch.Tensor | None
) -> tuple[int, int]:
    """Check the arguments of `find_cut`, and return the number of rows and columns."""
    require("logits", logits, (None, None), [torch.float32], logits.device)
    batch, width = logits.shape
    require("k", k, (batch,), [torch.int32, torch.int64], logits.device)
    require("p", p, (batch,), [torch.float32], logits.device)
    if width > MAX_WIDTH:
        raise ValueError(f"logits has {width} columns, but at most {MAX_WIDTH} are supported")
    return batch, width


@triton.jit
def weigh(logits: tl.tensor, scale: tl.tuple, BY_MASS: tl.constexpr) -> tl.tensor:
    """`scale` is (the row's largest logit, 1 / temperature)."""
    if BY_MASS:
        return tl.exp((logits - scale[0]) * scale[1])
    else:  # noqa: RET505 (Triton also compiles what follows a return)
        return tl.full(logits.shape, 1.0, tl.float32)


@triton.jit
def _shortlist(rows: tl.tuple, ROWS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    first = tl.full((ROWS, BLOCK), -float("inf"), tl.float32)
    second, third, spill = first, first, first
    for start in range(0, rows[3], BLOCK):
        logits = load_columns(rows, start + tl.arange(0, BLOCK)[None, :], -float("inf"))
        spill = tl.maximum(spill, tl.minimum(third, logits))
        third = tl.maximum(third, tl.minimum(second, logits))
        second = tl.maximum(second, tl.minimum(first, logits))
        first = tl.maximum(first, logits)
    return (first, second, third), tl.max(spill, 1, keep_dims=True)


@triton.jit
def _weight_in_shortlist(shortlist: tl.tuple, weights: tl.tuple, cut: tl.tensor) -> tl.tensor:
    return row_sum(
        tl.where(shortlist[0] >= cut, weights[0], 0.0)
        + tl.where(shortlist[1] >= cut, weights[1], 0.0)
        + tl.where(shortlist[2] >= cut, weights[2], 0.0)
    )


@triton.jit
def _weights_in_row(
    rows: tl.tuple, scale: tl.tuple, cuts: tl.tuple, BY_MASS: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tuple:
    """The survivors' weight at each of three cuts, in one sweep."""
    low = tl.zeros((cuts[0].shape[0], BLOCK), tl.float32)
    middle, high = low, low
    for start in range(0, rows[3], BLOCK):
        logits = load_columns(rows, start + tl.arange(0, BLOCK)[None, :], -float("inf"))
        weights = weigh(logits, scale, BY_MASS)
        low += tl.where(logits >= cuts[0], weights, 0.0)
        middle += tl.where(logits >= cuts[1], weights, 0.0)
        high += tl.where(logits >= cuts[2], weights, 0.0)
    return row_sum(low), row_sum(middle), row_sum(high)


@triton.jit
def _narrow(low: tl.tensor, high: tl.tensor, probe: tl.tensor, enough: tl.tensor) -> tl.tuple:
    inside = (low < probe) & (probe <= high)
    return tl.where(inside & enough, probe, low), tl.where(inside & ~enough, probe - 1, high)


@triton.jit
def _raise_cut(
    rows: tl.tuple,
    shortlist: tl.tuple,
    spill: tl.tensor,
    scale: tl.tuple,
    cut: tl.tensor,
    share: tl.tensor,
    active: tl.tensor,
    BY_MASS: tl.constexpr,
) -> tl.tensor:
    """Raise `cut` in the active rows while `share` survives: a count, or a part of the mass."""
    BLOCK: tl.constexpr = shortlist[0].shape[1]
    weights = (
        weigh(shortlist[0], scale, BY_MASS),
        weigh(shortlist[1], scale, BY_MASS),
        weigh(shortlist[2], scale, BY_MASS),
    )
    goal = share
    if BY_MASS:
        total = _weight_in_shortlist(shortlist, weights, cut)
        spilled = active & (spill >= cut) & (spill > -float("inf"))
        if tl.max(spilled.to(tl.int32)) > 0:
            whole = _weights_in_row(rows, scale, (cut, cut, cut), BY_MASS, BLOCK)[0]
            total = tl.where(spilled, whole, total)
        goal = share * total

    low = float_to_key(cut).to(tl.int64)
    high = tl.where(active, float_to_key(scale[0]).to(tl.int64), low)
    while tl.max(high - low) > 0:
        probe = (low + high + 1) >> 1
        weight = _weight_in_shortlist(shortlist, weights, key_to_float(probe))
        low, high = _narrow(low, high, probe, weight >= goal)

    high = tl.where(active, float_to_key(spill).to(tl.int64), low)
    while tl.max(high - low) > 0:
        quarter = (high - low + 3) >> 2
        probes = (low + quarter, low + 2 * quarter, low + 3 * quarter)
        cuts = (key_to_float(probes[0]), key_to_float(probes[1]), key_to_float(probes[2]))
        found = _weights_in_row(rows, scale, cuts, BY_MASS, BLOCK)
        for i in tl.static_range(3):
            low, high = _narrow(low, high, probes[i], found[i] >= goal)
    return key_to_float(low)


@triton.jit
def find_cut(
    rows: tl.tuple,
    offs_row: tl.tensor,
    k_ptr: tl.tensor,
    p_ptr: tl.tensor,
    sharpness: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """Each row's cut and largest logit. `sharpness` is 1 / temperature."""
    mask_row, width = rows[1], rows[3]
    shortlist, spill = _shortlist(rows, offs_row.shape[0], BLOCK)
    peak = tl.where(mask_row, tl.max(shortlist[0], 1, keep_dims=True), 0.0)
    scale = (peak, sharpness)
    cut = tl.full(peak.shape, -float("inf"), tl.float32)
    if k_ptr is not None:
        k = tl.load(k_ptr + offs_row, mask_row, 0)
        active = mask_row & (k < width)
        cut = _raise_cut(rows, shortlist, spill, scale, cut, k.to(tl.float32), active, False)
    if p_ptr is not None:
        p = tl.load(p_ptr + offs_row, mask_row, 1.0)
        cut = _raise_cut(rows, shortlist, spill, scale, cut, p, p < 1.0, True)
    return cut, peak
