"""Aims sizes at both sides of the integers that the target compares them with.

A trace has only the two numbers of a comparison. The axis behind a number is the one that it has
equalled in every case, or else one that it grows with.
"""

import math
import random
import statistics
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from kernelfuzz._core.operation import Shape
from kernelfuzz._core.trace import Site, Trace
from kernelfuzz._engine.search.limits import Limits
from kernelfuzz._engine.search.stream import CaseSpec
from kernelfuzz._inputs.shapes import sizes_in

_SIDES = (2, 1, 0, -1, -2)  # the left number minus the right one, where 2 stands for any more
_TRUE = {">": 1, "=": 0, "<": -1}
_SMALLEST = 4  # of a threshold; smaller sizes are drawn all the time
_REMEMBERED = 24  # groups that met a comparison
_CORRELATED = 0.4
# A goal weighs 1 for each group that met it, and 2 for each try. It is aimed at while it weighs
# less than a few groups and this share of all.
_RARE = 1 / 4
_CONSTANTS_WAIT = 2  # they say nothing of their axis, so they start with this weight

# The sides on which some comparisons of one statement are to fall, or a constant to try.
Goal = tuple[tuple[Site, int], ...] | int


@dataclass(frozen=True)
class Aim:
    forced: dict[str, int]  # none, if the try came to nothing
    kept: Shape = field(default_factory=dict)
    parent: CaseSpec | None = None


@dataclass(frozen=True)
class _Meeting:
    spec: CaseSpec
    numbers: dict[Site, tuple[int, int]]


class Thresholds:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._meetings = defaultdict[Site, deque[_Meeting]](lambda: deque(maxlen=_REMEMBERED))
        self._weights: dict[Goal, int] = {}
        self._constants: Counter[int] = Counter()
        self._groups = 0

    def note(self, spec: CaseSpec, trace: Trace) -> None:
        """For one case of each group."""
        self._groups += 1
        conditions = defaultdict[str, list[tuple[Site, int]]](list)
        for site, (left, right) in trace.comparisons.items():
            self._meetings[site].append(_Meeting(spec, trace.comparisons))
            if max(left, right) >= _SMALLEST:
                for side in _SIDES:
                    self._meet(((site, side),), _side(left, right) == side)
                if site.relation:
                    conditions[site.statement].append((site, _TRUE[site.relation]))
        for whole in (tuple(parts) for parts in conditions.values() if len(parts) > 1):
            signs = (_side(*trace.comparisons[site], most=1) == side for site, side in whole)
            self._meet(whole, all(signs))
        for constant in sorted(trace.constants - set(sizes_in(spec.shape).values())):
            self._constants[constant] += 1
            # One that comes only once follows from the sizes. Powers of two are drawn anyway.
            if self._constants[constant] == 2 and constant.bit_count() > 1:
                self._weights[constant] = _CONSTANTS_WAIT

    def _meet(self, goal: Goal, is_met: bool) -> None:
        self._weights[goal] = self._weights.get(goal, 0) + is_met

    def aim(self, rng: random.Random) -> Aim | None:
        """At the goal that has been met least, unless all are met often enough."""
        rare = [goal for goal, weight in self._weights.items() if weight < 3 + _RARE * self._groups]
        if not rare:
            return None
        goal = min(rare, key=lambda goal: self._rank(goal) + rng.random())
        self._weights[goal] += 2
        return self._at_constant(goal, rng) if isinstance(goal, int) else self._at(goal, rng)

    def _rank(self, goal: Goal) -> int:
        """A whole condition comes first, and a new branch before the edge of a known one."""
        if isinstance(goal, int) or len(goal) > 1:
            return self._weights[goal] - (not isinstance(goal, int))
        site, side = goal[0]
        alike = (self._weights[(site, other),] for other in _SIDES if (other > 0) == (side > 0))
        return self._weights[goal] + any(alike)

    def _at_constant(self, constant: int, rng: random.Random) -> Aim:
        size, limits = _beside(constant, rng.choice(_SIDES[:4]), rng), self._limits
        fitted = {axis: limits.fitted(axis, size, size >= constant) for axis in limits.drawn}
        return Aim(rng.choice([{axis: n} for axis, n in fitted.items() if n] or [{}]))

    def _at(self, goal: Sequence[tuple[Site, int]], rng: random.Random) -> Aim:
        first = goal[0][0]
        # A size that the number only grows with is best guessed from near by.
        some = rng.choices(self._meetings[first], k=2)
        parent = min(some, key=lambda one: _distance(*one.numbers[first]))
        if not (forced := self._steered(parent, goal, rng)):
            return Aim({})
        if rng.random() < 1 / 2:  # a fault may lie behind two thresholds
            known = [site for site in parent.numbers if ((site, 0),) in self._weights]
            other = rng.choice(known)
            rarity = [1 / (1 + self._weights[(other, side),]) for side in _SIDES]
            (side,) = rng.choices(_SIDES, rarity)
            forced = self._steered(parent, [(other, side)], rng) | forced
        kept = {name: one for name, one in parent.spec.shape.items() if self._keeps(name, one, rng)}
        # What led the parent here may have been set on purpose.
        lineage = {axis: size for axis, size in parent.spec.forced.items() if rng.random() < 3 / 4}
        return Aim(lineage | forced, kept, parent.spec)

    def _keeps(self, name: str, value: object, rng: random.Random) -> bool:
        if type(value) is int:
            return name in self._limits.drawn and rng.random() < 1 / 2
        return rng.random() < 3 / 4

    def _steered(
        self, parent: _Meeting, goal: Iterable[tuple[Site, int]], rng: random.Random
    ) -> dict[str, int]:
        """The sizes that would take these comparisons to those sides."""
        held, moved, shape = dict[str, int](), dict[str, int](), parent.spec.shape
        for site, side in goal:
            if not (ways := self._ways(parent, site)):
                continue
            place, axis, factors = rng.choice(ways)
            side, numbers = -side if place else side, parent.numbers[site]
            size = _beside(numbers[1 - place], side, rng)
            if factors:
                size = (math.ceil if side >= 0 else math.floor)(shape[axis] * size / numbers[place])
            if fitted := self._limits.fitted(axis, size, upwards=side >= 0):
                held |= {one: shape[one] for one in factors if one in self._limits.drawn}
                moved[axis] = fitted
        return held | moved

    def _ways(self, parent: _Meeting, site: Site) -> list[tuple[int, str, list[str]]]:
        """Which number to move, by which axis, and the axes that it grows with if it is none."""
        ways: list[tuple[int, str, list[str]]] = []
        numbers = parent.numbers.get(site, (0, 0))
        for place in (place for place in (0, 1) if numbers[1 - place] >= _SMALLEST):
            meetings = (parent, *self._meetings[site])
            seen = [(one.numbers[site][place], one.spec.shape) for one in meetings]
            equal, related = _axes_behind(seen, self._limits.of)
            ways += [(place, axis, []) for axis in equal for _ in range(8)]
            ways += [(place, axis, related) for axis in related if numbers[place] > 0]
        return ways


