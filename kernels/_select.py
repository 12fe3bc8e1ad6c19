"""Selection among values that fit in registers, and the sample of a row that does not."""

import triton
import triton.language as tl

from kernelfuzz.kernels._keys import float_to_key, key_to_float, midway

_INF = tl.constexpr(float("inf"))
_THREADS = tl.constexpr(256)


@triton.jit
def load_sample(row: tl.tuple, SIZE: tl.constexpr) -> tl.tensor:
    """Evenly spaced runs of 8, which is one sector. `row` is (pointer, stride, length ≥ SIZE)."""
    row_ptr, stride_col, length = row
    offs = tl.arange(0, SIZE)
    runs = (offs // 8).to(tl.int64) * (length // 8) // (SIZE // 8)
    return tl.load(row_ptr + (runs * 8 + offs % 8) * stride_col)


@triton.jit
def weight_from(values: tl.tensor, weights: tl.tensor | None, cutoff: tl.tensor) -> tl.tensor:
    """Without `weights`, each value counts as 1."""
    if weights is None:  # each thread counts in floats, which a GPU adds at twice the rate
        ones = tl.reshape(
            tl.where(values >= cutoff, 1.0, 0.0), (values.shape[0] // _THREADS, _THREADS)
        )
        parts = tl.sum(ones, 0).to(tl.int32)
    else:
        parts = tl.where(values >= cutoff, weights, 0)
    return tl.sum(parts)


@triton.jit
def search(
    values: tl.tensor, weights: tl.tensor | None, need: tl.tensor, slack: tl.tensor
) -> tl.tuple:
    """A cutoff whose survivors weigh from `need` to `need + slack`, or else the highest that leaves
    enough, or else the lowest value. Weights are integers, so their order does not matter. NaN
    never survives.

    Also returns what the survivors weigh, and, if that is too much, what lies above the cutoff.
    """
    from_low, above, low, high = weight_from(values, weights, -_INF), 0, 0, 0
    if from_low > 0:
        low, high = float_to_key(tl.min(values)), float_to_key(tl.max(values))
    stalled, guessing = False, True
    while (low < high) & (from_low > need + slack):
        if stalled:  # in a gap between values, so move both ends onto values
            least = tl.min(tl.where(values >= key_to_float(low), values, _INF))
            most = tl.max(tl.where(values <= key_to_float(high), values, -_INF))
            low, high = tl.maximum(low, float_to_key(least)), tl.minimum(high, float_to_key(most))
        # Interpolate, but lean towards the middle, so that both ends keep moving.
        share = tl.fma((need + slack // 2 - above + 0.5) / (from_low - above), 0.875, 0.0625)
        top = key_to_float(high)
        guess = float_to_key(tl.fma(share, key_to_float(low) - top, top))
        useful = guessing & (low < guess) & (guess <= high)
        probe = tl.where(useful, guess, midway(low, high))
        weight = weight_from(values, weights, key_to_float(probe))
        gain = tl.where(weight >= need, from_low - weight, weight - above)
        # A guess that gains little is followed by halving the keys, which is sure to end.
        stalled, guessing = gain == 0, ~useful | (gain > (from_low - above) // 32)
        if weight >= need:
            low, from_low = probe, weight
        else:
            high, above = probe - 1, weight
    return key_to_float(low), from_low, above
