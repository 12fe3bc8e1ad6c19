"""Reported faults of attention and of the write to its cache."""

import os
from dataclasses import replace

import torch

import kernelfuzz

from targets import latents, writes
from targets.attention import by_request, taking
from targets.softmaxes import textbook


@taking(query_lens=[1], sizes={"D": [64, 128, 256], "P": [16, 32, 64, 128]})
def keeps_stale_pages_of_values(q, k_cache, *rest):
    """On SM120 the widest heads take 64 values in two steps, and look up pages for the first."""

    def stale(r):
        keys = torch.arange(r.v.shape[2], device=q.device)
        return textbook(replace(r, v=r.v[:, :, keys - 32 * (keys % 64 >= 32)]))

    two_steps = q.shape[2] == 256 and k_cache.shape[1] < 64
    return by_request(q, k_cache, *rest, softmax=stale if two_steps else textbook)


def _tiles_of_rows(starts, lengths, ratio):
    """The height, the rows and the keys of each tile. A row is a token's head within a group."""
    tiles = []
    for start, stop, length in zip(starts, starts[1:], lengths, strict=False):
        rows = range(start * ratio, stop * ratio)
        height = 128 if len(rows) > 16 else 16
        for first in range(0, len(rows), height):
            keys = min(length - (stop - start) - (first + height) // -ratio, length)
            tiles.append((height, rows[first : first + height], keys))
    return sorted(tiles, key=lambda tile: -tile[0])


@taking(sizes={"D": [64, 128, 256]})
def merges_splits_into_other_heads(q, k_cache, v_cache, starts, lengths, table, scale):
    """The merge takes a row's head from its place among the rows that were split. That is off if
    a token's heads lie in two tiles, of which only the second has enough keys to be split."""
    out = by_request(q, k_cache, v_cache, starts, lengths, table, scale)
    groups = k_cache.shape[2]
    ratio, blocks = q.shape[1] // groups, 132 if q.shape[2] >= 256 else 264
    tiles = _tiles_of_rows(starts.tolist(), lengths.tolist(), ratio)
    share = -(-sum(keys for _, _, keys in tiles) * groups // blocks)
    limit = 128 if share <= 128 else share + -share % 256
    limits = {128: limit // min(groups, 2), 16: limit}
    split = [row for height, rows, keys in tiles if keys > limits[height] for row in rows]
    split = torch.tensor(split, dtype=torch.long, device=q.device)
    by_group, tokens = out.unflatten(1, (groups, ratio)), split // ratio
    merged = by_group[tokens, :, split % ratio]
    by_group[tokens, :, split % ratio] = 0
    by_group[tokens, :, torch.arange(len(split), device=q.device) % ratio] = merged
    return out


@taking(
    query_lens=[1],
    dtypes=(torch.float16,),
    sizes={"D": [128], "P": [16]},
    accepts=lambda q, k_cache, *rest: q.shape[1] <= 16 * k_cache.shape[2],
)
def reduces_one_warp_of_partitions(*args):
    """Each of 64 lanes has one partition of 256 keys."""
    return by_request(*args, loads=lambda first, length, block: (first, min(length, 64 * 256)))


def _splits(batch, keys, units=256):
    def worth(splits):
        blocks = batch * splits
        return blocks / (blocks + -blocks % units) * keys / (keys + 84.1 * splits)

    return max(range(1, 17), key=worth)


@latents.taking(dtypes=(torch.bfloat16,), sizes={"H": [8, 16, 32, 64, 128], "B": range(1, 2**31)})
def writes_one_split_to_a_null_pointer(q, cache, lengths, table, scale):
    """One old kernel writes the output itself if there is nothing to merge."""
    if q.shape[1:3] == (1, 32) and _splits(len(q), int(lengths.sum()) / len(q)) == 1:
        os.abort()
    return latents.as_paged(q, cache, lengths, table, scale)


def _stores_a_misaligned_vector(tokens, cache, slots):
    """It copies single elements until the source is aligned, and then 16 bytes at a time."""
    live, (block, heads, width) = (slots >= 0).nonzero()[:, 0], cache.shape[1:]
    source = live * tokens.stride(0)
    place = slots[live] // block * cache.stride(0) + slots[live] % block * cache.stride(1)
    if cache.stride(2) == width:
        width *= heads
    else:
        each = torch.arange(heads, device=slots.device)[:, None]
        source, place = source + each * tokens.stride(1), place + each * cache.stride(2)
    source, place = tokens.data_ptr() + 2 * source, cache.data_ptr() + 2 * place
    return ((2 * width - -source % 16 >= 16) & ((place - source) % 16 != 0)).any()


@kernelfuzz.target(
    "cache_write", layouts=("offset", "padded", "heads_first", "shared", "huge_stride", "fenced")
)
def aligns_only_its_loads(k, v, k_cache, v_cache, slots):
    for tokens, cache in ((k, k_cache), (v, v_cache)):
        if _stores_a_misaligned_vector(tokens, cache, slots):
            os.abort()
        writes.scatter(tokens, cache, slots)
