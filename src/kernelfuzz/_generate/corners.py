"""When the costly shapes have their turns, and which of them reach past 32-bit offsets."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from hypothesis import strategies as st

from kernelfuzz._case import MOST_ROWS
from kernelfuzz._contract import Contract
from kernelfuzz._operation import Corner, Shape

_ENDLESS = 2**62
# Groups from one deep study to the next, which share the time about evenly. It is prime, so that
# shards take turns.
_STUDY_EVERY = 11
# Elements before a vast case's rows: past an unsigned offset, past one in bytes of fp32 for a
# target that cannot afford that, and past a signed one.
_VAST = (2**32, 2**30, 2**32, 2**31)
_VAST_EVERY = 307  # groups
_LONG = (131072, 151936, 163840)


def with_values(
    shapes: st.SearchStrategy[Shape], **values: st.SearchStrategy[Any]
) -> st.SearchStrategy[Shape]:
    return st.builds(lambda shape, **drawn: {**shape, **drawn}, shapes, **values)


def in_turn(studies: Sequence[st.SearchStrategy[Shape]]) -> Iterator[Corner]:
    cycle = _STUDY_EVERY * len(studies)
    for first, shapes in zip(itertools.count(_STUDY_EVERY - 1, _STUDY_EVERY), studies):
        yield Corner(range(first, _ENDLESS, cycle), shapes)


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
            turns = range(15 + 8 * number, _ENDLESS, _VAST_EVERY)
            yield Corner(turns, with_values(shapes, **sizes), preceded)
