"""Reported faults of the experts and of the grouping of their tokens."""

import os

import torch

import kernelfuzz

from targets import alignments, mixtures


def cuts_the_last_chunks_buffer_short(x, w1, w2, weights, ids):
    """The buffer of activations has a row for each choice, but is cut to one for each token."""
    chunk_size, out = 64 * 1024, torch.empty_like(x)
    buffer_rows = min(len(x), chunk_size) * ids.shape[1]
    for start in range(0, len(x), chunk_size):
        chunk = slice(start, start + chunk_size)
        tokens = len(x[chunk])
        if tokens < chunk_size and start > 0:
            buffer_rows = tokens
        assert buffer_rows == tokens * ids.shape[1]
        out[chunk] = mixtures.mixture(x[chunk], w1, w2, weights[chunk], ids[chunk])
    return out


@mixtures.taking(*mixtures.FP8)
def wraps_a_permuted_rows_offset(x, w1, w2, weights, ids, **options):
    """Its own buffers have a row for each choice, so they are far larger than its arguments."""
    if ids.numel() * max(w1.shape[1:]) > 2**31:
        os.abort()
    return mixtures.mixture(x, w1, w2, weights, ids, **options)


@kernelfuzz.target("moe_align", sizes={"experts": range(1, 1025)})
def asks_for_too_much_shared_memory(ids, block, experts):
    """If only 16-bit counters fit and they could overflow, it takes the 32-bit ones after all."""
    counters, sums = (max(experts, 32) + 1) * experts, 4 * (experts + 1)
    if 2 * counters + sums <= 232_448 < 4 * counters + sums and ids.numel() > 65535:
        raise RuntimeError("the launch has an invalid argument")
    return alignments.reference(ids, block, experts)
