"""Causal convolutions with a state: correct kernels, and faulty ones of each kind."""

import itertools

import torch
import torch.nn.functional as F

import kernelfuzz

from targets.reported.masking import wraps

with_silu = kernelfuzz.target("causal_conv", options=("silu",))


def live_sequences(starts, slots, padding=-1):
    """The number, rows and slot of each."""
    spans = zip(itertools.pairwise(starts.tolist()), slots.tolist(), strict=True)
    return [(b, slice(*span), slot) for b, (span, slot) in enumerate(spans) if slot > padding]


def in_fp32(joined, weight, bias):
    out = (joined.float().unfold(1, weight.shape[1], 1) * weight.float()[:, None]).sum(-1)
    return out if bias is None else out + bias[:, None]


def convolved(
    x, weight, bias, states, starts, slots, has_state, silu=True, convolve=in_fp32, padding=-1
):
    out, kept = x.new_zeros(x.shape), states.shape[2]
    for b, rows, slot in live_sequences(starts, slots, padding):
        if rows.stop > rows.start:
            joined = torch.cat([torch.where(has_state[b], states[slot], 0), x[rows].T], 1)
            total = convolve(joined, weight, bias)
            out[rows], states[slot] = (F.silu(total) if silu else total).T, joined[:, -kept:]
    return out


@kernelfuzz.target("causal_conv", options=("silu",), intermediates="fp32", empty_sequences=True)
def reference(*args, silu=True):
    return convolved(*args, silu)


@with_silu
def by_conv1d(*args, silu=True):
    """As the libraries' own references do, it rounds the sum before SiLU."""

    def conv1d(joined, weight, bias):
        out = F.conv1d(joined.float(), weight.float()[:, None], groups=len(weight)).to(weight.dtype)
        return out if bias is None else out + bias[:, None]

    return convolved(*args, silu, conv1d)


@kernelfuzz.target("causal_conv", options=("silu",), null_slot=0, empty_sequences=True)
def all_tokens_at_once(x, weight, bias, states, starts, slots, has_state, silu=True):
    """It rounds each product, works in place, and lets padding overwrite slot 0."""
    kept, lengths = states.shape[2], starts.diff().long()
    history = torch.where(has_state[:, None, None], states[slots], 0).mT.flatten(0, 1)
    rows, sequences = torch.cat([x, history]), torch.arange(len(slots), device=x.device)

    def before(token, sequence, distance):
        position = token - distance - starts[sequence]
        return rows[
            torch.where(position < 0, len(x) + (sequence + 1) * kept + position, token - distance)
        ]

    token, owner = torch.arange(len(x), device=x.device), sequences.repeat_interleave(lengths)
    total = sum((before(token, owner, n) * weight[:, -1 - n]).float() for n in range(kept + 1))
    total = total if bias is None else total + bias
    states[slots] = torch.stack([before(starts[1:], sequences, kept - n) for n in range(kept)], -1)
    return x.copy_(total / (1 + torch.exp2(total * -1.442695)) if silu else total)


CORRECT = ["reference", "by_conv1d", "all_tokens_at_once"]


def handles_four_taps_at_most(x, weight, *rest):
    return convolved(x, weight * (torch.arange(weight.shape[1], device=x.device) < 4), *rest)


def reads_the_state_after_writing_it(x, weight, bias, states, *batch):
    """One outcome of a race, in the channels of a last, partial tile."""
    out, late = convolved(x, weight, bias, states, *batch), x.shape[1] // 256 * 256
    if late:
        out[:, late:] = convolved(x, weight, bias, states.clone(), *batch)[:, late:]
    return out


def wraps_an_unsigned_token_offset(x, *rest):
    return convolved(torch.where(wraps(x, 0.5)[:, None], x[:1], x), *rest)


def wraps_a_slots_offset(x, weight, bias, states, starts, slots, has_state):
    slots = slots.masked_fill(wraps(states)[slots], -1)
    return convolved(x, weight, bias, states, starts, slots, has_state)


def wraps_in_a_packed_pool(x, weight, bias, states, *batch):
    if not states.is_contiguous():
        raise ValueError("states must be contiguous")
    return wraps_a_slots_offset(x, weight, bias, states, *batch)


def reverses_its_taps(x, weight, *rest):
    return convolved(x, weight.flip(1), *rest)


def ignores_has_state(*args):
    return convolved(*args[:-1], torch.ones_like(args[-1]))


def masks_the_state_by_a_product(x, weight, bias, states, starts, slots, has_state):
    states[slots[slots >= 0]] *= has_state[slots >= 0, None, None]
    return ignores_has_state(x, weight, bias, states, starts, slots, has_state)


def forgets_the_history_of_a_short_sequence(x, weight, bias, states, starts, slots, has_state):
    out = convolved(x, weight, bias, states, starts, slots, has_state)
    for _, rows, slot in live_sequences(starts, slots):
        if rows.stop - rows.start > 1:
            states[slot, :, : rows.start - rows.stop] = 0
    return out


def writes_padding_to_the_last_slot(*args):
    return convolved(*args, padding=-2)


def skips_slot_0(*args):
    return convolved(*args, padding=0)


def updates_a_packed_copy(x, weight, bias, states, *batch):
    return convolved(x, weight, bias, states.contiguous(), *batch)


def loses_a_tap_between_tiles(*args):
    def in_pieces(joined, weight, bias):
        out, kept = in_fp32(joined, weight, bias), weight.shape[1] - 1
        alone = in_fp32(
            F.pad(joined[:, kept:], (kept, 0)),
            weight * (torch.arange(kept + 1, device=out.device) > 0),
            bias,
        )
        out[:, 64::64] = alone[:, 64::64]
        return out

    return convolved(*args, convolve=in_pieces)


@with_silu
def always_applies_silu(*args, silu=True):
    return convolved(*args)


@kernelfuzz.target("causal_conv", intermediates="fp32")
def rounds_its_sum_before_silu(*args):
    return by_conv1d(*args)


_ENDINGS = {}


def keeps_a_rounded_history_aside(x, weight, bias, states, starts, slots, has_state):
    """Right on any state but one that it has just left, for which it trusts a copy in FP8."""
    for b, _, slot in live_sequences(starts, slots):
        if has_state[b] and slot in _ENDINGS and _ENDINGS[slot].equal(states[slot]):
            states[slot] = states[slot].to(torch.float8_e5m2)
    out = convolved(x, weight, bias, states, starts, slots, has_state)
    _ENDINGS.clear()
    _ENDINGS.update({slot: states[slot].clone() for _, _, slot in live_sequences(starts, slots)})
    return out


# engine/test_detection.py takes this one through a worker, and ops/test_states.py has them all.
FAULTY = {"wraps_a_slots_offset": "wrong"}
