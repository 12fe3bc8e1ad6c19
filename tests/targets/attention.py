"""Paged attention: correct kernels, and faulty ones of each kind."""

import functools
import math
from dataclasses import replace

import torch

import kernelfuzz

from targets.reported.masking import wraps
from targets.softmaxes import Rows, flash, in_tf32, scores_of, textbook, two_passes

OPTIONS = (
    *("window", "causal", "softcap", "alibi", "sinks"),
    *("k_scale", "v_scale", "splits", "return_lse"),
)


def taking(*options, **terms):
    return kernelfuzz.target("paged_attention", options=options, **terms)


def in_the_window(distance, window, causal):
    return (distance.abs() < (window or math.inf)) & ((distance >= 0) | (not causal))


def just_what_is_seen(first, length, block):
    return first, length


def by_request(
    q, k_cache, v_cache, starts, lengths, table, scale, *,
    softmax=textbook, mask=in_the_window, loads=just_what_is_seen,
    window=None, causal=True, alibi=None, sinks=None, return_lse=False, **options,
):  # fmt: skip
    """`loads` gives the range of positions that are read, of which `mask` hides some."""
    (block, groups, width), heads = v_cache.shape[1:], q.shape[1]
    out = q.new_zeros(len(q), heads, width)
    lse = torch.full(q.shape[:2], -math.inf, device=q.device)
    starts, ratio = starts.tolist(), heads // groups
    for request, length in enumerate(lengths.tolist()):
        tokens = slice(*starts[request : request + 2])
        if not length or not (count := tokens.stop - tokens.start):
            continue
        first = max(length - count - (window or length) + 1, 0)
        keys = torch.arange(*loads(first, length, block), device=q.device)
        slots = table[request, keys // block].long(), keys % block
        own = torch.arange(length - count, length, device=q.device)
        distance = own.repeat_interleave(ratio)[:, None] - keys
        slopes, sink = (
            None if per_head is None else per_head.reshape(groups, ratio, 1).repeat(1, count, 1)
            for per_head in (alibi, sinks)
        )
        rows = Rows(
            q[tokens].unflatten(1, (groups, ratio)).transpose(0, 1).flatten(1, 2)[None],
            *(cache[slots].transpose(0, 1)[None] for cache in (k_cache, v_cache)),
            (mask(distance, window, causal) & (keys < length))[None, None],
            scale, slopes=slopes, distance=distance, sinks=sink, **options,
        )  # fmt: skip
        for whole, part in zip((out, lse), softmax(rows), strict=True):
            whole[tokens] = part[0].unflatten(1, (count, ratio)).transpose(0, 1).flatten(1, 2)
    return (out, lse) if return_lse else out


def whole_blocks(first, length, block):
    return first // block * block, -(-length // block) * block


@taking(*OPTIONS, empty_rows="zero", nan_padding=True, wild_unused_ids=True)
def reference(*args, **options):
    return by_request(*args, **options)


@taking(*OPTIONS, empty_rows="ignored")
def online_in_splits(*args, **options):
    return by_request(*args, softmax=flash, loads=whole_blocks, **options)


@taking(*OPTIONS)
def normalises_first(*args, **options):
    return by_request(*args, softmax=two_passes, loads=lambda _, n, block: (0, n), **options)


@taking(*OPTIONS)
def online_in_tf32(*args, **options):
    return by_request(*args, softmax=in_tf32, loads=whole_blocks, **options)


CORRECT = ("reference", "online_in_splits", "normalises_first", "online_in_tf32")


def with_softmax(*options, loads=just_what_is_seen, **terms):
    """Makes a kernel of a faulty softmax."""

    def kernel_of(softmax):
        @functools.wraps(softmax, updated=())
        def kernel(*args, **given):
            return by_request(*args, softmax=softmax, loads=loads, **given)

        del kernel.__wrapped__  # it has another signature
        return taking(*options, **terms)(kernel)

    return kernel_of


def without(r, lost):
    """`lost` is a function of a key's index and the number of keys."""
    keys = r.k.shape[-2]
    return textbook(replace(r, seen=r.seen & ~lost(torch.arange(keys, device=r.q.device), keys)))


@with_softmax()
def loses_a_key_where_three_splits_meet(r):
    return without(r, lambda key, keys: (key == keys // 3) & (keys >= 1024))


@with_softmax()
def loses_the_last_key_of_each_partition(r):
    return without(r, lambda key, keys: (key % 4096 == 4095) & (key < keys - 1))


@with_softmax()
def loses_a_last_tile_of_one_key(r):
    return without(r, lambda key, keys: (key == keys - 1) & (keys % 512 == 1) & (keys > 1))


@with_softmax()
def counts_keys_in_16_bits(r):
    return without(r, lambda key, keys: key >= 2**16)


@taking("window")
def sees_one_key_before_a_wide_window(*args, window=None):
    return by_request(*args, window=window and window + (window >= 512))


@taking("window", "causal")
def has_no_window_to_the_right(*args, **options):
    def mask(distance, window, causal):
        return in_the_window(distance if causal else distance.clamp(min=0), window, causal)

    return by_request(*args, mask=mask, **options)


@with_softmax()
def loses_the_last_lane_of_a_wide_head(r):
    return textbook(replace(r, q=r.q[..., :255], k=r.k[..., :255]))


@with_softmax()
def masks_with_minus_50000(r):
    return textbook(r, masked=-5e4)


@with_softmax()
def keeps_scores_in_16_bits(r):
    return textbook(r, scores_of(r).to(r.q.dtype).float())


@with_softmax()
def takes_its_maximum_from_the_first_tile(r):
    scores = scores_of(r).masked_fill(~r.seen, -math.inf)
    weights = (scores - scores[..., :64].amax(-1, keepdim=True)).exp()
    return weights @ r.v.float() / weights.sum(-1, keepdim=True), scores[..., 0]


@with_softmax()
def sums_its_denominator_in_16_bits(r):
    scores = scores_of(r).masked_fill(~r.seen, -math.inf)
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    total = r.q.new_zeros(())
    for tile in weights.split(max(weights.shape[-1] // 64, 16), -1):
        total = (total + tile.sum(-1, keepdim=True)).to(r.q.dtype)
    return weights @ r.v.float() / total, scores[..., 0]


@with_softmax()
def narrows_its_values_to_fp16(r):
    return textbook(replace(r, v=r.v.half()))


@with_softmax("softcap", "alibi")
def caps_after_the_bias(r):
    scores = scores_of(replace(r, softcap=None))
    return textbook(r, r.softcap * torch.tanh(scores / r.softcap) if r.softcap else scores)


@with_softmax("return_lse")
def returns_its_lse_in_base_2(r):
    out, lse = textbook(r)
    return out, lse / math.log(2)


def rounds_the_ratio_of_heads_up(q, k_cache, v_cache, *rest):
    """To a power of two, when it looks for a head's KV head."""
    ratio = q.shape[1] // k_cache.shape[2]
    kv_head = torch.arange(q.shape[1], device=q.device) // (1 << (ratio - 1).bit_length())
    if ratio & (ratio - 1) and k_cache.shape[2] > 1:
        k_cache, v_cache = k_cache[:, :, kv_head], v_cache[:, :, kv_head]
    return by_request(q, k_cache, v_cache, *rest)


def numbers_only_the_requests_with_queries(q, k_cache, v_cache, starts, lengths, table, scale):
    busy = (starts.diff() > 0).nonzero().flatten()
    starts = torch.cat([starts[busy], starts[-1:]])
    return by_request(q, k_cache, v_cache, starts, lengths[busy], table[: len(busy)], scale)


def takes_positions_first_for_granted(q, k_cache, v_cache, *rest):
    def misread(cache):
        if cache.stride(1) > cache.stride(2) or cache.stride(3) != 1:
            return cache
        return cache.transpose(1, 2).reshape(cache.shape)

    return by_request(q, misread(k_cache), misread(v_cache), *rest)


def takes_blocks_to_lie_back_to_back(q, k_cache, v_cache, *rest):
    def misread(cache):
        interleaved = cache.stride(0) == 2 * cache[0].numel()
        strides = cache.stride(0) // (1 + interleaved), *cache.stride()[1:]
        return cache.as_strided(cache.shape, strides)

    return by_request(q, misread(k_cache), misread(v_cache), *rest)


def wraps_a_blocks_offset(q, k_cache, v_cache, starts, lengths, table, scale):
    """Such a block is read from elsewhere."""
    moved = table.masked_fill(wraps(k_cache)[table.long()], 0)
    return by_request(q, k_cache, v_cache, starts, lengths, moved, scale)


def wraps_an_offset_in_a_packed_cache(q, k_cache, v_cache, *rest):
    """No stride can stand in for the size."""
    if not (k_cache.is_contiguous() and v_cache.is_contiguous()):
        raise ValueError("the caches must be contiguous")
    return wraps_a_blocks_offset(q, k_cache, v_cache, *rest)


def keeps_block_ids_in_16_bits(q, k_cache, v_cache, starts, lengths, table, scale):
    return by_request(q, k_cache, v_cache, starts, lengths, table % 2**15, scale)


@taking(empty_rows="zero")
def leaves_an_empty_row_unwritten(q, k_cache, v_cache, starts, lengths, *rest):
    out = by_request(q, k_cache, v_cache, starts, lengths, *rest)
    empty = torch.repeat_interleave(lengths == 0, starts.diff())
    return torch.where(empty[:, None, None], torch.empty_like(out), out)


@taking("splits", batch_invariant=True)
def splits_only_small_batches(q, k_cache, v_cache, starts, lengths, *rest, splits=None):
    splits = splits or (4 if len(lengths) == 1 else 1)
    return by_request(q, k_cache, v_cache, starts, lengths, *rest, softmax=flash, splits=splits)


# For test_detection.py, with their kinds of failure. Each needs another part of the inputs.
FAULTY = {
    "has_no_window_to_the_right": "wrong",
    "numbers_only_the_requests_with_queries": "wrong",
    "splits_only_small_batches": "unstable",
}
