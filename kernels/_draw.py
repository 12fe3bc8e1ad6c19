"""Draws one column per row by inverting the cumulative weights, in float64.

Columns are taken lane by lane (0, BLOCK, 2·BLOCK, ..., then 1, BLOCK + 1, ...), so one sweep finds
the lane and one gather finds the column.
"""

import triton
import triton.language as tl

from kernelfuzz.kernels._rows import UNROLL, row_sum


@triton.jit
def uniform(seed: tl.tensor, stream: tl.tensor, position: tl.tensor) -> tl.tensor:
    """53 bits of Philox in [0, 1): fp32's 24 would not reach the tail of a large vocabulary."""
    stream = stream.to(tl.uint32)
    zero = stream * 0
    high, low, _, _ = tl.philox(seed, stream, (zero + position).to(tl.uint32), zero, zero)
    return ((high >> 5).to(tl.float64) * 2.0**26 + (low >> 6).to(tl.float64)) * 2.0**-53


@triton.jit
def _locate(weights: tl.tensor, point: tl.tensor) -> tl.tuple:
    """The last entry with weight that starts at or before `point`, and how far into it that is.

    However the sums round, an entry without weight is never chosen; with no other, it gives -1.
    """
    offs = tl.arange(0, weights.shape[1])[None, :]
    starts = tl.cumsum(weights, 1) - weights
    first = tl.min(tl.where(weights > 0, offs, weights.shape[1]), 1, keep_dims=True)
    reached = (weights > 0) & ((starts <= point) | (offs == first))
    chosen = tl.max(tl.where(reached, offs, -1), 1, keep_dims=True)
    return chosen, point - row_sum(tl.where(offs == chosen, starts, 0.0))


@triton.jit
def draw_column(
    WEIGHTS: tl.constexpr, source: tl.tuple, width: tl.tensor, u: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """`WEIGHTS(source, columns)` gives the weights, 0 past the end. Negative if there are none."""
    offs_lane = tl.arange(0, BLOCK)[None, :]
    lanes = tl.zeros((u.shape[0], BLOCK), tl.float64)
    for start in tl.range(0, width, BLOCK, loop_unroll_factor=UNROLL):
        lanes += WEIGHTS(source, start + offs_lane).to(tl.float64)
    lane, rest = _locate(lanes, u * row_sum(lanes))
    step, _ = _locate(WEIGHTS(source, tl.maximum(lane, 0) + offs_lane * BLOCK).to(tl.float64), rest)
    return tl.where(lane < 0, -1, lane + step * BLOCK)
