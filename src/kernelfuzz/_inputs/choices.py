"""Seeded random choices. Those that name a kind of input are noted, for a run's coverage."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

import numpy as np
from numpy.random import Generator

T = TypeVar("T")
_noted: ContextVar[set[str] | None] = ContextVar("noted", default=None)


def generator(key: str) -> Generator:
    """The same key gives the same numbers in every process and on every machine."""
    return np.random.default_rng(int.from_bytes(hashlib.sha256(key.encode()).digest()[:16]))


def pick(rng: Generator, choices: Sequence[T]) -> T:
    return choices[int(rng.integers(len(choices)))]


def some(rng: Generator, most: int, fewest: int = 1) -> range:
    """For drawing a list of any length from `fewest` to `most`."""
    return range(int(rng.integers(fewest, max(most, fewest) + 1)))


def choose(rng: Generator, group: str, names: Iterable[str]) -> str:
    """Pick one, and note it."""
    name = pick(rng, list(names))
    note(group, name)
    return name


def note(group: str, name: object) -> None:
    if (noted := _noted.get()) is not None:
        noted.add(f"{group}: {name}")


@contextmanager
def noting() -> Iterator[set[str]]:
    noted: set[str] = set()
    token = _noted.set(noted)
    try:
        yield noted
    finally:
        _noted.reset(token)
