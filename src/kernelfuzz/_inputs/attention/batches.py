"""Which keys each query sees, as a server arranges them. `families` then fills in the numbers."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.random import Generator

from kernelfuzz._core.case import Args
from kernelfuzz._core.operation import Shape
from kernelfuzz._inputs import pages
from kernelfuzz._inputs.choices import choose, note, pick, some
from kernelfuzz._inputs.rows import assignment
from kernelfuzz._inputs.windows import whole_tiles
from kernelfuzz.oracles._attention_terms import AttentionContract, PagedContract

# Keys of a shape: each request's queries, the longest context, and the blocks below those in use.
QUERIES, LONGEST, SPARE_BLOCKS = "queries", "longest context", "spare blocks"
ONLY_CASE = "only case"  # it is in a shape that has a turn of its own
_LONG_CONTEXT = 4096  # keys, beyond which a case is costly

_CONTEXTS = (
    *("any", "any", "full", "full", "full", "tiles", "a block ±1", "the window ±1"),
    *("nothing cached", "whole blocks cached"),
)
_TABLES = ("in order", "nearly in order", "shuffled", "shuffled", *["shared prefix"] * 2)
_COUNTS = ("full", "full", "any", "any", "tiles", "1")
_SKIPS = ("last", "last", "first", "anywhere", "anywhere", "a stretch")


@dataclass(frozen=True)
class Batch:
    """A slot is one token's place in the cache. The first three fields have an entry for each."""

    used: np.ndarray  # whether any query sees it
    position: np.ndarray  # in a request that has it
    request: np.ndarray
    # For each query, a few slots at the edges of its mask and of tiles, on either side of the mask.
    seen: np.ndarray
    hidden: np.ndarray
    edges: np.ndarray  # more slots, at which a request's blocks or splits may meet
    most_keys: int  # that the queries of one request see

    def compacted(self) -> tuple["Batch", np.ndarray]:
        """With few of the unused slots, and for each slot of the cache, the one that it copies."""
        kept = self.used.copy()
        kept[self.seen], kept[self.hidden], kept[self.used.argmin()] = True, True, True
        number = kept.cumsum() - 1
        copied = np.where(kept, number, number[self.used.argmin()])
        fields = {name: getattr(self, name)[kept] for name in ("used", "position", "request")}
        fields |= {name: copied[getattr(self, name)] for name in ("seen", "hidden", "edges")}
        return replace(self, **fields), copied


def _rows_to_empty(
    rng: Generator, shape: Shape, contract: AttentionContract, count: int
) -> np.ndarray:
    """A server pads its batch for a CUDA graph with requests that have no keys."""
    if contract.empty_rows == "none" or ONLY_CASE in shape or rng.random() < 2 / 3:
        return np.zeros(count, bool)
    note("context", "empty")
    last = np.arange(count) >= rng.integers(max(count, 1))
    return pick(rng, (last, last, rng.random(count) < 1 / 2))


