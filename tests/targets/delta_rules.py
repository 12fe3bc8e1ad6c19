"""The gated delta rule: correct kernels, and faulty ones of each kind."""

from functools import partial

import torch

import kernelfuzz

from targets.convolutions import live_sequences
from targets.reported.masking import wraps

LOG2E = 1.4426950408889634
EVERYTHING = {"options": ("l2norm",), "channel_gates": True, "empty_sequences": True}
with_l2norm = kernelfuzz.target("gated_delta", options=("l2norm",))


def normalised(x, eps=1e-6):
    return x * (x.square().sum(-1, keepdim=True) + eps).rsqrt()


def each_sequence(rule, q, k, v, g, beta, states, starts, slots, scale, l2norm=False, padding=-1):
    """`rule` gets [Hv, L, columns] in fp32, the state and the dtype, and gives out and state."""
    q, k = (normalised(x.float()) if l2norm else x.float() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q * scale, k))
    tokens = q, k, v.float(), g if g.ndim == 3 else g[..., None], beta[..., None]
    out = v.new_zeros(v.shape)
    for _, rows, slot in live_sequences(starts, slots, padding):
        if rows.stop > rows.start:
            own = (x[rows].transpose(0, 1) for x in tokens)
            answer, states[slot] = rule(*own, states[slot].float(), v.dtype)
            out[rows] = answer.transpose(0, 1)
    return out


def token_by_token(q, k, v, g, beta, state, dtype, kept=torch.float32):
    outs = []
    for query, key, value, decay, share in zip(
        *(x.split(1, 1) for x in (q, k, v, g.exp(), beta)), strict=True
    ):
        state = state * decay
        state = (state + (share * (value - key @ state.mT)).mT * key).to(kept).float()
        outs.append(query @ state.mT)
    return torch.cat(outs, 1), state


def differences(total):
    return (total[:, :, None] - total[:, None]).clamp(max=0).exp2()


def by_substitution(a):
    eye = torch.eye(a.shape[1], device=a.device).expand_as(a)
    return torch.linalg.solve_triangular(a, eye, upper=False, unitriangular=True)


def in_chunks(q, k, v, g, beta, state, dtype, size=64, decays=differences, invert=by_substitution):
    """The WY form, with every operand of a product rounded, as in Flash Linear Attention."""

    def narrow(x):
        return x.to(dtype).float()

    def products(x, keys, decay):
        if decay.shape[-1] == 1:
            return narrow(x) @ keys.mT * decay[..., 0]
        return (narrow(x)[:, :, None] * narrow(keys[:, None] * decay)).sum(-1)

    outs = []
    for queries, keys, values, gates, shares in zip(
        *(x.split(size, 1) for x in (q, narrow(k), v, g, beta)), strict=True
    ):
        total = (gates * LOG2E).cumsum(1)
        decay, from_start = decays(total), total.exp2()
        t = narrow(invert(products(keys * shares, keys, decay).tril(-1)))
        w, u = (narrow(t @ narrow(x * shares)) for x in (keys * from_start, values))
        u = u - w @ narrow(state).mT
        scores = narrow(products(queries, keys, decay).tril())
        outs.append(narrow(queries * from_start) @ narrow(state).mT + scores @ narrow(u))
        state = state * from_start[:, -1:] + narrow(u).mT @ narrow(keys * decay[:, -1])
    return torch.cat(outs, 1), state


def by_transitions(q, k, v, g, beta, state, dtype):
    """Each 16 tokens are one linear map of the state, and both are kept in 16 bits."""
    width, outs = state.shape[2], []
    eye = torch.eye(width, device=q.device).expand(len(q), -1, -1)
    for queries, keys, values, *gates in zip(
        *(x.split(16, 1) for x in (q, k, v, g, beta)), strict=True
    ):
        both = torch.cat([torch.zeros_like(keys), values], 2), torch.cat([eye, state * 0], 1)
        read, moved = (
            x.to(dtype).float()
            for x in in_chunks(queries, keys, both[0], *gates, both[1], torch.float32)
        )
        state = state.to(dtype).float()
        outs.append(read[..., :width] @ state.mT + read[..., width:])
        state = state @ moved[:, :width] + moved[:, width:]
    return torch.cat(outs, 1), state


@kernelfuzz.target("gated_delta", intermediates="fp32", **EVERYTHING)
def reference(*args, l2norm=False):
    return each_sequence(token_by_token, *args, l2norm)


