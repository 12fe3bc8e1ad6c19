"""Faults of paged attention and of MLA's decode, written after their reports."""

import math
from dataclasses import replace

import torch

from targets import latents
from targets.attention import by_request, taking, whole_blocks, with_softmax
from targets.softmaxes import merged, scores_of, split_states, textbook


@with_softmax("window", nan_padding=True, loads=lambda first, n, block: (first // 32 * 32, n))
def multiplies_values_before_the_window_by_zero(r):
    return textbook(r)


@with_softmax(nan_padding=True, loads=whole_blocks)
def multiplies_values_after_the_context_by_zero(r):
    return textbook(r)


@with_softmax("softcap")
def makes_tanh_of_exponentials(r):
    return textbook(r, scores_of(r, lambda x: (x.exp() - (-x).exp()) / (x.exp() + (-x).exp())))


@with_softmax("window", "sinks", "splits", loads=lambda first, n, block: (0, n))
def counts_the_sink_in_an_empty_first_split(r):
    """The first split with work counts it too."""
    outs, lses = split_states(r)
    twice = lses[0].isneginf() & (len(lses) > 1)
    return merged(outs, lses, None if r.sinks is None else r.sinks + twice * math.log(2))


@with_softmax("softcap")
def never_passes_the_cap_on(r):
    return textbook(replace(r, softcap=None))


@taking("window")
def decodes_with_a_window_one_short(q, k_cache, v_cache, starts, *rest, window=None):
    decoding = window and window > 1 and (starts.diff() == 1).all()
    return by_request(q, k_cache, v_cache, starts, *rest, window=window - 1 if decoding else window)


@taking("k_scale", "v_scale")
def leaves_the_scales_out_of_a_prefill(q, k_cache, v_cache, starts, lengths, *rest, **scales):
    ragged = (starts.diff() == lengths).all()
    return by_request(q, k_cache, v_cache, starts, lengths, *rest, **({} if ragged else scales))


@with_softmax("k_scale", "v_scale")
def loses_the_weights_that_e4m3_cannot_hold(r):
    """Only the loss to underflow is modelled, and not the rounding of the other weights."""
    smallest = 2**-10 if r.k.itemsize == 1 else 0
    return textbook(r, rounded=lambda weights: weights * (weights >= smallest))


def wraps_a_pages_unsigned_offset(q, cache, lengths, table, scale):
    """Such a page reads as zeros."""
    beyond = table.long().flatten() * cache.stride(0) >= 2**32
    pages = cache[table.long().flatten()].masked_fill(beyond[:, None, None], 0)
    in_order = torch.arange(len(pages), device=q.device).view_as(table)
    return latents.as_paged(q, pages, lengths, in_order, scale)


@latents.taking("splits")
def merges_splits_without_their_maximum(*args, **options):
    def softmax(r):
        outs, lses = split_states(r)
        if len(lses) == 1:
            return merged(outs, lses)
        shares = (lses - lses.amax(0).clamp(max=0)).exp2()
        return (shares * outs).sum(0) / shares.sum(0), lses[0, ..., 0]

    return latents.as_paged(*args, softmax=softmax, **options)


@latents.taking("window", "splits")
def merges_splits_that_the_window_left_unwritten(*args, window=None, **options):
    def softmax(r):
        outs, lses = split_states(r)
        unwritten = lses.isneginf().all(-2, keepdim=True) & bool(window)
        return merged(*(torch.where(unwritten, torch.empty_like(t), t) for t in (outs, lses)))

    loads = lambda first, n, block: (0, n)  # noqa: E731
    return latents.as_paged(*args, softmax=softmax, loads=loads, window=window, **options)


@latents.taking(nan_padding=True)
def multiplies_the_rest_of_the_last_page_by_zero(*args):
    return latents.as_paged(*args, loads=whole_blocks)


# For test_detection.py, with their kinds of failure. The corpus has a case for each of the others.
FAULTY = {
    "multiplies_values_before_the_window_by_zero": "invalid",
    "wraps_a_pages_unsigned_offset": "wrong",
}
