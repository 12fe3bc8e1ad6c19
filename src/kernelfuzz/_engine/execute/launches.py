"""Follows one launch in Triton's interpreter: schedules its programs, and notes what they touch."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from kernelfuzz._engine.execute.conflicts import WRITES, Access, AccessLog, Addresses, Program
from kernelfuzz._engine.execute.frames import running_line
from kernelfuzz._engine.execute.memory import Placed
from kernelfuzz._engine.execute.schedules import Delay, Scheduler
from kernelfuzz._engine.execute.suspicions import describe, element_at
from kernelfuzz._engine.execute.watch import Watch


class Lanes(NamedTuple):
    """Those of an access that are not masked."""

    addresses: Addresses
    live: np.ndarray | None
    width: int
    low: int
    high: int  # the last byte

    def of(self, tile: np.ndarray) -> np.ndarray:
        return (
            tile.flatten()
            if self.live is None
            else np.broadcast_to(tile, self.live.shape)[self.live]
        )


class LaunchWatch:
    def __init__(self, watch: Watch, builder: Any, executor: Any, args: Any, kwargs: Any) -> None:
        self._watch, self._builder, self._executor = watch, builder, executor
        kernel = executor.fn.__name__
        self._launch = kernel, watch.launches[kernel]
        watch.launches[kernel] += 1
        self._tensors = [*_named(zip(executor.arg_names, args, strict=False))]
        self._tensors += _named(kwargs.items())
        storages = [_storage(tensor) for _, tensor in self._tensors]
        self.owners: list[tuple[range, Placed | None]] = [
            *((_storage(placed.view), placed) for placed in watch.placed),
            *((storage, None) for storage in storages),
        ]
        self._read_only = [
            storage
            for storage, placed in self.owners
            if placed and placed.members.keys().isdisjoint(placed.writable)
        ]
        self._poisoned = {s: watch.poisoned[s.start] for s in storages if s.start in watch.poisoned}
        self._log: AccessLog | None = None
        self._scheduler: Scheduler | None = None
        self._started = False

    def start_program(self) -> None:
        watch, schedule = self._watch, self._watch.schedule
        watch.accesses = 0
        if self._started:
            return
        self._started = True
        if math.prod(self._builder.grid_dim) == 1:
            return
        if watch.finds_conflicts:
            self._log = AccessLog()
        elif schedule and not (isinstance(schedule, Delay) and schedule.launch != self._launch):
            self._kernel, self._executor.fn = self._executor.fn, self._run_all

    def _run_all(self, /, **args: Any) -> None:
        """Triton calls this for the first program, and finds nothing left to do for the others."""
        watch = self._watch
        assert watch.schedule
        self._executor.fn = lambda **args: None
        programs = list(itertools.product(*map(range, self._builder.grid_dim)))
        self._scheduler = Scheduler(
            watch.schedule, watch.longest, lambda: self._kernel(**args), self._switch
        )
        self._scheduler.run(programs)  # type: ignore[arg-type]

    def _switch(self, program: Program, starts: bool) -> None:
        self._builder.grid_idx = program
        if starts:
            self._watch.accesses = 0

    def before_access(self) -> None:
        if self._scheduler:
            self._scheduler.before_access()
        self._watch.accesses += 1
        seen = self._watch.suspicions
        seen.longest = max(seen.longest, self._watch.accesses)

    def note(self, verb: str, lanes: Lanes, tile: np.ndarray) -> None:
        """`tile` is what was stored, or else what was found."""
        addresses, _, width, low, high = lanes
        if any(low in storage and high in storage for storage in self._read_only):
            return
        if verb != WRITES:
            self._look_for_poison(lanes, tile)
        if self._log:
            who = self._builder.grid_idx, self._watch.accesses, verb, running_line()
            values = lanes.of(tile) if verb == WRITES and tile.itemsize == width else None
            self._log.add(Access(*who, low, high, width, addresses, values))

    def _look_for_poison(self, lanes: Lanes, tile: np.ndarray) -> None:
        for storage, (width, fill) in self._poisoned.items():
            if lanes.low in storage and width == lanes.width == tile.itemsize:
                poisoned = tile.view(f"u{width}") == fill % 256**width
                if poisoned.any() and (poisoned := lanes.of(poisoned)).any():
                    loads = self._watch.suspicions.poisoned_loads
                    if (place := running_line()) not in loads:
                        loads[place] = self._element(int(lanes.addresses[poisoned.argmax()]))

    def end(self) -> None:
        for conflict in self._log.conflicts() if self._log else ():
            element = self._element(conflict.address)
            race = describe(conflict, self._launch, self._builder.grid_dim, element)
            self._watch.suspicions.races.append(race)

    def _element(self, address: int) -> str:
        """By the name of the target's argument, or else by that of the kernel's."""
        own = [pair for placed in self._watch.placed for pair in placed.arguments().items()]
        return element_at(address, [*own, *self._tensors])


def _named(values: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, torch.Tensor]]:
    for name, value in values:
        if isinstance(value, tuple | list):
            yield from _named((f"{name}[{number}]", part) for number, part in enumerate(value))
        elif isinstance(value, torch.Tensor):
            yield name, value
        elif isinstance(getattr(value, "base", None), torch.Tensor):  # descriptors, reinterpret
            yield name, value.base


def _storage(tensor: torch.Tensor) -> range:
    storage = tensor.untyped_storage()
    return range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())
