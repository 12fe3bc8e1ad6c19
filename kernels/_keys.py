"""Floats as integers of the same order, so that a search can halve the gap between two floats.

    float   -inf ...  -0.0  +0.0 ... +inf
    key     lowest ...  -1     0 ... highest

Negative floats have their lower 31 bits flipped.
"""

import triton
import triton.language as tl


@triton.jit
def float_to_key(value: tl.tensor) -> tl.tensor:
    bits = value.to(tl.int32, bitcast=True)
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def key_to_float(key: tl.tensor) -> tl.tensor:
    key = tl.cast(key, tl.int32)
    return (key ^ ((key >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def midway(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """(low + high + 1) // 2, without overflow."""
    return (low | high) - ((low ^ high) >> 1)
