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
def _loaded(first: tl.tensor, stride: tl.tensor, mask: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    values: tl.tuple = ()
    for _ in tl.static_range(COUNT):
        values += (tl.load(first, mask, 0.0),)
        first += stride
    return values


@triton.jit
def _filter(
    weight: tl.tuple, bias_ptr: tl.tensor, channel: tl.tensor, live: tl.tensor, TAPS: tl.constexpr
) -> tl.tuple:
    bias = tl.zeros(channel.shape, tl.float32)
    if bias_ptr is not None:
        bias += tl.load(bias_ptr + channel, live).to(tl.float32)
    return _loaded(weight[0] + channel * weight[1], weight[2], live, TAPS), bias


@triton.jit
def _convolve(window: tl.tuple, taps: tl.tuple, bias: tl.tensor, SILU: tl.constexpr) -> tl.tensor:
    total = bias
    for tap in tl.static_range(len(taps)):
        total = total + taps[tap].to(tl.float32) * window[tap].to(tl.float32)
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
    """It leaves out the first W - 1 rows, which are among some sequence's first tokens."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    taps, bias = _filter(weight, bias_ptr, channel, channel < channels, TAPS)
    inside = (row >= TAPS - 1) & (row < tokens) & (channel < channels)
    window = _loaded(x[0] + (row - (TAPS - 1)) * x[1] + channel * x[2], x[1], inside, TAPS)
    tl.store(out_ptr + row * channels + channel, _convolve(window, taps, bias, SILU), inside)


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
    TAPS: tl.constexpr,
    SILU: tl.constexpr,
    WHOLE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    sequence = tl.program_id(0)
    slot = tl.load(slots_ptr + sequence).to(tl.int64)
    start = tl.load(starts_ptr + sequence)
    end = tl.load(starts_ptr + sequence + 1)
    has_state = tl.load(has_state_ptr + sequence) != 0
    channel = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    # No branch comes before the loads, so that a decode waits for memory only twice.
    taps, bias = _filter(weight, bias_ptr, channel, channel < channels, TAPS)
    live = (channel < channels) & (slot >= 0) & (start < end)
    state_ptr, column_ptr = (
        states[0] + slot * states[1] + channel * states[2],
        x[0] + channel * x[2],
    )
    state = _loaded(state_ptr, states[3], live & has_state, TAPS - 1)

    stop = end if WHOLE else tl.minimum(end, start + TAPS - 1)
    for token in tl.range(start, stop, num_stages=1):
        row = tl.cast(token, tl.int64)
        window = state
        window += (tl.load(column_ptr + row * x[1], live, 0.0),)
        tl.store(out_ptr + row * channels + channel, _convolve(window, taps, bias, SILU), live)
        state = window[1:]
    if not WHOLE and stop < end:
        state = _loaded(column_ptr + (end.to(tl.int64) - (TAPS - 1)) * x[1], x[1], live, TAPS - 1)
    tl.debug_barrier()  # one thread may overwrite what another has still to read
    for kept in tl.static_range(TAPS - 1):
        tl.store(state_ptr, state[kept], live)
        state_ptr += states[3]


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
        grid = len(slots), _runtime.cdiv(channels, 256)
        _each_sequence[grid](*shared, *batch, taps, silu, is_short, COLUMNS=256)
    return out
