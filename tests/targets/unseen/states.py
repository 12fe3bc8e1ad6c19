"""Reported faults of the recurrent states."""

import os

import torch

import kernelfuzz

from targets.convolutions import convolved, live_sequences
from targets.delta_rules import each_sequence, in_chunks


@kernelfuzz.target("causal_conv", options=("silu",), sizes={"W": range(2, 5)})
def reads_past_its_last_thread(x, weight, bias, states, starts, slots, has_state, silu=True):
    """Each of 128 threads has 8 tokens of a chunk. The one in which the new state begins also
    reads the shared memory of the next."""
    for _, rows, _ in live_sequences(starts, slots):
        in_last_chunk = (rows.stop - rows.start - 1) % (128 * 8) + 1
        if (in_last_chunk - states.shape[2]) // 8 == 127:
            os.abort()
    return convolved(x, weight, bias, states, starts, slots, has_state, silu)


@kernelfuzz.target("gated_delta", options=("l2norm",), sizes={"K": range(1, 257)})
def outgrows_the_grids_second_axis(q, k, v, g, beta, states, starts, slots, scale, l2norm=False):
    if len(slots) * v.shape[1] > 65535:
        raise RuntimeError("the launch has an invalid argument")
    return each_sequence(in_chunks, q, k, v, g, beta, states, starts, slots, scale, l2norm)


def _with_early_decays(q, k, v, g, beta, state, dtype):
    threads, outs = torch.arange(state.shape[1], device=q.device), []
    for chunk in zip(*(x.split(64, 1) for x in (q, k, v, g, beta)), strict=True):
        decays = chunk[3].cumsum(1).exp()
        columns = (57 + 2 * (threads % 4)).clamp(max=decays.shape[1] - 1)
        out, after = in_chunks(*chunk, state, dtype)
        state = after + state * (decays[:, columns] - decays[:, -1:])
        outs.append(out)
    return torch.cat(outs, 1), state


@kernelfuzz.target("gated_delta", sizes={"K": [128], "V": [128]})
def decays_to_each_threads_last_column(*args):
    """The state that a chunk inherits should decay to the chunk's end. Three threads in four stop
    a few tokens short. Upstream's columns come from a layout, and stand nowhere in its source."""
    return each_sequence(_with_early_decays, *args)
