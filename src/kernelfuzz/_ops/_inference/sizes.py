"""Finds the axes of an example: which sizes go together, and which the reference lets vary."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from kernelfuzz._core.case import tensors
from kernelfuzz._ops._inference.probing import Place, Probe

_LETTERS = "MNKLPQRSTUVWXYZABCDEFGHIJ"


@dataclass(frozen=True)
class Variable:
    """Each of its places has the size `factor` · value + `extra`."""

    name: str
    value: int  # in the example
    places: Mapping[Place, tuple[int, int]]
    is_argument: bool = False  # an integer argument has its name and value

    def sizes(self, value: int) -> dict[Place, int]:
        return {place: factor * value + extra for place, (factor, extra) in self.places.items()}

    def label(self, place: Place) -> str:
        factor, extra = self.places[place]
        # Two or three parts are mostly a fused projection, and more are mostly groups.
        text = f"{factor}*{self.name}" if factor < 4 else f"{self.name}*{factor}"
        return (self.name if factor == 1 else text) + (f"+{extra}" if extra else "")


def variables(probe: Probe, held: Collection[Place]) -> list[Variable]:
    """Equal sizes stay equal. A size that cannot vary alone may do so with its multiples."""
    classes: dict[int, list[Place]] = {}
    for name, tensor in tensors(probe.example.args).items():
        for dim, size in enumerate(tensor.shape):
            classes.setdefault(size - (name in probe.cumulative), []).append((name, dim))
    first = next(iter(tensors(probe.example.args)))
    # A size of 1 is mostly there to broadcast, unless it is a batch of one.
    ones = [place for place in classes.pop(1, []) if place[1] == 0]
    classes |= {1: ones} if (first, 0) in ones and len(probe.example.args[first].shape) > 1 else {}
    free = sorted(n for n, places in classes.items() if n and not set(places) & set(held))
    found: list[Variable] = []
    while free:
        size = free.pop(0)
        multiples = [other for other in free if other % size == 0 and size > 1]
        for step, group in itertools.product(_steps(size), _groups(size, multiples)):
            if variable := _varying(probe, {n: classes[n] for n in group}, step, found):
                found.append(variable)
                free = [other for other in free if other not in group]
                break
    order = [(n, d) for n, t in tensors(probe.example.args).items() for d in range(t.ndim)]
    found.sort(key=lambda variable: min(map(order.index, variable.places)))
    letters = (name for name in _LETTERS if name not in probe.example.args)
    return [v if v.is_argument else replace(v, name=next(letters)) for v in found]


def _steps(size: int) -> list[int]:
    """In which it may vary. The smallest that the reference takes is the one."""
    return [step for step in range(1, min(size, 512) + 1) if size % step == 0]


def _groups(size: int, multiples: Sequence[int]) -> Iterator[tuple[int, ...]]:
    for count in range(min(len(multiples), 3) + 1):
        yield from ((size, *others) for others in itertools.combinations(multiples, count))


def _varying(
    probe: Probe, classes: Mapping[int, Sequence[Place]], step: int, earlier: Sequence[Variable]
) -> Variable | None:
    value, taken = min(classes) // step, [variable.name for variable in earlier]
    # An integer that equals the size is likely to be that size, even if the reference ignores it.
    integers = [name for name, one in probe.example.args.items() if type(one) is int]
    integers = [name for name in integers if len(probe.example.values_of(name)) == 1]
    equal = [n for n in integers if probe.example.args[n] == value > 1 == step and n not in taken]
    for name in [*equal[:1], ""]:
        places = {
            place: (size // value, int(place[0] in probe.cumulative))
            for size, its_places in classes.items()
            for place in its_places
        }
        variable = Variable(name, value, places, bool(name))
        others = {value + 1, value + 2, max(value - 1, 1), value // 2 + 1} - {value}
        if all(_takes(probe, variable, other) for other in sorted(others)):
            return variable
    return None


def _takes(probe: Probe, variable: Variable, value: int) -> bool:
    integers = {variable.name: value} if variable.is_argument else {}
    return probe.answer(probe.in_sizes(variable.sizes(value), integers)) is not None
