"""Groups of cases in which some sizes or strides are set, and the rest stays cheap."""

import hashlib
import itertools
import random
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import replace

from kernelfuzz._core import axes
from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.layout import rows_before
from kernelfuzz._core.operation import Shape
from kernelfuzz._engine.execute.messages import BRIEF
from kernelfuzz._engine.search import stream
from kernelfuzz._engine.search.budget import Shard
from kernelfuzz._engine.search.limits import Limits
from kernelfuzz._engine.search.stream import CaseSpec, Pace
from kernelfuzz._inputs.choices import generator, pick
from kernelfuzz._inputs.layouts import huge_strides
from kernelfuzz._inputs.shapes import draw_with
from kernelfuzz._inputs.sizes import MODEL_WIDTHS

_SMALL = (1, 2, 2, 3, 4, 5)
_NARROW_INTEGERS = (2**8, 2**15, 2**16)  # where an index of 8 or 16 bits wraps
_PAST_THE_TILE = range(1, 100, 2)
_STRIDES_EVERY = 12  # groups


def forced_group(
    limits: Limits, forced: Mapping[str, int], kept: Shape, name: str, pace: Pace, cheap_at: Pace
) -> list[CaseSpec]:
    """What is `kept` gives way, if the shape would cost more than `cheap_at` allows."""
    if not forced:
        return []
    op, contract, rng = limits.op, limits.contract, generator(name)
    given = {**kept, **forced}
    free = [axis for axis in limits.drawn if axis not in forced]
    while True:
        try:
            shape = draw_with(op, contract, rng, given)
        except SetupError:  # the sizes do not go together
            return []
        large = [axis for axis in free if (shape.get(axis) or 0) > 1]
        if not large or stream.cost(op, shape, op.work(shape), cheap_at) <= cheap_at.allowance:
            break
        free.remove(axis := max(large, key=lambda axis: shape[axis] * rng.random()))
        small = limits.fitted(axis, max(pick(rng, _SMALL), limits.of[axis].sizes[0]), upwards=True)
        given |= {axis: small} if small else {}
    if any(shape.get(axis) != size for axis, size in forced.items()):
        return []
    # The shape may depend on the target, and one key must never name two inputs.
    name += "-" + hashlib.sha256(repr(shape).encode()).hexdigest()[:6]
    return stream.group_of(op, contract, shape, name, rng, pace, forced)


def long_groups(
    limits: Limits, seed: int, pace: Callable[[], Pace], shard: Shard
) -> Iterator[list[CaseSpec]]:
    """Each axis in turn crosses what a narrow integer holds, or is as wide as in a model."""
    innermost = axes.variables_of(label for one in limits.op.tensors for label in one.axes[-1:])
    aims: list[tuple[str, tuple[int, ...]]] = []
    for axis, limit in limits.of.items():
        if limit.is_open and axis in limits.drawn:
            edges = (edge for edge in _NARROW_INTEGERS if edge > 2**8 or limit.usual <= edge)
            aims += [(axis, tuple(edge + rest for rest in _PAST_THE_TILE)) for edge in edges]
            aims += [(axis, MODEL_WIDTHS)] * (axis in innermost)
    if not aims:
        yield from itertools.repeat([])
    random.Random(f"{seed}/long").shuffle(aims)
    for turn in stream.turns(shard):
        name, (axis, sizes) = f"{seed}/long{turn}", aims[turn % len(aims)]
        if size := limits.fitted(axis, random.Random(name).choice(sizes), upwards=True):
            # What is cheap on the slowest device is cheap on all, so all get the same cases.
            yield forced_group(limits, {axis: size}, {}, name, pace(), stream.INTERPRETER)
        else:
            yield []


def with_huge_strides(
    limits: Limits, groups: Iterable[list[CaseSpec]]
) -> Generator[list[CaseSpec], None, None]:
    """Now and then a shape comes again, with all offsets past 32 bits.

    If an operation has many tensors, chance alone would seldom give each of them such a stride.
    """
    since = 0
    for group in groups:
        yield group
        since += 1
        if since < _STRIDES_EVERY or not group or not group[0].layouts:
            continue
        spec = group[0]
        layouts = huge_strides(limits.op, spec.shape, limits.contract)
        if layouts and not (spec.forced or rows_before(spec.layouts)):
            since = 0
            key = f"{spec.group}-strides/0"
            yield [replace(spec, key=key, layouts=layouts, effort=BRIEF, affordable=1)]
