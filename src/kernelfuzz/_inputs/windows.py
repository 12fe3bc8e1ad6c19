"""Each row's window [ks, ke), as prefill and decode make them and as they could."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from hypothesis import strategies as st

from kernelfuzz._inputs.rows import SEEDS, assignment, pick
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


@dataclass(frozen=True)
class Windows:
    pattern: str
    lengths: list[str]
    negative: bool  # short sequences may end before they start
    seed: int

    def expand(self, rows: int, width: int, k: int) -> Bounds:
        rng = np.random.default_rng(self.seed)
        lengths = [min(max(_length(rng, rule, width, k), 0), width) for rule in self.lengths]
        which, place = assignment(len(lengths), rows, self.seed).numpy(), np.arange(rows)
        short_by = np.zeros(rows, int)
        if self.pattern in ("causal", "decode"):
            # A request's rows follow one another, each with one key more.
            group = (
                pick(rng, (1, 2, 3, 4) if self.pattern == "decode" else (rows, rows // 2, 7)) or 1
            )
            which, short_by = which[place // group], group - 1 - place % group
            place = place // group
        length = np.array(lengths, int)[which]
        if self.negative:  # a padded slot has length 0, less the tokens that are still to come
            short_by = short_by + (length == 0) * rng.integers(4, size=rows)
        ks = np.zeros(rows, int)
        if self.pattern not in _FROM_ZERO:
            room = width - length
            starts = np.stack(
                [rng.integers(room + 1), np.minimum(rng.integers(9, size=rows), room), room]
            )
            ks = starts[rng.integers(3, size=rows), np.arange(rows)]
            ks = ks[np.searchsorted(place, place)]
        ke = ks + (length - short_by).clip(min=-4 if self.negative else 0)
        first, stop = torch.from_numpy(ks).int(), torch.from_numpy(ke).int()
        return Bounds(first, stop, torch.from_numpy(which), lengths)

    def families(self) -> Iterator[str]:
        yield f"windows: {self.pattern}"
        yield from (f"length: {rule}" for rule in self.lengths)


def whole_tiles(rng: np.random.Generator, most: int) -> int:
    """A multiple of a power of two, or just beside one. It serves all smaller tiles too."""
    tile = 1 << max(most.bit_length() - pick(rng, (1, 1, 2, 3)), 0)
    return tile * int(rng.integers(1, max(most // tile, 1) + 1)) + pick(rng, (-1, 0, 0, 1, 1, 2))


def _length(rng: np.random.Generator, rule: str, width: int, k: int) -> int:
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


def windows(contract: WindowContract, distinct: int) -> st.SearchStrategy[Windows]:
    return st.builds(
        Windows,
        st.sampled_from(_FROM_ZERO if contract.starts == "zero" else _PATTERNS),
        st.lists(st.sampled_from(_LENGTHS), min_size=distinct, max_size=distinct),
        st.booleans() if contract.negative_lengths else st.just(False),
        SEEDS,
    )


@st.composite
def top_k(draw: st.DrawFn, contract: WindowContract, width: int) -> int:
    """Mostly less than the width, so that there is something to select."""
    usual = (1, 2, 3, 5, 8, 16, 33, 64, 128, 256, 512, 512, 1024, 1025, 2048, 2048, 2048, 3000)
    fitting = [k for k in usual if k < width] or [1]
    k = draw(st.sampled_from(draw(st.sampled_from((fitting, fitting[-6:], fitting[-6:], usual)))))
    return contract.nearest("k", k)
