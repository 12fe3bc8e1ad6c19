"""The slots that tokens go to in a KV cache, and the values that show a wrong write."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.random import Generator

from kernelfuzz._core.case import bits
from kernelfuzz._inputs.choices import choose, pick

# A taller batch begins with padding, as a loop over all its tokens would pass for a hang.
MOST_LIVE = 4097
_POOL = 8191  # values before they repeat: a prime, so that no two heads of a token are alike
_SLOTS = (
    *("prefills", "prefills", "decodes", "shuffled", "shuffled"),
    *("in order", "almost in order", "descending", "the last ones"),
)
_PADDING = (
    "none",
    "none",
    "none",
    "at the end",
    "at the end",
    "anywhere",
    "anywhere",
    "first",
    "all",
)


def slots(
    rng: Generator, tokens: int, blocks: int, block_size: int, padding: int, to_last: bool
) -> np.ndarray:
    """Distinct ones, or else `padding`. With `to_last`, the last block is sure to be written."""
    size = blocks * block_size
    match "the last ones" if to_last else choose(rng, "slots", _SLOTS):
        case "prefills":
            order = _requests(rng, blocks, block_size, pick(rng, (2, 5, tokens, tokens)))
        case "decodes":  # one token for each request, or a few drafts
            order = _requests(rng, blocks, block_size, pick(rng, (1, 1, 4)))
        case "shuffled":
            order = rng.permutation(size)
        case "in order":
            order = np.arange(size)[pick(rng, (0, rng.integers(max(size - tokens, 0) + 1))) :]
        case "almost in order":  # a test of a tile's two ends takes these for one run
            order = np.arange(size)
            for place in rng.integers(max(min(tokens, size) - 1, 1), size=1 + tokens // 16):
                order[place : place + 2] = order[place : place + 2][::-1].copy()
        case "descending":
            order = np.arange(size)[::-1]
        case _:
            order = size - 1 - rng.permutation(min(tokens, size))
    live = ~_padded(rng, tokens, "none" if to_last else choose(rng, "padding", _PADDING))
    live[: max(tokens - MOST_LIVE, 0)] = False
    order = order[order != padding][: live.sum()]
    chosen = np.full(tokens, padding)
    chosen[live.nonzero()[0][: len(order)]] = order
    return chosen


def _requests(rng: Generator, blocks: int, block_size: int, longest: int) -> np.ndarray:
    """Each goes on from within its last block, into blocks from anywhere in the cache."""
    ordered = (rng.permutation(blocks)[:, None] * block_size + np.arange(block_size)).flatten()
    free, start = np.ones(len(ordered), dtype=bool), 0
    runs: list[slice] = []
    while start < len(ordered) and len(runs) < 512:
        start += pick(rng, (0, block_size - 1, *rng.integers(block_size, size=2).tolist()))
        runs.append(run := slice(start, start + int(rng.integers(max(longest, 1))) + 1))
        free[run], start = False, -(-run.stop // block_size) * block_size
    return np.concatenate([*(ordered[run] for run in runs), ordered[free]])


def _padded(rng: Generator, tokens: int, kind: str) -> np.ndarray:
    number = np.arange(tokens)
    masks = {
        "none": number < 0,
        "at the end": number >= tokens - pick(rng, (1, 1 + tokens // 3)),  # as in a CUDA graph
        "anywhere": rng.random(tokens) < pick(rng, (0.1, 0.3, 0.7)),  # as rejected drafts are
        "first": number == 0,
        "all": number >= 0,
    }
    return np.asarray(masks[kind])


def repeated(pool: torch.Tensor, shape: Sequence[int], device: torch.device) -> torch.Tensor:
    """A cache may be far too large to draw each element of."""
    count = math.prod(shape)
    copies = bits(pool).to(device).repeat(count // len(pool) + 1)
    return copies[:count].view(pool.dtype).view(*shape)


def old_contents(rng: Generator, dtype: torch.dtype) -> torch.Tensor:
    """Never 0, so that a cleared slot shows, and seldom what a token holds."""
    return torch.from_numpy(rng.choice([-1, 1], 251) * rng.uniform(9, 400, 251)).to(dtype)


def copied_values(rng: Generator, dtype: torch.dtype) -> torch.Tensor:
    """Any arithmetic on the way spoils some pattern of bits, such as -0 or a subnormal."""
    if choose(rng, "values", ("normal", "any bits")) == "normal":
        return torch.from_numpy(rng.standard_normal(_POOL)).to(dtype)
    patterns = rng.integers(-(2**15), 2**15, _POOL)
    special = rng.choice([0, -(2**15), 1, -(2**15) + 1, 0x7F, 0x7BFF, 0x7F7F], _POOL)
    patterns = np.where(rng.random(_POOL) < 1 / 8, special, patterns)
    return torch.from_numpy(patterns.astype(np.int16)).view(dtype).nan_to_num(1, 2, 3)


def quantised_values(rng: Generator, dtype: torch.dtype, scale: float) -> torch.Tensor:
    """Over `scale`, they lie where a conversion to e4m3 has to decide something."""
    codes = torch.arange(0x7F, dtype=torch.uint8).view(torch.float8_e4m3fn).double().numpy()
    below = rng.integers(len(codes) - 1, size=_POOL)
    # The last two land just either side of a midpoint.
    part = rng.choice([0, 0.25, 0.75, 0.5, 0.4, 0.6], _POOL)
    families = {
        "normal": np.abs(rng.standard_normal(_POOL)) * pick(rng, (1, 30, 1 / scale)),
        "between codes": codes[below] + part * np.diff(codes)[below],
        "subnormal codes": rng.uniform(0, 2**-5, _POOL),
        # e4m3fnuz ends at 240, and a conversion that does not saturate gives NaN above 464.
        "saturating": rng.choice([230, 250, 440, 448, 460, 470, 500, 1e3, 7e4, 1e38], _POOL),
    }
    family = choose(rng, "values", (*families, "mixed", "mixed"))
    mixed = np.choose(rng.integers(len(families), size=_POOL), list(families.values()))
    values = families.get(family, mixed) * rng.choice([-scale, scale], _POOL)
    largest = torch.finfo(dtype).max
    return torch.from_numpy(values.clip(-largest, largest)).to(dtype)
