"""Finds the memory that two programs of a launch touch, where at least one of them writes.

A launch without such a conflict gives the same answer in any order. One that has a conflict may
still be right, so it is only a reason to try other schedules.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Addresses = NDArray[np.int64]
Program = tuple[int, int, int]

READS, WRITES, UPDATES = "reads", "writes", "atomically updates"
_MOST_KEPT = 2**23  # addresses. What a launch touches after so many goes unexamined
_SMALL_TILE = 64


class Access(NamedTuple):
    """One load, store or atomic."""

    program: Program
    number: int  # among those of its program
    verb: str
    place: str
    low: int
    high: int  # the last byte
    width: int
    addresses: Addresses | None  # None if they leave no gap
    values: np.ndarray | None = None  # of a store


@dataclass(frozen=True)
class Conflict:
    address: int
    first: Access  # in the grid's order
    second: Access
    only_stores: bool  # the launch does nothing else at this address


@dataclass
class AccessLog:
    """Of one launch, whose programs run one after another."""

    accesses: list[Access] = field(default_factory=list)
    kept: int = 0

    def add(self, access: Access) -> None:
        assert access.addresses is not None
        size = access.addresses.size
        dense = size > _SMALL_TILE and size * access.width == access.high + 1 - access.low
        if dense and access.verb == READS:
            access, size = access._replace(addresses=None), 0
        self.kept += size
        if self.kept <= _MOST_KEPT:
            self.accesses.append(access)

    def conflicts(self) -> list[Conflict]:
        """The first and the last for each pair of source lines."""
        return list(_by_element(suspects)) if (suspects := _by_extent(self.accesses)) else []


def _by_extent(accesses: Sequence[Access]) -> list[Access]:
    """Those that may conflict, to judge by their ends alone. This clears most launches."""
    writing = np.array([one.verb != READS for one in accesses], bool)
    if not writing.any():
        return []
    low, high = np.array([one.low for one in accesses]), np.array([one.high for one in accesses])
    program = _program_numbers(accesses)
    # Writes that overlap make up a region, which one program owns, or else none (-1).
    writes = np.flatnonzero(writing)[np.argsort(low[writing])]
    reach = np.maximum.accumulate(high[writes])
    starts = np.flatnonzero(np.r_[True, low[writes][1:] > reach[:-1]])
    least, most = (f.reduceat(program[writes], starts) for f in (np.minimum, np.maximum))
    owner = np.where(least == most, least, -1)
    changes = np.cumsum(np.r_[0, owner[1:] != owner[:-1]])

    first = np.searchsorted(np.maximum.reduceat(high[writes], starts), low)
    last = np.searchsorted(low[writes][starts], high, "right") - 1
    touching = np.flatnonzero(first <= last)
    first, last = first[touching], last[touching]
    foreign = (owner[first] != program[touching]) | (changes[first] != changes[last])
    marks = np.zeros(len(starts) + 1, np.int64)
    np.add.at(marks, first[foreign], 1)
    np.add.at(marks, last[foreign] + 1, -1)
    contested = np.r_[0, np.cumsum(np.cumsum(marks) > 0)]  # how many regions are, before each
    return [accesses[i] for i in touching[contested[last + 1] > contested[first]]]


def _program_numbers(accesses: Sequence[Access]) -> NDArray[np.int64]:
    programs = np.array([one.program for one in accesses])
    return np.cumsum(np.r_[0, (programs[1:] != programs[:-1]).any(1)])


def _by_element(accesses: Sequence[Access]) -> Iterator[Conflict]:
    address, access, value = _elements(accesses)
    if not (repeated := address[1:] == address[:-1]).any():
        return
    program = _program_numbers(accesses)[access]
    stores = np.array([one.verb == WRITES for one in accesses])[access]
    reads = np.array([one.verb == READS for one in accesses])[access]
    starts, group = np.flatnonzero(np.r_[True, ~repeated]), np.cumsum(np.r_[0, ~repeated])
    position = np.arange(len(address))
    writes = np.where(reads, -1, position)
    last_write = np.maximum.reduceat(writes, starts)[group]
    earlier_write = np.r_[-1, np.maximum.accumulate(writes)[:-1]]

    # Stores that all write one value to an address may land in any order.
    differs = ~reads & (~stores | (value != value[last_write]))
    matters = reads | np.logical_or.reduceat(differs, starts)[group]
    after = matters & (earlier_write >= starts[group]) & (program[earlier_write] != program)
    plain = matters & (reads | stores)
    before = plain & (last_write > position) & (program[last_write] != program)
    first = np.r_[earlier_write[after], position[before]]
    second = np.r_[position[after], last_write[before]]

    lines = np.unique([one.place + one.verb for one in accesses], return_inverse=True)[1]
    pairs = lines[access[first]] * len(accesses) + lines[access[second]]
    only_stores = np.logical_and.reduceat(stores, starts)
    for pair in np.unique(pairs):
        for chosen in np.unique(np.flatnonzero(pairs == pair)[[0, -1]]):
            one, other = first[chosen], second[chosen]
            both = accesses[access[one]], accesses[access[other]]
            yield Conflict(int(address[one]), *both, bool(only_stores[group[one]]))


def _elements(accesses: Sequence[Access]) -> tuple[Addresses, NDArray[np.int64], np.ndarray]:
    """The address, access and stored bits of each lane, sorted by address and then by time."""
    unit = min(one.width for one in accesses)  # a buffer may be viewed in several dtypes
    bits = np.dtype(f"u{unit}")
    addresses, values, total = [], [], 0
    for one in accesses:
        if one.addresses is None:
            lanes = np.arange(one.low, one.high + 1, unit)
        else:
            lanes = (one.addresses[:, None] + np.arange(0, one.width, unit)).ravel()
        addresses.append(lanes)
        values.append(np.zeros(lanes.size, bits) if one.values is None else one.values.view(bits))
        if (total := total + lanes.size) > _MOST_KEPT:
            break
    address = np.concatenate(addresses)
    access = np.repeat(np.arange(len(addresses)), [lanes.size for lanes in addresses])
    order = np.argsort(address, kind="stable")
    return address[order], access[order], np.concatenate(values)[order]
