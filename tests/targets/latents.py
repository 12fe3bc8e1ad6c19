"""MLA's decode: correct kernels, and faulty ones."""

import math

import torch

import kernelfuzz

from targets.attention import by_request, in_the_window, whole_blocks
from targets.softmaxes import Rows, flash, two_passes

OPTIONS = ("window", "causal", "splits", "return_lse")


def taking(*options, **terms):
    return kernelfuzz.target("mla_decode", options=options, **terms)


def as_paged(q, cache, lengths, table, scale, values=slice(512), **options):
    starts, keys = torch.arange(len(q) + 1) * q.shape[1], cache[:, :, None]
    found = by_request(
        q.flatten(0, 1), keys, keys[..., values], starts, lengths, table, scale, **options
    )
    if options.get("return_lse"):
        return tuple(part.unflatten(0, q.shape[:2]) for part in found)
    return found.unflatten(0, q.shape[:2])


@taking(*OPTIONS, empty_rows="zero", nan_padding=True, wild_unused_ids=True)
def reference(*args, **options):
    return as_paged(*args, **options)


@taking(*OPTIONS, empty_rows="ignored")
def online_in_splits(*args, **options):
    return as_paged(*args, softmax=flash, loads=whole_blocks, **options)


@taking("window", "causal", "return_lse", empty_rows="zero")
def pads_the_whole_batch(
    q, cache, lengths, table, scale, window=None, causal=True, return_lse=False
):
    """It reads every entry of the table."""
    count, heads = q.shape[1:3]
    k = cache[table.long()].flatten(1, 2)[:, None]
    keys, ends = torch.arange(k.shape[2], device=q.device), lengths[:, None, None, None]
    own = ends + torch.arange(-count, 0, device=q.device).repeat_interleave(heads)[:, None]
    seen = in_the_window(own - keys, window, causal) & (keys < ends)
    out, lse = two_passes(Rows(q.flatten(1, 2)[:, None], k, k[..., :512], seen, scale))
    out = out.view(*q.shape[:3], 512).to(q.dtype)
    return (out, lse.view(q.shape[:3])) if return_lse else out


CORRECT = ("reference", "online_in_splits", "pads_the_whole_batch")


def takes_the_last_512_for_values(*args):
    return as_paged(*args, values=slice(64, None))


def lets_draft_tokens_see_each_other(*args):
    return as_paged(*args, causal=False)


def loses_the_last_rotary_pair(q, *rest):
    return as_paged(q * (torch.arange(576, device=q.device) < 574), *rest)


def leaves_a_partial_tile_of_heads_unwritten(q, *rest):
    out = as_paged(q, *rest)
    if q.shape[2] > 16:
        out[:, :, q.shape[2] // 16 * 16 :] = math.nan
    return out


FAULTY = {"loses_the_last_rotary_pair": "wrong"}
