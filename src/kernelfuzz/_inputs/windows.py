"""Each row's window [ks, ke), as prefill and decode make them and as they could."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.random import Generator

from kernelfuzz._inputs.choices import choose, pick
from kernelfuzz._inputs.rows import assignment
from kernelfuzz.oracles.window_top_k import WindowContract

_LENGTHS = (*["nearly full"] * 3, *["any"] * 3, "full", "tiles", "k-1", "k", "k+1", "1", "empty")
_FROM_ZERO = ("from zero", "decode")
_PATTERNS = (*_FROM_ZERO, "ragged", "ragged", "ragged", "causal")


@dataclass(frozen=True)
class Bounds:
    ks: torch.Tensor
    ke: torch.Tensor
    which: torch.Tensor  # of the distinct lengths each row has, or has a little less than
    lengths: list[int]


def windows(
    rng: Generator, contract: WindowContract, distinct: int, rows: int, width: int, k: int
) -> Bounds:
    pattern = choose(rng, "windows", _FROM_ZERO if contract.starts == "zero" else _PATTERNS)
    negative = contract.negative_lengths and rng.random() < 0.5  # some may end before they start
    rules = [choose(rng, "length", _LENGTHS) for _ in range(distinct)]
    lengths = [min(max(_length(rng, rule, width, k), 0), width) for rule in rules]
    which, place = assignment(rng, distinct, rows).numpy(), np.arange(rows)
    short_by = np.zeros(rows, int)
    if pattern in ("causal", "decode"):
        # A request's rows follow one another, each with one key more.
        group = pick(rng, (1, 2, 3, 4) if pattern == "decode" else (rows, rows // 2, 7)) or 1
        which, short_by = which[place // group], group - 1 - place % group
        place = place // group
    length = np.array(lengths, int)[which]
    if negative:  # a padded slot has length 0, less the tokens that are still to come
        short_by = short_by + (length == 0) * rng.integers(4, size=rows)
    ks = np.zeros(rows, int)
    if pattern not in _FROM_ZERO:
        room = width - length
        starts = np.stack(
            [rng.integers(room + 1), np.minimum(rng.integers(9, size=rows), room), room]
        )
        ks = starts[rng.integers(3, size=rows), np.arange(rows)]
        ks = ks[np.searchsorted(place, place)]
    ke = ks + (length - short_by).clip(min=-4 if negative else 0)
    first, stop = torch.from_numpy(ks).int(), torch.from_numpy(ke).int()
    return Bounds(first, stop, torch.from_numpy(which), lengths)


def whole_tiles(rng: Generator, most: int) -> int:
    """A multiple of a power of two, or just beside one. It serves all smaller tiles too."""
    tile = 1 << max(most.bit_length() - pick(rng, (1, 1, 2, 3)), 0)
    return tile * int(rng.integers(1, max(most // tile, 1) + 1)) + pick(rng, (-1, 0, 0, 1, 1, 2))


def _length(rng: Generator, rule: str, width: int, k: int) -> int:
    return {
        "nearly full": width - int(rng.integers(min(20, width // 4) + 1)),
        "any": int(width ** (rng.random() ** 0.3)),
        "full": width,
        "tiles": whole_tiles(rng, width),
        "k-1": k - 1,
        "k": k,
        "k+1": k + 1,
        "1": 1,
        "empty": 0,
    }[rule]


def top_k(rng: Generator, contract: WindowContract, width: int) -> int:
    """Mostly less than the width, so that there is something to select."""
    usual = (1, 2, 3, 5, 8, 16, 33, 64, 128, 256, 512, 512, 1024, 1025, 2048, 2048, 2048, 3000)
    fitting = [k for k in usual if k < width] or [1]
    return contract.nearest("k", pick(rng, pick(rng, (fitting, fitting[-6:], fitting[-6:], usual))))
