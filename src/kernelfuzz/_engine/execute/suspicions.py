"""What a call in the interpreter did that may be a race, or a read of memory that nothing wrote."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch

from kernelfuzz._engine.execute.conflicts import READS, UPDATES, Conflict, Program
from kernelfuzz._engine.execute.schedules import Delay, Launch, Schedule

RACES, UNWRITTEN = "races", "reads uninitialised memory"  # how their causes start
_MOST_DELAYS = 6


@dataclass(frozen=True)
class Race:
    """A conflict, in words. It is a fault only if some schedule makes the answer wrong."""

    cause: str
    story: str
    delay: Delay  # which lets it go the other way
    first: str  # the program that is delayed
    atomic: bool  # both accesses are
    only_stores: bool
    delays_a_read: bool


@dataclass
class Suspicions:
    races: list[Race] = field(default_factory=list)
    poisoned_loads: dict[str, str] = field(default_factory=dict)  # an element for each source line
    longest: int = 0  # the accesses of any one program

    def schedules(self) -> list[tuple[Schedule, Race]]:
        """The most telling come first. To lose an update, it is the store that has to be late."""
        races = sorted(self.races, key=lambda race: (race.atomic, race.delays_a_read))
        delays: dict[Schedule, Race] = {}
        for race in races:
            delays.setdefault(race.delay, race)
        if not delays:
            return []
        first, *others = list(delays.items())[:_MOST_DELAYS]
        return [first, ("reversed", races[0]), *others, ("shuffled", races[0])]


def describe(conflict: Conflict, launch: Launch, grid: Program, element: str) -> Race:
    first, second = conflict.first, conflict.second
    one, other = (_program_name(access.program, grid) for access in (first, second))
    return Race(
        cause=f"{RACES} at {' and '.join(sorted({first.place, second.place}))}",
        story=f"in {launch[0]}, {one} {first.verb} {element} at {first.place}, "
        f"and {other} {second.verb} it at {second.place}",
        delay=Delay(launch, first.program, first.number, second.program),
        first=one,
        atomic=first.verb == second.verb == UPDATES,
        only_stores=conflict.only_stores,
        delays_a_read=first.verb == READS,
    )


def _program_name(program: Program, grid: Program) -> str:
    ids = program[: 3 if grid[2] > 1 else 2 if grid[1] > 1 else 1]
    return f"program {ids if len(ids) > 1 else ids[0]}"


def element_at(address: int, tensors: Iterable[tuple[str, torch.Tensor]]) -> str:
    """Such as `out[2, 5]`, in the first of these tensors that has an element there."""
    return next(_elements_at(address, tensors), "an address outside its arguments")


def _elements_at(address: int, tensors: Iterable[tuple[str, torch.Tensor]]) -> Iterator[str]:
    for name, tensor in tensors:
        rest, index = (address - tensor.data_ptr()) // tensor.itemsize, [0] * tensor.ndim
        for dim in sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True):
            if tensor.shape[dim] > 1 and tensor.stride(dim):
                index[dim], rest = divmod(rest, tensor.stride(dim))
        if rest == 0 and all(0 <= i < size for i, size in zip(index, tensor.shape, strict=True)):
            yield f"{name}{index or ''}"