@kernelfuzz.target("gated_delta", state_dtypes=(torch.float32, torch.bfloat16), **EVERYTHING)
def chunked(*args, l2norm=False):
    return each_sequence(in_chunks, *args, l2norm)


@kernelfuzz.target("gated_delta", options=("l2norm",), intermediates="fp32", null_slot=0)
def in_one_piece(*args, l2norm=False):
    """A whole sequence is one chunk in fp32, and padding overwrites slot 0."""
    return each_sequence(lambda *x: in_chunks(*x[:-1], torch.float32, size=2**20), *args, l2norm)


@with_l2norm
def with_transition_matrices(*args, l2norm=False):
    return each_sequence(by_transitions, *args, l2norm)


CORRECT = ["reference", "chunked", "in_one_piece", "with_transition_matrices"]


def chunked_with(**changes):
    return lambda *args: each_sequence(partial(in_chunks, **changes), *args)


def plain(*args):
    return each_sequence(in_chunks, *args)


def transposes_the_state(q, k, v, g, beta, states, *rest):
    return plain(q, k, v, g, beta, states.mT if k.shape[2] == v.shape[2] else states, *rest)


def factors_out_the_inverse_decay(*args):
    return chunked_with(decays=lambda x: x.exp2()[:, :, None] * (-x).exp2()[:, None])(*args)


def truncates_the_inverse(*args):
    return chunked_with(invert=lambda a: torch.eye(a.shape[1], device=a.device) - a + a @ a)(*args)


def inverts_only_blocks_of_16(*args):
    def invert(a):
        block = torch.arange(a.shape[1], device=a.device) // 16
        return by_substitution(a * (block[:, None] == block))

    return chunked_with(invert=invert)(*args)


def decays_each_key_by_its_own_gate_too(*args):
    def decays(total):
        earlier = torch.cat([total[:, :1] * 0, total[:, :-1]], 1)
        return (total[:, :, None] - earlier[:, None]).clamp(max=0).exp2()

    return chunked_with(decays=decays)(*args)


def loses_a_gate_between_chunks(*args):
    def rule(q, k, v, g, *rest):
        return in_chunks(
            q, k, v, g * (torch.arange(g.shape[1], device=g.device) != 64)[:, None], *rest
        )

    return each_sequence(rule, *args)


def takes_g_for_base_2(q, k, v, g, *rest):
    return plain(q, k, v, g / LOG2E, *rest)


def deals_key_heads_in_turn(q, k, v, *rest):
    q, k = (x.repeat(1, v.shape[1] // x.shape[1], 1) for x in (q, k))
    return plain(q, k, v, *rest)


def assumes_the_usual_scale(*args):
    return plain(*args[:-1], args[0].shape[2] ** -0.5)


def rounds_the_state_after_each_token(*args):
    return each_sequence(partial(token_by_token, kept=torch.bfloat16), *args)


@kernelfuzz.target("gated_delta", intermediates="fp32")
def rounds_what_it_promised_not_to(*args):
    return plain(*args)


@with_l2norm
def normalises_with_another_eps(q, k, *rest, l2norm=False):
    return plain(*(normalised(x.float(), 1e-5) if l2norm else x for x in (q, k)), *rest)


@with_l2norm
def squares_in_16_bits(q, k, *rest, l2norm=False):
    return plain(*(normalised(x) if l2norm else x for x in (q, k)), *rest)


@kernelfuzz.target("gated_delta", channel_gates=True)
def gives_every_channel_the_first_gate(q, k, v, g, *rest):
    return plain(q, k, v, g[..., 0] if g.ndim == 3 else g, *rest)


def writes_padding_to_the_last_slot(*args):
    return each_sequence(in_chunks, *args, padding=-2)


def updates_a_packed_copy(q, k, v, g, beta, states, *rest):
    return plain(q, k, v, g, beta, states.contiguous(), *rest)


def wraps_a_tokens_offset(q, k, v, *rest):
    return plain(q, k, v.masked_fill(wraps(v)[:, None, None], 0), *rest)


def wraps_a_slots_offset(q, k, v, g, beta, states, starts, slots, scale):
    return plain(
        q, k, v, g, beta, states, starts, slots.masked_fill(wraps(states)[slots], -1), scale
    )


def wraps_in_a_packed_pool(*args):
    if not args[5].is_contiguous():
        raise ValueError("states must be contiguous")
    return wraps_a_slots_offset(*args)


# engine/test_detection.py takes this one through a worker, and ops/test_states.py has them all.
FAULTY = {"wraps_a_slots_offset": "wrong"}
