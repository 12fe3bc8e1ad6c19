"""Finds each row's cutoff, the lowest logit that survives top-k and then top-p, without sorting.

Both filters ask for the highest cutoff whose survivors weigh enough: top-k weighs each token as 1,
top-p by its probability. The search narrows a bracket of integer keys, and ends on an exact float.

One sweep leaves a shortlist in registers. A cutoff found there is final if it is no lower than the
spill. Otherwise each further sweep weighs three guesses and shortlists what lies just below the
highest, which ends the search once that guess is within a few hundred tokens of the cutoff.
"""

import torch
import triton
import triton.language as tl

from kernelfuzz.kernels import _tally
from kernelfuzz.kernels._keys import float_to_key, key_to_float, midway
from kernelfuzz.kernels._rows import MAX_WIDTH, any_row, row_max, row_sum
from kernelfuzz.kernels._runtime import INTERPRETED, require

# More would lengthen every step of the search; the interpreter pays by the tile instead.
LANES = tl.constexpr(4096 if INTERPRETED else 2048)
_UNKNOWN = tl.constexpr(float("inf"))


def require_filters(
    logits: torch.Tensor, k: torch.Tensor | None, p: torch.Tensor | None
) -> tuple[int, int]:
    """Check the arguments of `find_cutoff`, and return the number of rows and columns."""
    device = logits.device
    require("logits", logits, (None, None), [torch.float32], device)
    batch, width = logits.shape
    require("k", k, (batch,), [torch.int32, torch.int64], device)
    require("p", p, (batch,), [torch.float32], device)
    if width > MAX_WIDTH:
        raise ValueError(f"logits has {width} columns, but at most {MAX_WIDTH} are supported")
    return batch, width


@triton.jit
def _key(value: tl.tensor) -> tl.tensor:
    return float_to_key(value).to(tl.int64)


@triton.jit
def _listed(shortlist: tl.tuple, weights: tl.tuple, cutoff: tl.tensor) -> tl.tensor:
    return (
        tl.where(shortlist[0] >= cutoff, weights[0], 0)
        + tl.where(shortlist[1] >= cutoff, weights[1], 0)
        + tl.where(shortlist[2] >= cutoff, weights[2], 0)
    )


@triton.jit
def _weigh_list(shortlist: tl.tuple, scale: tl.tuple, BY_MASS: tl.constexpr) -> tl.tuple:
    return (
        _tally.weigh(shortlist[0], scale, BY_MASS),
        _tally.weigh(shortlist[1], scale, BY_MASS),
        _tally.weigh(shortlist[2], scale, BY_MASS),
    )


@triton.jit
def _nearest(shortlist: tl.tuple, cutoff: tl.tensor, below: tl.tensor) -> tl.tensor:
    """The key of the nearest listed logit: `below` the cutoff, or else at or above it."""
    sign, best = tl.where(below, 1.0, -1.0), tl.full(shortlist[0].shape, -float("inf"), tl.float32)
    for place in tl.static_range(3):
        side = (shortlist[place] < cutoff) == below
        best = tl.where(side, tl.maximum(best, sign * shortlist[place]), best)
    return float_to_key(sign * row_max(best))


@triton.jit
def _search_list(
    shortlist: tl.tuple,
    scale: tl.tuple,
    unit: tl.tensor,
    missing: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    BY_MASS: tl.constexpr,
) -> tl.tuple:
    """Bisect for the cutoff at which the list supplies the `missing` weight, in whole `unit`s.

    Returns the new bracket, and the weight that the list holds above the spill.
    """
    spill, real = shortlist[3], _weigh_list(shortlist, scale, BY_MASS)
    weights = (
        (real[0] * unit + 0.5).to(tl.int32),
        (real[1] * unit + 0.5).to(tl.int32),
        (real[2] * unit + 0.5).to(tl.int32),
    )
    need = tl.maximum(tl.ceil(missing * unit).to(tl.int32), 1)
    clear = tl.maximum(_key(spill) + 1, low)
    sure = row_sum(_listed(shortlist, weights, key_to_float(clear)))
    found = tl.where(sure >= need, tl.minimum(clear, high), low)
    high = tl.where(sure >= need, high, tl.maximum(tl.minimum(high, clear - 1), low))
    top = tl.where(row_sum(_listed(shortlist, weights, key_to_float(low + 1))) >= need, high, found)
    found, top = found.to(tl.int32), top.to(tl.int32)
    while any_row(top > found):
        probe = midway(found, top)
        weight = row_sum(_listed(shortlist, weights, key_to_float(probe)))
        # With just enough, no higher cutoff has other survivors.
        exactly = (weight == need) & (key_to_float(probe) > spill)
        # Going on to the next listed logit skips the keys between, which are most of them.
        nearest = _nearest(shortlist, key_to_float(probe), weight < need)
        raised = tl.minimum(tl.maximum(nearest, probe), top)
        lowered = tl.maximum(tl.minimum(nearest, probe - 1), found)
        top = tl.where(weight < need, lowered, tl.where(exactly, raised, top))
        found = tl.where(weight < need, found, raised)
    found = found.to(tl.int64)
    return found, tl.where(sure >= need, found, high), sure.to(tl.float32) / unit


