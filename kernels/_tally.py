"""What one sweep of a row leaves in registers: weights above a few cutoffs, and a shortlist.

A lane is a column modulo BLOCK. Each lane adds its own terms in order, and the lanes are added as
integers, so a sum has the same bits in every batch and layout.
"""

import triton
import triton.language as tl

from kernelfuzz.kernels._rows import UNROLL, load_columns, row_max, row_min, row_sum


@triton.jit
def weigh(logits: tl.tensor, scale: tl.tuple, BY_MASS: tl.constexpr) -> tl.tensor:
    """`scale` is (the row's largest logit, 1 / temperature)."""
    if BY_MASS:
        return tl.exp2((logits - scale[0]) * (scale[1] * 1.4426950408889634))
    else:  # noqa: RET505 (Triton also compiles what follows a return)
        return tl.full(logits.shape, 1.0, tl.float32)


@triton.jit
def to_fixed(mass: tl.tensor) -> tl.tensor:
    """A row weighs at most 2^24, so its sum fits."""
    return (mass * 2.0**38).to(tl.int64)


@triton.jit
def from_fixed(mass: tl.tensor) -> tl.tensor:
    return mass.to(tl.float32) * 2.0**-38


@triton.jit
def add_lanes(lanes: tl.tensor, BY_MASS: tl.constexpr) -> tl.tensor:
    return from_fixed(row_sum(to_fixed(lanes))) if BY_MASS else row_sum(lanes)


@triton.jit
def _no_places(ROWS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    nothing = tl.full((ROWS, BLOCK), -float("inf"), tl.float32)
    return nothing, nothing, nothing, nothing


@triton.jit
def _admit(places: tl.tuple, logits: tl.tensor) -> tl.tuple:
    """Each lane keeps its four largest."""
    return (
        tl.maximum(places[0], logits),
        tl.maximum(places[1], tl.minimum(places[0], logits)),
        tl.maximum(places[2], tl.minimum(places[1], logits)),
        tl.maximum(places[3], tl.minimum(places[2], logits)),
    )


@triton.jit
def _shortlist(places: tl.tuple) -> tl.tuple:
    """The three largest of each lane, and the spill: the largest logit that is left off."""
    return places[0], places[1], places[2], row_max(places[3])


@triton.jit
def first_sweep(rows: tl.tuple, ROWS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    places = _no_places(ROWS, BLOCK)
    for start in tl.range(0, rows[3], BLOCK, loop_unroll_factor=UNROLL):
        logits = load_columns(rows, start + tl.arange(0, BLOCK)[None, :], -float("inf"))
        places = _admit(places, logits)
    return _shortlist(places)


@triton.jit
def mass_from(rows: tl.tuple, scale: tl.tuple, cutoff: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    lanes = tl.zeros((cutoff.shape[0], BLOCK), tl.float32)
    for start in tl.range(0, rows[3], BLOCK, loop_unroll_factor=UNROLL):
        logits = load_columns(rows, start + tl.arange(0, BLOCK)[None, :], -float("inf"))
        lanes += tl.where(logits >= cutoff, weigh(logits, scale, True), 0.0)
    return add_lanes(lanes, True)


@triton.jit
def probing_sweep(
    rows: tl.tuple,
    scale: tl.tuple,
    bracket: tl.tuple,
    cutoffs: tl.tuple,
    BY_MASS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """The weight that survives each of three rising cutoffs, the shortlist of what lies below the
    last, and the lowest and highest logits inside `bracket`."""
    ROWS: tl.constexpr = cutoffs[0].shape[0]
    low = tl.zeros((ROWS, BLOCK), tl.float32)
    middle, high, places = low, low, _no_places(ROWS, BLOCK)
    least, most = -places[0], places[0]
    for start in tl.range(0, rows[3], BLOCK, loop_unroll_factor=UNROLL):
        logits = load_columns(rows, start + tl.arange(0, BLOCK)[None, :], -float("inf"))
        weights = weigh(logits, scale, BY_MASS)
        low = tl.where(logits >= cutoffs[0], low + weights, low)
        middle = tl.where(logits >= cutoffs[1], middle + weights, middle)
        high = tl.where(logits >= cutoffs[2], high + weights, high)
        places = _admit(places, tl.where(logits >= cutoffs[2], -float("inf"), logits))
        least = tl.where(logits >= bracket[0], tl.minimum(least, logits), least)
        most = tl.where(logits <= bracket[1], tl.maximum(most, logits), most)
    found = add_lanes(low, BY_MASS), add_lanes(middle, BY_MASS), add_lanes(high, BY_MASS)
    return found, _shortlist(places), (row_min(least), row_max(most))
