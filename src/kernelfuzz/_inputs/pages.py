"""Contexts and block tables, as a server's paged cache has them."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.random import Generator

from kernelfuzz._inputs.choices import choose, note, pick, some
from kernelfuzz._inputs.rows import assignment
from kernelfuzz._inputs.windows import whole_tiles

_CONTEXTS = ("any", "any", "full", "full", "a block ±1", "tiles", "tiles", "1", "0")
# Warm-up and graph capture run whole batches of dummy requests.
_DUMMY_BATCHES = (["0"], ["0"], ["1"], ["0", "1"])
_TABLES = ("in order", "nearly in order", "shuffled", "shared", "shared prefix", "high ids")
_MOST_TOKENS = 2**17  # in a cache; sequences that need more share blocks


def context_lengths(rng: Generator, count: int, longest: int, block: int) -> torch.Tensor:
    mixed = [pick(rng, _CONTEXTS) for _ in some(rng, 4)]
    rules, lengths = mixed if rng.random() < 3 / 4 else pick(rng, _DUMMY_BATCHES), []
    for rule in (rules[which] for which in assignment(rng, len(rules), count).tolist()):
        note("context", rule)
        choices = {
            "any": int(longest ** (rng.random() ** 0.3)),
            "full": longest,
            "a block ±1": block * pick(rng, (1, 2, longest // block)) + pick(rng, (-1, 0, 1)),
            "tiles": whole_tiles(rng, longest),
            "1": 1,
            "0": 0,
        }
        lengths.append(min(max(choices[rule], 0), longest))
    return torch.tensor(lengths, dtype=torch.int32)


def block_table(
    rng: Generator,
    lengths: torch.Tensor,
    entries: int,
    block: int,
    wild: bool,
    kinds: Sequence[str] = _TABLES,
) -> tuple[torch.Tensor, int]:
    """With the number of blocks. Unused entries name one that is in no sequence, or with `wild`,
    now and then no block at all."""
    kind = choose(rng, "table", kinds)
    live = np.arange(entries) * block < lengths.numpy()[:, None]
    needed, most = int(live.sum()), _MOST_TOKENS // block
    distinct = max(min(needed // 2 if kind == "shared" else needed, most), 1)
    lowest = min(pick(rng, (2**8, 2**15, 2**16)), most) if kind == "high ids" else 0
    ids = lowest + (np.arange if "in order" in kind else rng.permutation)(distinct + 1)
    if kind == "nearly in order":
        moved = np.flatnonzero(rng.random(distinct) < pick(rng, (3 / distinct, 0.3)))
        ids[moved] = ids[np.roll(moved, 1)]
    table = np.full(live.shape, pick(rng, (-1, 2**31 - 1, ids[-1], ids[-1])) if wild else ids[-1])
    table[live] = ids[np.arange(needed) % distinct]
    if kind == "shared prefix" and live.any():
        longest = live.sum(1).argmax()
        prefix = np.arange(entries) <= live[longest].sum() // pick(rng, (2, 8, entries + 1))
        table = np.where(live & prefix & live[longest], table[longest], table)
    return torch.from_numpy(table).int(), lowest + distinct + 1