@triton.jit
def _guess(
    bracket: tl.tuple, weights: tl.tuple, goal: tl.tensor, peak: tl.tensor, by_keys: tl.tensor
) -> tl.tuple:
    """Three keys in (low, high]: around where the `weights` at its ends put the goal, or evenly
    spaced if the lower is not known. `by_keys` quarters the keys, which always makes progress."""
    low, high, inside = bracket[0], bracket[1], weights[0] - weights[1]
    share = (goal - weights[1]) / inside
    top, known = key_to_float(high), share > 0
    span = top - key_to_float(low)
    span = tl.where(known, span, tl.minimum(span, 2 * (peak - top)))
    centre = top - span * tl.where(known, share, 0.6)
    spread = span * tl.where(known, 1 / 16, 1 / 3)
    quarter = (high - low + 3) >> 2
    by_keys |= ~((span > 0) & (span < float("inf")))
    return (
        _within(tl.where(by_keys, low + quarter, _key(centre - spread)), low, high),
        _within(tl.where(by_keys, low + 2 * quarter, _key(centre)), low, high),
        _within(tl.where(by_keys, low + 3 * quarter, _key(centre + spread)), low, high),
    )


@triton.jit
def _within(key: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(key, low + 1), high)


@triton.jit
def raise_cutoff(
    rows: tl.tuple,
    shortlist: tl.tuple,
    scale: tl.tuple,
    cutoff: tl.tensor,
    share: tl.tensor,
    active: tl.tensor,
    BY_MASS: tl.constexpr,
) -> tl.tensor:
    """Raise `cutoff` in the active rows while `share` survives: a count, or a part of the mass."""
    BLOCK: tl.constexpr = shortlist[0].shape[1]
    goal, unit = share, tl.full(share.shape, 1.0, tl.float32)
    if BY_MASS:
        total = _tally.add_lanes(
            _listed(shortlist, _weigh_list(shortlist, scale, True), cutoff), True
        )
        spilled = active & (shortlist[3] >= cutoff) & (shortlist[3] > -float("inf"))
        if any_row(spilled):
            total = tl.where(spilled, _tally.mass_from(rows, scale, cutoff, BLOCK), total)
        # Whole units of 2^-30 misplace at most 3·BLOCK·2^-31 of the mass, which is below 6e-6.
        goal, unit = tl.maximum(share * total, 0.5), 2.0**30 / total

    low = _key(cutoff)
    high = tl.where(active, tl.maximum(_key(scale[0]), low), low)
    low, high, above = _search_list(shortlist, scale, unit, goal, low, high, BY_MASS)
    from_low, by_keys = tl.full(goal.shape, _UNKNOWN, tl.float32), tl.zeros(goal.shape, tl.int1)
    while any_row(high > low):
        before, was_above = from_low - above, above
        probes = _guess((low, high), (from_low, above), goal, scale[0], by_keys)
        cutoffs = key_to_float(probes[0]), key_to_float(probes[1]), key_to_float(probes[2])
        bracket = key_to_float(low), key_to_float(high)
        found, below, ends = _tally.probing_sweep(rows, scale, bracket, cutoffs, BY_MASS, BLOCK)
        for i in tl.static_range(3):
            inside = (low < probes[i]) & (probes[i] <= high)
            enough, short = inside & (found[i] >= goal), inside & ~(found[i] >= goal)
            low, from_low = tl.where(enough, probes[i], low), tl.where(enough, found[i], from_low)
            high, above = tl.where(short, probes[i] - 1, high), tl.where(short, found[i], above)
            high = tl.where(enough & (found[i] == goal), low, high)
        high = tl.maximum(tl.minimum(high, _key(ends[1])), low)
        low = tl.minimum(tl.maximum(low, _key(ends[0])), high)

        useful = found[2] < goal
        listed = _search_list(
            below, scale, unit, goal - found[2], low, tl.where(useful, high, low), BY_MASS
        )
        lowered = useful & (listed[1] < high)
        above = tl.where(lowered, found[2] + listed[2], above)
        from_low = tl.where(listed[0] > low, _UNKNOWN, from_low)
        low, high = listed[0], tl.where(useful, listed[1], high)
        # A way of guessing stays while it halves the weight in the bracket, or doubles that above.
        by_keys ^= ~((2 * (from_low - above) < before) | (above > 2 * was_above))
    return key_to_float(low)


@triton.jit
def find_cutoff(
    rows: tl.tuple, k: tl.tensor, p: tl.tensor, sharpness: tl.tensor, BLOCK: tl.constexpr
) -> tl.tuple:
    """Each row's cutoff, largest logit and shortlist. `sharpness` is 1 / temperature."""
    mask_row, width = rows[1], rows[3]
    shortlist = _tally.first_sweep(rows, mask_row.shape[0], min(BLOCK, LANES))
    peak = tl.where(mask_row, row_max(shortlist[0]), 0.0)
    scale = (peak, sharpness)
    cutoff = tl.full(peak.shape, -float("inf"), tl.float32)
    if k is not None:
        cutoff = raise_cutoff(
            rows, shortlist, scale, cutoff, k.to(tl.float32), mask_row & (k < width), False
        )
    if p is not None:
        cutoff = raise_cutoff(rows, shortlist, scale, cutoff, p, mask_row & (p < 1.0), True)
    return cutoff, peak, shortlist
