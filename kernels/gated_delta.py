"""The gated delta rule of Gated DeltaNet and KDA: token by token, or in chunks for a prefill."""

import torch
import triton
import triton.language as tl

from kernelfuzz.kernels import _delta_chunks, _runtime
from kernelfuzz.kernels._delta_tokens import at, sequence_of, vectors

__all__ = ["gated_delta"]

_SHORT = 16  # tokens in an average sequence, from which chunks pay
_WIDEST_CHUNK = 128  # columns of k; wider tiles would not fit in every GPU's shared memory
_WIDEST = 1024


@triton.jit
def _recur(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    g: tl.tuple,
    beta: tl.tuple,
    states: tl.tuple,
    starts_ptr: tl.tensor,
    slots_ptr: tl.tensor,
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
    """A state's rows do not affect each other, so a program takes some of them."""
    tiles = tl.cdiv(height, ROWS)
    pair, tile = tl.program_id(0) // tiles, (tl.program_id(0) % tiles).to(tl.int64)
    head = (pair % heads).to(tl.int64)
    start, end, slot = sequence_of(starts_ptr, slots_ptr, pair // heads)
    row, column = tile * ROWS + tl.arange(0, ROWS), tl.arange(0, COLUMNS).to(tl.int64)[None, :]
    state_ptr = at(states, slot, head) + row[:, None] * states[3] + column * states[4]
    in_state = (start < end) & (row[:, None] < height) & (column < width)
    state = tl.load(state_ptr, in_state, 0.0).to(tl.float32)

    for step in range(end - start):
        token = start + step
        query = vectors(q, token, head // ratio, column, column < width, L2NORM).to(tl.float32)
        key = vectors(k, token, head // ratio, column, column < width, L2NORM).to(tl.float32)
        value = vectors(v, token, head, row, row < height, False).to(tl.float32)
        if len(g) > 3:
            state *= tl.exp(vectors(g, token, head, column, column < width, False))
        else:
            state *= tl.exp(tl.load(at(g, token, head)))
        u = tl.load(at(beta, token, head)) * (value - tl.sum(state * key, 1))
        state += u[:, None] * key
        out = scale * tl.sum(state * query, 1)
        tl.store(out_ptr + (token * heads + head) * height + row, out, row < height)
    tl.store(state_ptr, state, in_state)


def gated_delta(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    states: torch.Tensor,
    starts: torch.Tensor,
    slots: torch.Tensor,
    scale: float,
    *,
    l2norm: bool = False,
) -> torch.Tensor:
    """For each token: S ← eᵍ·S; S ← S + beta·(v - S·k)·kᵀ; out = scale·S·q. S is updated in place.

    Returns [T, Hv, V], packed. The rows of a sequence whose slot is -1 may hold anything. In a
    prefill, the operands of matrix products are rounded to 16 bits. Tensors may have any strides.

    Args:
        q, k: [T, H, K] bfloat16 or float16, with K up to 1024. Keys have a norm of at most 1.
        v: [T, Hv, V] in that dtype. Value head h uses key head h // (Hv / H).
        g: [T, Hv] float32 and at most 0, or [T, Hv, K] for a gate on each channel.
        beta: [T, Hv] float32, from 0 to 1.
        states: [S, Hv, V, K] float32, bfloat16 or float16.
        starts: [B + 1] int32. Sequence b is the rows from starts[b] to starts[b + 1].
        slots: [B] int32: distinct positions in `states`, or -1 to skip a sequence.
        l2norm: first divide q and k by √(Σx² + 1e-6).
    """
    device, halves = q.device, [torch.bfloat16, torch.float16]
    _runtime.require("q", q, (None, None, None), halves, device)
    tokens, key_heads, width = q.shape
    _runtime.require("k", k, q.shape, [q.dtype], device)
    _runtime.require("v", v, (tokens, None, None), [q.dtype], device)
    _, heads, height = v.shape
    _runtime.require("g", g, (tokens, heads, width)[: max(g.ndim, 2)], [torch.float32], device)
    _runtime.require("beta", beta, (tokens, heads), [torch.float32], device)
    _runtime.require(
        "states", states, (None, heads, height, width), [torch.float32, *halves], device
    )
    batch = _runtime.require_sequences(starts, slots, device)
    if not key_heads or heads % key_heads or not 0 < width <= _WIDEST:
        raise ValueError(f"Hv should be a multiple of H, and K from 1 to {_WIDEST}")
    out = v.new_empty(v.shape)
    if not out.numel():
        return out

    chunked = g.ndim == 2 and tokens >= _SHORT * len(slots) and width <= _WIDEST_CHUNK
    q_, k_, v_, g_, beta_, states_ = map(_runtime.strided, (q, k, v, g, beta, states))
    sizes, columns = (heads, heads // key_heads, width), _runtime.power_of_2(max(width, 16))
    rest = (out, float(scale), *sizes, height, l2norm)
    with _runtime.launching_on(device):
        if chunked:
            chunk = _delta_chunks.CHUNK.value
            scratch = q.new_empty(tokens, heads, 2 * chunk), g.new_empty(tokens, heads)
            _delta_chunks.prepare[((tokens // chunk + len(slots)) * heads,)](
                q_, k_, g_, beta_, *batch, *scratch, len(slots), *sizes, l2norm, columns
            )
            rows, stages = 32, 2 if _runtime.capability(device) in (90, 100) else 1
            _delta_chunks.scan[len(slots) * heads, _runtime.cdiv(height, rows)](
                q_, k_, v_, states_, *batch, *scratch, *rest, rows, columns, num_stages=stages
            )
        else:
            rows = min(2048 // columns, 32)
            _recur[(len(slots) * heads * _runtime.cdiv(height, rows),)](
                q_, k_, v_, g_, beta_, states_, *batch, *rest, rows, columns, num_warps=1
            )
    return out