def _side(left: int, right: int, most: int = 2) -> int:
    return max(min(left - right, most), -most)


def _beside(threshold: int, side: int, rng: random.Random) -> int:
    if side == 2:  # by whole tiles, or by less than one
        tiles = threshold * rng.choice((2, 2, 3)) + rng.choice((-1, 0, 1))
        return rng.choice((tiles, threshold + 2 + rng.randrange(threshold // 2)))
    return threshold - 2 - rng.randrange(threshold // 2) if side == -2 else threshold + side


def _distance(left: int, right: int) -> float:
    return abs(math.log(max(left, 0.5) / max(right, 0.5)))


def _axes_behind(
    seen: Sequence[tuple[int, Shape]], axes: Iterable[str]
) -> tuple[list[str], list[str]]:
    """Those that a number has equalled in each of these shapes, and those that it grows with."""
    axes = [axis for axis in axes if all(type(shape.get(axis)) is int for _, shape in seen)]
    equal = [axis for axis in axes if all(number == shape[axis] for number, shape in seen)]
    numbers, related = [math.log1p(max(number, 0)) for number, _ in seen], []
    for axis in axes if len(seen) > 3 and len(set(numbers)) > 1 else ():
        sizes = [math.log1p(max(shape[axis], 0)) for _, shape in seen]
        if len(set(sizes)) > 1 and (
            all(shape[axis] and not number % shape[axis] for number, shape in seen if number)
            or statistics.correlation(numbers, sizes) > _CORRELATED
        ):
            related.append(axis)
    return equal, related
