"""The gated delta rule on tensor cores, for 64 tokens at a time.

With Γ_ij the decay from token j to token i, a chunk's corrections are u = T·beta·(v - γ·S·k), where
T = (I + A)⁻¹ and A_ij = beta_i·Γ_ij·k_i·k_j for j < i. T does not depend on the state, so `prepare`
finds it for all chunks at once. `scan` then takes each state through its chunks in order.
"""

import triton
import triton.language as tl

from kernelfuzz.kernels._delta_tokens import at, sequence_of, vectors

CHUNK = tl.constexpr(64)


@triton.jit
def _owner(starts_ptr: tl.tensor, sequences: tl.tensor, chunk: tl.tensor) -> tl.tensor:
    """The chunks of sequence b are numbered from starts[b] // CHUNK + b, which leaves gaps."""
    low, high = chunk * 0, chunk * 0 + sequences
    while high - low > 1:
        middle = (low + high) // 2
        begun = tl.load(starts_ptr + middle) // CHUNK + middle <= chunk
        low, high = tl.where(begun, middle, low), tl.where(begun, high, middle)
    return low


@triton.jit
def _inverse(a: tl.tensor) -> tl.tensor:
    """Of I + a, from that of ever larger diagonal blocks. No element exceeds 1, so fp16 serves."""
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -a, 0.0))
    for level in range(1, 6):
        blocks = inverse.to(tl.float16)
        between = tl.where((i ^ j) >> level == 1, a, 0.0).to(tl.float16)
        inverse -= tl.dot(blocks, tl.dot(between, blocks).to(tl.float16))
    return inverse


@triton.jit
def prepare(
    q: tl.tuple,
    k: tl.tuple,
    g: tl.tuple,
    beta: tl.tuple,
    starts_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    pairs_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    sequences: tl.tensor,
    heads: tl.tensor,
    ratio: tl.tensor,
    width: tl.tensor,
    L2NORM: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """For each token and head: its running sum of g, and its rows of T·beta and of Γ·q·kᵀ."""
    chunk, head = tl.program_id(0) // heads, (tl.program_id(0) % heads).to(tl.int64)
    sequence = _owner(starts_ptr, sequences, chunk)
    start, end, _ = sequence_of(starts_ptr, slots_ptr, sequence)
    first = start + (chunk - start // CHUNK - sequence) * CHUNK
    if first >= end:
        return
    step, column = tl.arange(0, CHUNK), tl.arange(0, COLUMNS).to(tl.int64)[None, :]
    dtype: tl.constexpr = pairs_ptr.dtype.element_ty
    token = first + step
    live = token < end
    inside = live[:, None] & (column < width)
    queries = vectors(q, token[:, None], head // ratio, column, inside, L2NORM).to(dtype)
    keys = vectors(k, token[:, None], head // ratio, column, inside, L2NORM).to(dtype)
    betas = tl.load(at(beta, token, head), live, 0.0)
    total = tl.cumsum(tl.load(at(g, token, head), live, 0.0), 0)

    i, j = step[:, None], step[None, :]
    decay = tl.where(i >= j, tl.exp(tl.minimum(total[:, None] - total[None, :], 0.0)), 0.0)
    a = tl.where(i > j, tl.dot(keys, keys.T) * decay * betas[:, None], 0.0)
    row = token * heads + head
    pairs = pairs_ptr + row[:, None] * (2 * CHUNK) + j
    tl.store(pairs + CHUNK, tl.dot(queries, keys.T) * decay, live[:, None])
    tl.store(pairs, _inverse(a) * betas[None, :], live[:, None])
    tl.store(totals_ptr + row, total, live)


@triton.jit
def scan(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    states: tl.tuple,
    starts_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    pairs_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scale: tl.tensor,
    heads: tl.tensor,
    ratio: tl.tensor,
    width: tl.tensor,
    height: tl.tensor,
    L2NORM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program has some rows of one head's state, which it holds transposed."""
    sequence, head = tl.program_id(0) // heads, (tl.program_id(0) % heads).to(tl.int64)
    start, end, slot = sequence_of(starts_ptr, slots_ptr, sequence)
    if start == end:
        return
    step, column = tl.arange(0, CHUNK), tl.arange(0, COLUMNS).to(tl.int64)
    row = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)[None, :]
    state_ptr = at(states, slot, head) + row * states[3] + column[:, None] * states[4]
    in_state = (row < height) & (column[:, None] < width)
    dtype: tl.constexpr = pairs_ptr.dtype.element_ty
    state = tl.load(state_ptr, in_state, 0.0).to(tl.float32)

    for first in range(start, end, CHUNK):
        token = (first + step.to(tl.int64))[:, None]
        live, place = token < end, token * heads + head
        inside = live & (column[None, :] < width)
        queries = vectors(q, token, head // ratio, column[None, :], inside, L2NORM).to(dtype)
        keys = vectors(k, token, head // ratio, column[None, :], inside, L2NORM).to(dtype)
        values = vectors(v, token, head, row, live & (row < height), False)
        pairs = pairs_ptr + place * (2 * CHUNK) + step[None, :]
        solver, scores = tl.load(pairs, live, 0.0), tl.load(pairs + CHUNK, live, 0.0)
        total = tl.load(totals_ptr + place, live, 0.0)
        last = tl.load(totals_ptr + (tl.minimum(first + CHUNK, end) - 1) * heads + head)

        decay, rounded = tl.exp(total), state.to(dtype)
        u = tl.dot(solver, (values - decay * tl.dot(keys, rounded)).to(dtype))
        out = tl.dot(scores, u.to(dtype), decay * tl.dot(queries, rounded))
        tl.store(out_ptr + place * height + row, scale * out, live & (row < height))
        u *= tl.exp(tl.minimum(last - total, 0.0))
        state = tl.dot(keys.T, u.to(dtype), state * tl.exp(last))
    tl.store(state_ptr, state, in_state)
