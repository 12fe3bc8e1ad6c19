"""Hostile rows of fp32 scores, for every operation that selects the largest.

A row is built in descending order, so that edits can aim at the ranks where a selection will end,
and is arranged last. A batch repeats a few such rows, each time rotated.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray

from kernelfuzz._inputs.choices import choose, note, pick, some
from kernelfuzz.oracles._rotation import rotated

Values = NDArray[np.float32]
FLOAT = np.finfo(np.float32)

# Sizes of the buffers in which selection kernels gather candidates.
_BUFFERS = (32, 256, 1024, 2048, 3708, 4096, 8192, 16384)
# What engines write over banned tokens, and gaps at which fp32 `exp` gives up.
_SENTINELS = (-1e4, -1e9, float(FLOAT.min), -1e30, -65504.0, -1e5)
_GAPS = (17.0, 30.0, 87.0, 95.0, 105.0, 120.0, 1000.0)
# How often an infinity has the last finite value beside it, which a clamp would merge it with.
_BESIDE_INFINITY = 0.25
FAINT_BITS = 25  # a token of 2^-25 of the best vanishes when fp32 adds the two


def _consecutive(start: float, steps: NDArray[np.integer]) -> Values:
    """The floats that lie `steps` ulps further from zero than `start`."""
    return (np.float32(start).view(np.int32) + steps.astype(np.int32)).view(np.float32)


def _peaked(rng: Generator, width: int) -> NDArray[np.floating]:
    values = rng.standard_normal(width)
    values[: rng.integers(1, 5)] += pick(rng, (5, 10, 15, 20, 40, 100))
    return values


def _language(rng: Generator, width: int) -> NDArray[np.floating]:
    """Zipf's law, from nearly flat to one sure token."""
    slope = pick(rng, (0.6, 1.0, 1.2, 1.6, 2.5, 4.0))
    return rng.normal(0, 0.3, width) + 12 - slope * np.log(np.arange(1, width + 1), dtype=float)


def _thin_tail(rng: Generator, width: int) -> NDArray[np.floating]:
    """One or two heavy tokens; all the others together weigh about as much."""
    values = rng.normal(np.log(pick(rng, (0.1, 0.5, 2)) / width), pick(rng, (0, 0.5)), width)
    values[: rng.integers(1, 3)] = 0
    return np.asarray(values)


def _few_leaders(rng: Generator, width: int) -> NDArray[np.floating]:
    """At any width, two or three tokens have nearly all the mass; the best may be all but sure."""
    values = rng.standard_normal(width) - np.log(width) - 10
    values[:3] = -np.array([0, 1, 3])[:width] * pick(rng, (0.3, 0.3, 1, 4.5, 7))
    return np.asarray(values)


def _faint_tail(rng: Generator, width: int) -> NDArray[np.floating]:
    values = -np.log(2) * FAINT_BITS * rng.normal(1, 0.005, width)
    values[0] = 0
    return np.asarray(values)


def _any_magnitude(rng: Generator, width: int) -> NDArray[np.floating]:
    return np.copysign(
        _consecutive(0, rng.integers(0x7F800000, size=width)), rng.normal(size=width)
    )


Base = Callable[[Generator, int], NDArray[np.floating]]
# These take a temperature and an offset.
_SMOOTH: dict[str, Base] = {
    "normal": lambda rng, width: rng.standard_normal(width),
    "language model": _language,
    "peaked": _peaked,
    "uniform": lambda rng, width: rng.random(width),
    "few levels": lambda rng, width: rng.integers(pick(rng, (2, 3, 8)), size=width).astype(float),
    "long thin tail": _thin_tail,
    "few leaders": _few_leaders,
    "faint tail": _faint_tail,
    "all equal": lambda rng, width: np.zeros(width),
    "relu": lambda rng, width: np.maximum(rng.standard_normal(width) - pick(rng, (0, 1, 2.5)), 0),
}
# These live on their exact bits.
_EXACT: dict[str, Base] = {
    "one ulp apart": lambda rng, width: _consecutive(
        pick(rng, (1, -1, 20, 1e-3)), np.arange(width)
    ),
    "one bin": lambda rng, width: (
        pick(rng, (1, -1)) + rng.random(width) * pick(rng, (0.24, 2**-11))
    ),
    "signed zeros": lambda rng, width: rng.choice([0.0, -0.0, 0.0, -0.0, 1.0, -1.0], width),
    "subnormal": lambda rng, width: (
        _consecutive(0, rng.integers(4 * width, size=width)) * rng.choice([-1, 1], width)
    ),
    "any magnitude": _any_magnitude,
}


