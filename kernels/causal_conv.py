"""A short causal convolution of each channel, as it comes before Mamba's and GDN's recurrences.

Only a sequence's first W - 1 tokens need its state. So one launch convolves all the rows as if they
were a single sequence, and a second one writes each sequence's first tokens again and moves its
state on. A batch of short sequences needs only the second. Neither needs the lengths on the host.
"""

import torch
import triton
import triton.language as tl

from kernelfuzz.kernels import _runtime

__all__ = ["causal_conv"]

_SHORT = 4  # tokens in an average sequence, up to which one launch does it all


@triton.jit
def _inputs(x: tl.tuple, state: tl.tuple, position: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Each of `x` and `state` is its pointers at position 0, and its stride. A state ends there."""
    values = tl.load(x[0] + position * x[1], inside & (position >= 0), 0.0)
    if len(state) > 0:
        earlier = tl.load(state[0] + position * state[1], inside & (position < 0) & state[2], 0.0)
        values = tl.where(position < 0, earlier, values)
    return values


@triton.jit
def _convolve(
    x: tl.tuple,
    state: tl.tuple,
    weight: tl.tuple,
    bias_ptr: tl.tensor,
    position: tl.tensor,
    length: tl.tensor,
    channel: tl.tensor,
    channels: tl.tensor,
    TAPS: tl.constexpr,
    SILU: tl.constexpr,
) -> tl.tensor:
    inside = (position < length) & (channel < channels)
    total = tl.zeros(inside.shape, tl.float32)
    if bias_ptr is not None:
        total += tl.load(bias_ptr + channel, channel < channels).to(tl.float32)
    for tap in tl.static_range(TAPS):
        taps = tl.load(
            weight[0] + channel * weight[1] + tap * tl.cast(weight[2], tl.int64), channel < channels
        )
        values = _inputs(x, state, position + (tap + 1 - TAPS), inside)
        total += taps.to(tl.float32) * values.to(tl.float32)
    if SILU:
        total /= 1 + tl.exp(-total)
    return total


@triton.jit
def _all_rows(
    x: tl.tuple,
    weight: tl.tuple,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    channels: tl.tensor,
    tokens: tl.tensor,
    TAPS: tl.constexpr,
    SILU: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    rows = (x[0] + channel * x[2], x[1])
    out = _convolve(rows, (), weight, bias_ptr, row, tokens, channel, channels, TAPS, SILU)
    tl.store(out_ptr + row * channels + channel, out, (row < tokens) & (channel < channels))


@triton.jit
def _each_sequence(
    x: tl.tuple,
    weight: tl.tuple,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    channels: tl.tensor,
    states: tl.tuple,
    starts_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    has_state_ptr: tl.tensor,
    most_tokens: tl.tensor,
    TAPS: tl.constexpr,
    SILU: tl.constexpr,
    KEPT: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    sequence = tl.program_id(0)
    slot = tl.load(slots_ptr + sequence).to(tl.int64)
    start = tl.load(starts_ptr + sequence).to(tl.int64)
    length = tl.load(starts_ptr + sequence + 1) - start
    has_state = tl.load(has_state_ptr + sequence) != 0
    if (slot < 0) | (length == 0):
        return
    channel = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    rows = (x[0] + start * x[1] + channel * x[2], x[1])
    slot_ptr = states[0] + slot * states[1] + channel * states[2]
    state = (slot_ptr + (TAPS - 1) * tl.cast(states[3], tl.int64), states[3], has_state)

    kept = tl.arange(0, KEPT).to(tl.int64)[:, None]
    is_kept = (kept < TAPS - 1) & (channel < channels)
    last = _inputs(rows, state, length - (TAPS - 1) + kept, is_kept)
    for token in range(tl.minimum(length, most_tokens)):
        position = token + tl.zeros((1, 1), tl.int64)
        out = _convolve(
            rows, state, weight, bias_ptr, position, length, channel, channels, TAPS, SILU
        )
        tl.store(out_ptr + (start + position) * channels + channel, out, channel < channels)
    tl.debug_barrier()  # one thread may overwrite what another has still to read
    tl.store(slot_ptr + kept * states[3], last, is_kept)


def causal_conv(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    states: torch.Tensor,
    starts: torch.Tensor,
    slots: torch.Tensor,
    has_state: torch.Tensor,
    *,
    silu: bool = True,
) -> torch.Tensor:
    """Convolves each sequence after its state, and leaves its last W - 1 inputs in that state.

    Returns [T, C], packed. The rows of a sequence whose slot is -1 may hold anything.

    Args:
        x: [T, C] bfloat16 or float16, with any strides.
        weight: [C, W] in that dtype. The last tap multiplies the current token.
        bias: [C] in that dtype, or None.
        states: [S, C, W - 1] in that dtype, with any strides.
        starts: [B + 1] int32. Sequence b is the rows from starts[b] to starts[b + 1].
        slots: [B] int32: distinct positions in `states`, or -1 to skip a sequence.
        has_state: [B] bool. Without it, a sequence comes after zeros.
    """
    device = x.device
    _runtime.require("x", x, (None, None), [torch.bfloat16, torch.float16], device)
    tokens, channels = x.shape
    _runtime.require("weight", weight, (channels, None), [x.dtype], device)
    taps = weight.shape[1]
    if taps < 2:
        raise ValueError("weight needs at least two taps")
    _runtime.require("bias", bias, (channels,), [x.dtype], device)
    _runtime.require("states", states, (None, channels, taps - 1), [x.dtype], device)
    starts, slots = _runtime.require_sequences(starts, slots, device)
    _runtime.require("has_state", has_state, slots.shape, [torch.bool], device)
    out = x.new_empty(x.shape)
    if not out.numel():
        return out

    shared = (_runtime.strided(x), _runtime.strided(weight), _runtime.packed(bias), out, channels)
    batch = (_runtime.strided(states), starts, slots, has_state.contiguous().view(torch.uint8))
    is_short = tokens <= _SHORT * len(slots)
    with _runtime.launching_on(device):
        if not is_short:
            grid = _runtime.cdiv(tokens, 32), _runtime.cdiv(channels, 128)
            _all_rows[grid](*shared, tokens, taps, silu, ROWS=32, COLUMNS=128)
        most_tokens = 2**30 if is_short else taps - 1
        kept, grid = _runtime.power_of_2(taps - 1), (len(slots), _runtime.cdiv(channels, 256))
        _each_sequence[grid](*shared, *batch, most_tokens, taps, silu, kept, COLUMNS=256)
    return out
