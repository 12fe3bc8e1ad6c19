"""Indices, lengths, offsets and block tables, made from their roles."""

import math

import numpy as np
from numpy.random import Generator

from kernelfuzz._core.argument import Argument
from kernelfuzz._core.axes import Sizes, value_of
from kernelfuzz._core.case import Args
from kernelfuzz._core.roles import BlockTable, Index, Lengths, Offsets
from kernelfuzz._inputs.choices import choose, pick
from kernelfuzz._inputs.windows import whole_tiles


def from_role(
    rng: Generator, argument: Argument, shape: list[int], known: Sizes, made: Args
) -> np.ndarray:
    """`made` holds the arguments that its role refers to."""
    name, count = argument.name, math.prod(shape)
    match argument.role:
        case Index(into) as role:
            values = _indices(rng, name, role, count, known[into])
        case Lengths(within):
            values = lengths(rng, name, count, known[within])
        case Offsets(into) if argument.is_cumulative:
            inner = np.sort(lengths(rng, name, count - 1, known[into]))
            values = np.concatenate([[0], inner[1:], [known[into]] * (count > 1)])
        case Offsets(into, after=after):
            starts = np.asarray(made[after]).flatten() if after else 0
            values = np.minimum(starts + lengths(rng, name, count, known[into]), known[into])
        case BlockTable(into, lengths=counts, block=block):
            starts = np.arange(shape[-1]) * value_of(block, known)
            values = _table(rng, name, starts < np.asarray(made[counts])[..., None], known[into])
    return np.asarray(values).reshape(shape)


def _indices(rng: Generator, name: str, role: Index, count: int, size: int) -> np.ndarray:
    """They favour the far end of the axis, where a 32-bit offset wraps first."""
    kinds = ["shuffled", "shuffled", "in order", "the last ones", "the last ones"]
    kind = choose(rng, name, kinds + ["all the same", "any"] * (not role.distinct))
    if kind == "in order":
        positions = np.arange(size)
    elif kind == "the last ones":
        positions = size - 1 - rng.permutation(min(count, size))
    elif kind == "shuffled":
        positions = rng.permutation(size)
    else:
        positions = rng.integers(max(size, 1), size=1 if kind == "all the same" else count)
    values = np.resize(positions, count)
    if role.skip is not None:
        values[rng.random(count) < pick(rng, (0, 0, 0.1, 0.5, 1))] = role.skip
        values[size if role.distinct or not size else count :] = role.skip
    return values


def lengths(rng: Generator, name: str, count: int, most: int) -> np.ndarray:
    choices = {
        "any": int(most ** (rng.random() ** 0.3)),
        "full": most,
        "tiles": whole_tiles(rng, most),
        "1": 1,
        "0": 0,
    }
    few = [choices[choose(rng, name, ("any", "full", "tiles", *choices))] for _ in range(3)]
    drawn = np.where(rng.random(count) < 1 / 4, rng.integers(most + 1, size=count), 0)
    return np.asarray(np.where(drawn, drawn, rng.choice(few, count)).clip(0, most))


def _table(rng: Generator, name: str, live: np.ndarray, blocks: int) -> np.ndarray:
    """Unused entries name a block that is in no sequence, if there are two. Sequences that need
    more blocks than there are share them."""
    kind = choose(rng, name, ("in order", "shuffled", "shuffled", "the last ones"))
    ids = rng.permutation(blocks) if kind == "shuffled" else np.arange(blocks)
    ids = ids[::-1] if kind == "the last ones" else ids
    table = np.full(live.shape, ids[-1] if blocks else 0)
    table[live] = np.resize(ids[: max(blocks - 1, 1)], live.sum())
    return table
