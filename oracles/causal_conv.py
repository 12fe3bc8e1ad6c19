"""out[t] = silu(Σ_j weight[:, j]·x[t - (W - 1) + j] + bias), where a state precedes x."""

from collections.abc import Iterator
from math import inf, nan

import torch
from torch import Tensor

from kernelfuzz._core.bounds.derive import derive
from kernelfuzz._core.case import Args, expect_input
from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.verdict import Range
from kernelfuzz.oracles._sequences import SequenceContract, check_slots, named_slots, state_range

LARGEST = 2.0**50  # so that fp32 holds a sum of products


def check(args: Args) -> None:
    states, slots = args["states"], args["slots"]
    if 0 in states.shape:
        raise SetupError("states needs a slot and a channel, and weight at least two taps")
    check_slots(slots)
    for name in ("x", "weight", "bias"):
        if (values := args[name]) is not None:
            expect_input(name, values, values.float().abs() <= LARGEST, "should be within ±2⁵⁰")
    read = named_slots(states, slots[args["has_state"]])[:, None, None]
    expect_input("states", states, ~read | (states.float().abs() <= LARGEST), "is read")


def written(states: Tensor, starts: Tensor, slots: Tensor, has_state: Tensor) -> Tensor:
    return named_slots(states, slots[(starts.diff() > 0) | ~has_state])


def convolve(windows: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
    """The bound follows from this, in the dtype of `weight`."""
    out = (windows.to(weight.dtype) * weight).sum(-1)
    out = out if bias is None else out + bias
    return (torch.nn.functional.silu(out) if silu else out).to(windows.dtype)


def ranges(args: Args, contract: SequenceContract) -> Iterator[Range]:
    x, weight, bias, states = (args[name] for name in ("x", "weight", "bias", "states"))
    starts, slots, has_state = args["starts"].long(), args["slots"], args["has_state"]
    lengths, live, kept = starts.diff(), slots > contract.padding_slot, states.shape[2]
    sequences, taps = (torch.arange(n, device=x.device) for n in (len(slots), kept + 1))

    # Each sequence's history and then its tokens, end to end.
    owner = sequences.repeat_interleave(lengths)
    first_tap = torch.arange(len(x), device=x.device) + owner * kept
    history = torch.where((has_state & live)[:, None, None], states[slots.long()], 0)
    joined = x.new_empty(len(x) + len(slots) * kept, x.shape[1])
    joined[first_tap + kept] = x
    joined[(starts[:-1] + sequences * kept)[:, None] + taps[:-1]] = history.mT

    windows = joined[first_tap[:, None] + taps].mT
    weight = weight.float() if contract.intermediates == "fp32" else weight
    out = derive(convolve, (windows, weight, bias, args.get("silu", True)), {}).returned
    expected = torch.where(live[owner, None], out.value, nan)
    low, high = out.low.to(x.dtype), out.high.to(x.dtype)
    if contract.rounding == "any":
        low, high = low.nextafter(x.new_tensor(-inf)), high.nextafter(x.new_tensor(inf))
    yield Range("out", low, high, where=live[owner, None] & ~out.unjudged, expected=expected)

    last = joined[(starts[1:] + sequences * kept)[:, None] + taps[:-1]].mT
    # An empty sequence without a state may clear its slot, or leave it.
    left_open = slots[~live | ((lengths == 0) & ~has_state)]
    yield state_range(states, slots[live], last[live], None, left_open)
