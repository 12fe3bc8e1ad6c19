"""When the costly shapes have their turns, and which of them reach past 32-bit offsets."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from hypothesis import strategies as st

from kernelfuzz._core.case import MOST_ROWS
from kernelfuzz._core.contract import Contract
from kernelfuzz._core.operation import Corner, Shape
from kernelfuzz._inputs.sizes import size

_ENDLESS = 2**62
# Groups from one deep study to the next, which share the time about evenly. It is prime, so that
# shards take turns.
_STUDY_EVERY = 11
# Elements before a vast case's rows: past an unsigned offset, past one in bytes of fp32 for a
# target that cannot afford that, and past a signed one.
_VAST = (2**32, 2**30, 2**32, 2**31)
_VAST_EVERY = 307  # groups
_TALL_EVERY = 89  # groups
_LONG = (131072, 151936, 163840)


def _with_values(
    shapes: st.SearchStrategy[Shape], **values: st.SearchStrategy[Any]
) -> st.SearchStrategy[Shape]:
    return st.builds(lambda shape, **drawn: {**shape, **drawn}, shapes, **values)


def study(
    shapes: st.SearchStrategy[Shape],
    contract: Contract,
    name: str,
    sizes: Mapping[str, Sequence[int]],
    effort: float = math.inf,
) -> Corner:
    """Its shapes have `name` under "study". It gets its turns from `in_turn`."""
    drawn = {axis: size(contract, axis, choices) for axis, choices in sizes.items()}
    return Corner(range(0), _with_values(shapes, study=st.just(name), **drawn), effort)


def in_turn(*studies: Corner) -> Iterator[Corner]:
    for number, corner in enumerate(studies, 1):
        turns = range(number * _STUDY_EVERY - 1, _ENDLESS, _STUDY_EVERY * len(studies))
        yield replace(corner, turns=turns)


def tall(shapes: st.SearchStrategy[Shape], contract: Contract, rows: str) -> Iterator[Corner]:
    """A CPU takes large shapes only now and then, so many rows would come with few columns only."""
    sizes = {rows: st.just(contract.nearest(rows, 2**16 + 1))}
    yield Corner(range(_TALL_EVERY // 2, _ENDLESS, _TALL_EVERY), _with_values(shapes, **sizes))


def vast(
    shapes: st.SearchStrategy[Shape], contract: Contract, rows: str, long: str
) -> Iterator[Corner]:
    """`long` is the axis along which a row of an input or of the output is long."""
    few, lengths = contract.nearest(rows, 3), {contract.nearest(long, n) for n in _LONG}
    for number, elements in enumerate(_VAST if "vast" in contract.layouts else ()):

        def preceded(shape: Shape, elements: int = elements) -> int:
            return contract.nearest(rows, elements // max(shape[long], 1) + 1 + few) - few

        fillers = {length: preceded({long: length}) for length in lengths}
        if all(elements <= n * length and n + few <= MOST_ROWS for length, n in fillers.items()):
            sizes = {rows: st.just(few), long: st.sampled_from(sorted(lengths))}
            turns = range(11 + 3 * number, _ENDLESS, _VAST_EVERY)
            yield Corner(turns, _with_values(shapes, **sizes), preceded=preceded)