def _span(rng: Generator, width: int, rank: int) -> slice:
    """Ranks on both sides of the cutoff after `rank`."""
    above, below = (pick(rng, (1, 1, 2, 3, 8, 40, width)) for _ in range(2))
    if rng.random() < 0.3:
        population = int(pick(rng, _BUFFERS) * pick(rng, (1, 1, 2)) + pick(rng, (-1, 0, 1, 50)))
        above = int(rng.integers(1, min(rank, population - 1) + 1))
        below = population - above
    return slice(max(rank - above, 0), min(rank + below, width))


def _tie(rng: Generator, values: Values, rank: int) -> None:
    values[_span(rng, len(values), rank)] = values[rank - 1]


def _crowd(rng: Generator, values: Values, rank: int) -> None:
    span = _span(rng, len(values), rank)
    if 0 < abs(values[rank - 1]) < 1e38:
        steps = np.arange(span.stop - span.start) * pick(rng, (1, 1, 3))
        values[span] = _consecutive(values[rank - 1], steps)


def _tail(rng: Generator, width: int, rank: int) -> slice:
    """The lowest few, or most, or all but about `rank`."""
    kept = pick(rng, (width - 1, width - 1, width - 3, width // 2, 1, 2, rank // 2))
    kept = pick(rng, (kept, kept, rank + int(rng.integers(-1, 3))))
    return slice(max(int(kept), 1), None)


def _mask(rng: Generator, values: Values, rank: int) -> None:
    tail = _tail(rng, len(values), rank)
    values[tail] = -np.inf
    if rng.random() < _BESIDE_INFINITY:
        values[max(tail.start - pick(rng, (1, 3, rank)), 1) : tail.start] = FLOAT.min


def _leave_few(rng: Generator, values: Values, rank: int) -> None:
    values[min(max(len(values) - 3, 1), 32) :] = -np.inf


def _sentinel(rng: Generator, values: Values, rank: int) -> None:
    values[_tail(rng, len(values), rank)] = pick(rng, _SENTINELS)


def _remote(rng: Generator, values: Values, rank: int) -> None:
    values[_tail(rng, len(values), rank)] -= np.float32(pick(rng, _GAPS))


def _fade(rng: Generator, values: Values, rank: int) -> None:
    """Down to the cutoff, probabilities pass through many orders of magnitude that fp32 holds."""
    values -= np.minimum(np.arange(len(values)) / rank, 1) * pick(rng, (25, 50, 80))


def _ban(rng: Generator, values: Values, rank: int) -> None:
    banned = rng.random(len(values)) < pick(rng, (0.02, 0.3, 0.9))
    banned[rng.integers(min(len(values), 4))] = False
    values[banned] = pick(rng, (-np.inf, -np.inf, *_SENTINELS))


def _bfloat16(rng: Generator, values: Values, rank: int) -> None:
    values[:] = torch.from_numpy(values).bfloat16().float().numpy()


def _infinite(rng: Generator, values: Values, rank: int) -> None:
    count = max(pick(rng, (1, 2, rank - 1, rank, rank + 1)), 1)
    values[:count] = np.inf
    if rng.random() < _BESIDE_INFINITY:
        values[count : count + pick(rng, (1, 3, rank))] = FLOAT.max


def _nan(rng: Generator, values: Values, rank: int) -> None:
    values[rng.random(len(values)) < pick(rng, (1, 1, 0.5, 0.05))] = np.nan


_EDITS: dict[str, Callable[[Generator, Values, int], None]] = {
    "ties at the cutoff": _tie,
    "crowded at the cutoff": _crowd,
    "bf16-rounded": _bfloat16,
    "-inf mask": _mask,
    "few are left": _leave_few,
    "finite sentinel": _sentinel,
    "remote tail": _remote,
    "fading": _fade,
    "banned tokens": _ban,
    "+inf": _infinite,
    "NaN": _nan,
}
FINITE_EDITS = (
    *("ties at the cutoff", "ties at the cutoff", "crowded at the cutoff"),
    *("bf16-rounded", "finite sentinel", "remote tail"),
)
LOGIT_EDITS = (*FINITE_EDITS, "-inf mask", "-inf mask", "banned tokens")


def _at_the_ends(rng: Generator, width: int) -> NDArray[np.integer]:
    ends = [0, width - 1][:: pick(rng, (1, -1))]
    return np.concatenate([ends[:width], 1 + rng.permutation(max(width - 2, 0))]).astype(int)


def _one_lane(rng: Generator, width: int) -> NDArray[np.integer]:
    """The winners are a tile apart, so that one thread meets them all.

    A power of two serves every smaller tile too, but a small one has room for more winners.
    """
    winners = pick(rng, (4, 4, 9, 33, width // 128 + 1, width // 32 + 1, width // 16 + 1))
    tile = 2 ** max((width // winners).bit_length() - 1, 0)
    by_lane = np.arange(width + -width % tile).reshape(-1, tile).T.ravel()
    return by_lane[by_lane < width]


# Each gives the column of every rank.
_ORDERS: dict[str, Callable[[Generator, int], NDArray[np.integer]]] = {
    "descending": lambda rng, width: np.arange(width),
    "ascending": lambda rng, width: np.arange(width)[::-1],
    "shuffled": lambda rng, width: rng.permutation(width),
    "winners at the ends": _at_the_ends,
    "losers at the ends": lambda rng, width: _at_the_ends(rng, width)[::-1],
    "winners in one lane": _one_lane,
}


@dataclass(frozen=True)
class Row:
    base: str
    temperature: float
    offset: float
    edits: tuple[str, ...]
    order: str
    seed: int

    def values(self, width: int, ranks: Sequence[int]) -> Values:
        """`ranks` are where selections will end. Unless it has NaN, the row has a finite value."""
        rng = np.random.default_rng(self.seed)
        if width == 0:
            return np.empty(0, np.float32)
        with np.errstate(all="ignore"):
            if self.base in _SMOOTH:
                made = _SMOOTH[self.base](rng, width) / self.temperature + self.offset
            else:
                made = _EXACT[self.base](rng, width)
            ranked = made.astype(np.float32)
            for edit in sorted(self.edits, key=lambda name: name in ("+inf", "NaN")):
                ranked = -np.sort(-ranked)
                _EDITS[edit](rng, ranked, min(max(int(pick(rng, ranks)), 1), width))
                if edit not in ("+inf", "NaN"):
                    ranked = np.minimum(ranked, FLOAT.max)
                    ranked[0] = ranked[0] if ranked.max() > -np.inf else 0
        values = np.empty_like(ranked)
        values[_ORDERS[self.order](rng, width)] = -np.sort(-ranked)
        # Sorting gives every NaN one sign, and a radix key puts the two at opposite ends.
        values[np.isnan(values)] = pick(rng, (np.nan, -np.nan))
        return values


# Past where exp overflows and underflows, and past the range of fp16.
_OFFSETS = (*[0] * 10, -20, 30, 100, -100, -300, 1e3, -1e4, 7e4, -7e4)


def draw_row(
    rng: Generator,
    edits: Sequence[str],
    offsets: Sequence[float] = _OFFSETS,
    any_magnitude: bool = True,
    smooth: bool = False,
) -> Row:
    exact = [base for base in _EXACT if not smooth and (any_magnitude or base != "any magnitude")]
    bases = ("normal", "normal", "language model", "language model", "peaked", *_SMOOTH, *exact)
    row = Row(
        base=choose(rng, "values", bases),
        temperature=pick(rng, (1, 1, 1, 0.7, 0.3, 0.1, 0.01, 2, 10, 1000)),
        offset=pick(rng, offsets),
        edits=tuple(choose(rng, "values", edits) for _ in some(rng, 2, fewest=0)),
        order=choose(
            rng, "order", (*_ORDERS, "shuffled", "winners at the ends", "winners in one lane")
        ),
        seed=int(rng.integers(2**30)),
    )
    if row.offset and row.base in _SMOOTH:
        note("values", "offset")
    return row


def assignment(rng: Generator, distinct: int, count: int) -> torch.Tensor:
    """Which of the distinct rows stands in each of `count` places: each once, then at random.

    Or else all are alike but the last few, for a kernel that takes the first rows for all.
    """
    rest = rng.integers(distinct, size=max(count - distinct, 0))
    if len(rest) and rng.random() < 0.2:
        return torch.from_numpy(np.concatenate([rest * 0, np.arange(distinct)]))
    return torch.from_numpy(np.concatenate([np.arange(distinct), rest])[:count])


def batch(distinct: Sequence[Values], which: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Later rows are rotated, so that a kernel which mixes up two rows is seen to."""
    stacked = torch.from_numpy(np.stack(distinct)).to(device)
    if len(which) <= len(distinct):
        return stacked[: len(which)]
    return rotated(stacked, which, (torch.arange(len(which)) - len(distinct) + 1).clamp(min=0))
