"""A router's logits and correction biases."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from hypothesis import strategies as st
from numpy.random import Generator

from kernelfuzz._inputs.rows import LOGIT_EDITS, SEEDS, Row, Values, assignment, batch, pick, rows

# Where a sigmoid saturates, loses its digits to a sum with 1, and underflows.
_OFFSETS = (*[0] * 8, -3, -6, -12, -30, -95, -200, -200, 8, 20, 100)

# Each gives [groups, size], or what broadcasts to it.
_BIASES: dict[str, Callable[[Generator, tuple[int, int]], np.ndarray]] = {
    "zero": lambda rng, shape: np.zeros(1),
    "small": lambda rng, shape: rng.normal(0, pick(rng, (0.01, 0.1, 0.3)), shape),
    "negative": lambda rng, shape: -pick(rng, (1, 2, 50)) - rng.random(shape) * pick(rng, (0, 0.5)),
    "large and close": lambda rng, shape: (
        pick(rng, (8, 100, 1000, -1000)) + rng.random(shape) * pick(rng, (0.01, 0.2))
    ),
    "dominant": lambda rng, shape: rng.normal(0, 10, shape),
    "few levels": lambda rng, shape: rng.integers(-1, 2, shape) / 2,
    "one for each group": lambda rng, shape: rng.integers(-2, 2, (shape[0], 1)) / 4,
    "alike in all groups": lambda rng, shape: rng.normal(0, 0.2, shape[1]),
}


def _tie_groups(rng: Generator, groups: Values) -> None:
    groups[rng.random(len(groups)) < 0.6] = groups[groups.max(1).argmax()]


def _tie_inside(rng: Generator, groups: Values) -> None:
    """Some groups hold their best value twice."""
    tied = rng.random(len(groups)) < 0.5
    neighbour = (groups.argmax(1) + 1) % groups.shape[1]
    groups[tied, neighbour[tied]] = groups.max(1)[tied]


def _lone_stars(rng: Generator, groups: Values) -> None:
    """The best experts stand alone in their groups, which therefore lose."""
    lonely = groups.max(1) >= np.median(groups.max(1))
    groups[lonely[:, None] & (groups < groups.max(1, keepdims=True))] -= 6


_GROUP_EDITS: dict[str, Callable[[Generator, Values], None]] = {
    "as they come": lambda rng, groups: None,
    "tied": _tie_groups,
    "ties inside": _tie_inside,
    "lone stars": _lone_stars,
}


@dataclass(frozen=True)
class Experts:
    rows: list[Row]
    grouping: str
    biases: str
    seed: int

    def logits(
        self, shape: tuple[int, int], k: int, groups: int, dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        rng, limit = np.random.default_rng(self.seed), torch.finfo(dtype).max
        distinct = [row.values(shape[1], (k,)) for row in self.rows]
        for values in distinct:
            with np.errstate(all="ignore"):
                _GROUP_EDITS[self.grouping](rng, values.reshape(groups, -1))
            np.clip(values, -limit, limit, out=values, where=np.isfinite(values))
        return batch(distinct, assignment(len(distinct), shape[0], self.seed), device).to(dtype)

    def bias(self, experts: int, groups: int) -> torch.Tensor:
        shape = (groups, experts // groups)
        drawn = _BIASES[self.biases](np.random.default_rng([self.seed, 1]), shape)
        return torch.from_numpy(drawn + np.zeros(shape)).float().flatten()

    def families(self, biased: bool, grouped: bool) -> Iterator[str]:
        for row in self.rows:
            yield from row.families()
        yield from [f"biases: {self.biases}"] * biased + [f"grouping: {self.grouping}"] * grouped


def experts(tokens: int, grouped: bool, nan_rows: bool) -> st.SearchStrategy[Experts]:
    row = rows((*LOGIT_EDITS, *["NaN"] * nan_rows), offsets=_OFFSETS, any_magnitude=False)
    return st.builds(
        Experts,
        st.lists(row, min_size=1, max_size=min(max(tokens, 1), 6)),
        st.sampled_from(list(_GROUP_EDITS)[: None if grouped else 1]),
        st.sampled_from(("zero", "small", "negative", *_BIASES)),
        SEEDS,
    )
