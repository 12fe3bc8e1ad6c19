"""Addresses of the gated delta rule's operands. Each is a tuple of a pointer and its strides."""

import triton
import triton.language as tl


@triton.jit
def at(x: tl.tuple, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    return x[0] + token * x[1] + head * x[2]


@triton.jit
def vectors(
    x: tl.tuple,
    token: tl.tensor,
    head: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    L2NORM: tl.constexpr,
) -> tl.tensor:
    """They lie along the last axis, and are in fp32 if they are normalised."""
    values = tl.load(at(x, token, head) + column * x[3], inside, 0.0)
    if L2NORM:
        values = values.to(tl.float32)
        values *= tl.rsqrt(tl.sum(values * values, -1, keep_dims=True) + 1e-6)
    return values


@triton.jit
def sequence_of(starts_ptr: tl.tensor, slots_ptr: tl.tensor, sequence: tl.tensor) -> tl.tuple:
    """Its first token, its end and its slot. A skipped one is empty."""
    slot = tl.load(slots_ptr + sequence).to(tl.int64)
    start = tl.load(starts_ptr + sequence).to(tl.int64)
    end = tl.load(starts_ptr + sequence + 1).to(tl.int64)
    return start, tl.where(slot < 0, start, end), slot