def _context_lengths(rng: Generator, shape: Shape, counts: np.ndarray) -> np.ndarray:
    longest, block = shape[LONGEST], shape["P"]
    rules, lengths = [pick(rng, _CONTEXTS) for _ in some(rng, 4)], []
    for which, queries in zip(assignment(rng, len(rules), len(counts)), counts, strict=True):
        note("context", rules[which])
        beside, any_length = pick(rng, (-1, 0, 1)), int(longest ** (rng.random() ** 0.3))
        choices = {
            "any": any_length,
            "full": longest,
            "tiles": whole_tiles(rng, longest),
            "a block ±1": block * max(any_length // block, 1) + beside,
            "the window ±1": (shape.get("window") or any_length) + pick(rng, (0, queries)) + beside,
            "nothing cached": queries,
            "whole blocks cached": any_length // block * block + queries,
        }
        lengths.append(max(min(choices[rules[which]], longest), queries))
    if longest > _LONG_CONTEXT and counts.any():  # it is too rare to spend on short contexts alone
        busiest, tiles = counts.argmax(), min(whole_tiles(rng, longest), longest)
        length = longest if ONLY_CASE in shape else pick(rng, (longest, longest, tiles))
        lengths[busiest] = max(length, counts[busiest])
    return np.array(lengths, int)


def _first_of_a_part(
    rng: Generator, shape: Shape, first: np.ndarray, lengths: np.ndarray
) -> np.ndarray:
    """[B, some]: positions at which a block, a long tile or a split may start.

    Kernels split either the context or its window, in whole keys, tiles or blocks."""
    block, start = shape["P"], first[:, None] * pick(rng, (0, 1))
    splits = np.array([shape.get("splits") or 16, 2, 3, 4, 8, rng.integers(5, 33)])
    keys, which = lengths[:, None] - start, pick(rng, (1, 1, splits - 1))
    shares = [keys // splits, *(-(-keys // (splits * n)) * n for n in (1, 16, 32, 64, block))]
    fixed = np.broadcast_to([block, *2 ** np.arange(4, 17)], (len(keys), 14))
    last_block = (lengths[:, None] - 1) // block * block
    return np.concatenate([*(start + which * share for share in shares), fixed, last_block], 1)


def paged(
    rng: Generator, shape: Shape, contract: PagedContract, counts: np.ndarray
) -> tuple[Batch, Args]:
    """With the context's lengths and the block table. Each request has `counts` queries."""
    block, entries = shape["P"], shape["W"]
    lengths = _context_lengths(rng, shape, counts)
    lengths[_rows_to_empty(rng, shape, contract, len(counts))] = 0
    made, blocks = pages.block_table(
        rng, torch.from_numpy(lengths), entries, block, contract.wild_unused_ids, _TABLES
    )
    table, spare = made.numpy(), shape[SPARE_BLOCKS]
    table[(table >= 0) & (table < blocks)] += spare
    blocks += spare
    window = shape.get("window") or entries * block
    first = np.where(counts > 0, (lengths - counts - window + 1).clip(min=0), lengths)

    def slots(requests: np.ndarray, positions: np.ndarray) -> np.ndarray:
        positions = positions.clip(0, entries * block - 1)
        ids = table[requests, positions // block].astype(int).clip(0, blocks - 1)
        return np.asarray(ids * block + positions % block)

    if spare and rng.random() < 1 / 2:  # the server has freed the blocks that left the window
        table[np.arange(entries) < (np.where(counts > 0, first, 0) // block)[:, None]] = 0
    owners, places = _runs(first, lengths - first)
    used, position, request = (np.zeros(blocks * block, kind) for kind in (bool, int, int))
    held = slots(owners, places)
    used[held], position[held], request[held] = True, places, owners

    asking, own = _runs(lengths - counts, counts)
    length, cached = lengths[asking], (lengths - counts)[asking]
    low = (own - window + 1).clip(min=0)
    high = np.minimum(own + window, length) - 1 if shape.get("causal") is False else own
    anywhere = low + rng.integers((high - low + 1).clip(min=1))
    tile = anywhere // (size := 2 ** rng.integers(4, 13, len(own))) * size
    starts = _first_of_a_part(rng, shape, first, lengths)
    edges = np.concatenate([starts, starts - 1], 1).clip(max=lengths[:, None] - 1)
    edge = edges[asking, rng.integers(edges.shape[1], size=len(own))]
    inside = [high, low, high - 1, low + 1, anywhere, tile, tile - 1, cached, cached - 1, edge]
    seen = np.stack(inside, 1).clip(low[:, None], high[:, None])
    further = rng.integers(1, block + 17, len(own))
    hidden = np.stack([high + 1, low - 1, length, high + further, low - further], 1)
    seen, hidden = slots(asking[:, None], seen), slots(asking[:, None], hidden)
    edges, most = slots(np.arange(len(counts))[:, None], edges), (lengths - first).max(initial=0)
    batch = Batch(used, position, request, seen, hidden, edges, int(most))
    return batch, {"context_lens": lengths, "block_table": table}


def _runs(starts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each request's number and its positions, for so many positions from its start."""
    requests = np.repeat(np.arange(len(counts)), counts)
    return requests, np.arange(len(requests)) + (starts + counts - counts.cumsum())[requests]


def sparse(rng: Generator, shape: Shape, contract: AttentionContract) -> tuple[Batch, Args]:
    """With the ids."""
    tokens, keys, width = shape["T"], shape["N"], shape["k"]
    # A kernel that takes -1 for an id reads the first row or the last, so those are often poison.
    pool = np.arange(1, keys - 1) if keys > 2 and rng.random() < 1 / 2 else np.arange(keys)
    orders = ("shuffled", "shuffled", "ascending", "the last ones")
    order = choose(rng, "ids", orders[-1:] if ONLY_CASE in shape else orders)
    pool = rng.permutation(pool) if order == "shuffled" else pool
    pool = rng.permutation(pool[-2 * width :]) if order == "the last ones" else pool
    most = min(width, len(pool))
    choices = {"full": most, "any": int(most ** (rng.random() ** 0.3)), "1": 1}
    choices["tiles"] = min(max(whole_tiles(rng, most), 1), most)
    few = np.array([choices[choose(rng, "keys", _COUNTS)] for _ in some(rng, 3)])
    counts = few[assignment(rng, len(few), tokens).numpy()]
    if rng.random() < 1 / 5:  # a prefill, in which each token has one key more than the last
        counts = (np.arange(tokens) + pick(rng, (1, max(most - tokens // 2, 1)))).clip(max=most)
    counts[_rows_to_empty(rng, shape, contract, tokens)] = 0
    starts = rng.integers(len(pool) - counts + 1) * pick(rng, (0, 1, 1, 1))

    def listed(places: np.ndarray) -> np.ndarray:
        return np.asarray(pool[(starts[:, None] + places) % len(pool)])

    # Each row's columns, with those that hold an id first.
    columns = np.broadcast_to(np.arange(width), (tokens, width))
    skips = choose(rng, "skipped ids", _SKIPS)
    if skips == "anywhere":
        columns = rng.permuted(columns, axis=1)
    elif skips != "last":
        gap = rng.integers(counts + 1) * (skips == "a stretch")
        after = columns >= gap[:, None]
        columns = np.where(after, columns - (width - counts)[:, None], columns)
        columns = np.where(after & (columns < gap[:, None]), width, columns)
    live = columns < counts[:, None]
    ids = np.where(live, listed(live.cumsum(1) - 1), -1)
    used = np.zeros(keys, bool)
    used[ids[live]] = True
    last = (counts - 1).clip(min=0)
    anywhere = rng.integers(last + 1)
    seen = np.stack([last, last * 0, anywhere, anywhere // 16 * 16, anywhere // 64 * 64], 1)
    ends = np.broadcast_to([0, keys - 1], (tokens, 2))
    hidden = np.concatenate([ends, listed(np.stack([counts, last * 0 - 1], 1))], 1)
    seen, most = listed(seen), int(counts.max(initial=0))
    return Batch(used, np.arange(keys), np.zeros(keys, int), seen, hidden, seen, most), {"ids": ids}
