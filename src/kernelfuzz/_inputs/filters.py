"""Logits with their k and p, for the operations that mask and sample."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.random import Generator

from kernelfuzz._core.operation import Shape
from kernelfuzz._inputs.choices import choose, pick
from kernelfuzz._inputs.rows import LOGIT_EDITS, Row, Values, assignment, batch, draw_row

_K_RULES = ("1", "2", "usual", "usual", "any", "any", "V-1", "V", "V", "about the finite count")
_FIXED_P = {"0": 0.0, "tiny": 1e-7, "1": 1.0, "just under 1": 1 - 2**-24}
# Most lie in the middle of a token's mass, where only one answer is right.
_P_RULES = (*["inside a token"] * 6, *["usual"] * 4, "beside a prefix sum", "1", *_FIXED_P)
# A row this wide takes milliseconds, for most of which NumPy lets other threads run.
_WIDE, _THREADS = 2**16, 3


@dataclass(frozen=True)
class FilteredRow:
    row: Row
    k: str
    p: str

    def expand(self, width: int, has_k: bool) -> tuple[Values, int, float]:
        rng = np.random.default_rng([self.row.seed, 1])
        k = _any_rank(rng, width)
        if self.k == "few":
            k = int(rng.integers(2, 9))
        if self.k == "usual":
            k = pick(rng, (3, 5, 10, 20, 40, 50, 64, 100, 128, 256, 1000, 1024, 2048))
        k = {"1": 1, "2": 2, "V-1": width - 1, "V": width}.get(self.k, k) if has_k else width
        k = min(max(k, 1), width)
        nucleus = _any_rank(rng, k)
        values = self.row.values(width, (k, nucleus) if k < width else (nucleus,))
        if self.k == "about the finite count" and has_k:
            k = int(np.clip(np.isfinite(values).sum() + rng.integers(-1, 2), 1, width))
        if self.p in _FIXED_P:
            return values, k, _FIXED_P[self.p]
        if self.p == "usual" or np.isnan(values).any():
            return values, k, pick(rng, (0.1, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99, 0.999))
        mass = prefix_mass(values, k)
        # Past this the tokens are lighter than the band, and p would be 1 in all but name.
        nucleus = min(nucleus, 1 + int(np.searchsorted(mass[1:], 0.9995)))
        if self.p == "inside a token":
            part = pick(rng, (0.5, 0.5, 0.1, 0.9))
            return values, k, float(mass[nucleus - 1] * (1 - part) + mass[nucleus] * part)
        beside = mass[nucleus] + pick(rng, (0, 2**-24, -(2**-24), 3e-4, -3e-4))
        return values, k, float(np.clip(beside, 0, 1))


def _any_rank(rng: np.random.Generator, count: int) -> int:
    """Mostly every order of magnitude is as likely as the next, and sometimes every rank."""
    chance = rng.random()
    return min(int(1 + chance * count if rng.random() < 0.3 else (count + 1) ** chance), count)


def prefix_mass(values: Values, k: int) -> np.ndarray:
    """The share of the best 0, 1, ... k tokens in the mass of the best k."""
    ranked = -np.sort(-values)[:k].astype(np.float64)
    mass = np.cumsum(np.exp(ranked - ranked[0]))
    return np.concatenate([[0], mass / mass[-1]])


def filtered_row(rng: Generator, nan_rows: bool) -> FilteredRow:
    row = draw_row(rng, (*LOGIT_EDITS, *["NaN"] * 3 * nan_rows))
    k, p = choose(rng, "k", _K_RULES), choose(rng, "p", _P_RULES)
    # Only faint tokens tell a filter that is off from one that keeps nearly all.
    return FilteredRow(replace(row, edits=("fading",)) if p == "1" and not row.edits else row, k, p)


def filter_args(
    rng: Generator, rows: Sequence[FilteredRow], shape: Shape, device: torch.device
) -> dict[str, Any]:
    values, k, p = zip(*_expanded(rows, shape["V"], bool(shape["k"])), strict=True)
    which = assignment(rng, len(values), shape["B"])
    return {
        "logits": as_dtype(batch(values, which, device), shape["logits.dtype"]),
        "k": torch.tensor(k)[which],
        "p": torch.tensor(p, dtype=torch.float32)[which],
    }


def _expanded(
    rows: Sequence[FilteredRow], width: int, has_k: bool
) -> list[tuple[Values, int, float]]:
    if width < _WIDE or len(rows) == 1:
        return [row.expand(width, has_k) for row in rows]
    with ThreadPoolExecutor(min(len(rows), _THREADS)) as pool:
        return list(pool.map(lambda row: row.expand(width, has_k), rows))


def with_unfiltered_rows(rng: Generator, args: dict[str, Any], distinct: int) -> dict[str, Any]:
    """In half of the batches, each filter is off in a third of the rows that repeat another.

    A server's batch mixes such requests. A persistent kernel then skips rows between those that it
    filters, and may skip the clearing of its scratch memory with them.
    """
    rows, width = args["logits"].shape
    if rows <= distinct or rng.random() < 1 / 2:
        return args
    off = torch.from_numpy(rng.random((2, rows)) < 1 / 3) & (torch.arange(rows) >= distinct)
    return args | {"k": args["k"].masked_fill(off[0], width), "p": args["p"].masked_fill(off[1], 1)}


def as_dtype(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Round, but keep finite values finite."""
    if dtype == values.dtype:
        return values
    limit = torch.finfo(dtype).max
    return torch.where(values.isfinite(), values.clamp(-limit, limit), values).to(dtype)
