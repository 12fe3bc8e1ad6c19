"""Rows on which a sampler's fault shows in the fewest draws, by the kind of fault."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from numpy.random import Generator

from kernelfuzz._core.contract import Contract
from kernelfuzz._core.operation import Shape
from kernelfuzz._inputs.choices import choose, pick
from kernelfuzz._inputs.filters import FilteredRow
from kernelfuzz._inputs.rows import FAINT_BITS, Row
from kernelfuzz._inputs.shapes import EFFORT
from kernelfuzz._inputs.sizes import size

# Widths. Narrow rows give the most draws for their time; the others take a block several passes,
# the last of them ragged, and give the most noise that is drawn for each token.
NARROW, MODEST, RAGGED = (9, 10, 11, 12), (16, 50, 100, 257, 1000), (4097, 4099, 4200)
# A rare draw may need a row whose sum rounds a certain way, so a narrow case has many rows. Its
# copies double, and this many come near to the largest batch.
UNLIKE_ROWS = 31
# To be given as uniforms. A generator gives each end once in 2^24 draws. fp32 holds these too.
UNIFORMS = (0, 0, 2**-24, 0.25, 0.5, 1 - 2**-23, 1 - 2**-24, 1 - 2**-24)

# Shapes from one long distribution test to the next, which share the time about evenly with the
# other cases. It is prime, so that shards take turns.
_EVERY = 11


@dataclass(frozen=True)
class LongTest:
    aim: str
    sizes: Mapping[str, Sequence[int]]
    effort: float = math.inf


def in_turn(
    rng: Generator, shape: Shape, contract: Contract, turn: int | None, tests: Sequence[LongTest]
) -> Shape:
    """The shape of the long test whose turn it is, with its aim under "test"; else this one."""
    if turn is None or turn % _EVERY != _EVERY - 1:
        return shape
    test = tests[turn // _EVERY % len(tests)]
    sizes = {axis: size(rng, contract, axis, choices) for axis, choices in test.sizes.items()}
    return {**shape, **sizes, "test": test.aim, EFFORT: test.effort}


def _row(
    rng: Generator,
    bases: Sequence[str],
    orders: Sequence[str],
    temperatures: Sequence[float] = (1, 1, 2),
    edits: tuple[str, ...] = (),
) -> Row:
    base, order = choose(rng, "values", bases), choose(rng, "order", orders)
    return Row(base, pick(rng, temperatures), 0, edits, order, int(rng.integers(2**30)))


def decisive(rng: Generator) -> Row:
    """For a bias: no token is sure, the last survivor is heavy, and outer columns often count."""
    bases = ("normal", "uniform", "language model", "long thin tail", "all equal", "few leaders")
    orders = ("descending", "shuffled", "winners at the ends", "winners at the ends")
    return _row(rng, (*bases, "few leaders"), orders)


def trapped(rng: Generator) -> Row:
    """For a rare draw, such as a uniform of 0 or 1: wherever it lands, that token is forbidden."""
    return _row(rng, ("normal", "uniform"), ("losers at the ends",), edits=("few are left",))


def flat(rng: Generator) -> Row:
    """For an absolute error in each probability, which adds up over tokens that all matter."""
    return _row(rng, ("uniform", "all equal"), ("shuffled",))


def faint_bits(noise_bits: int) -> int:
    """Noise of n bits starves most plainly the tokens of 2^-(n + 2).

    This aims at fp32's 24 if the contract promises clearly more, and else at 16.
    """
    return 26 if noise_bits >= 30 else 18


def faint(rng: Generator, noise_bits: int) -> Row:
    return _row(rng, ("faint tail",), ("shuffled",), (FAINT_BITS / faint_bits(noise_bits),))


def filtered(rng: Generator, row: Row) -> FilteredRow:
    k = choose(rng, "k", ("few", "few", "usual", "V", "V"))
    return FilteredRow(row, k, choose(rng, "p", ("inside a token", "usual", "1")))
