"""For a reproducer on a CPU, which would otherwise run a kernel's programs in one order only."""

from collections.abc import Callable, Iterator
from typing import Any

from kernelfuzz._engine.execute.addresses import Interpreter
from kernelfuzz._engine.execute.poison import OTHER_BYTES, DirtyAllocations
from kernelfuzz._engine.execute.watch import Watch


class Reruns:
    """Make one per process, before any kernel runs."""

    def __init__(self) -> None:
        self._interpreter = Interpreter()

    def __call__(self, call: Callable[[], Any]) -> Iterator[Any]:
        """The answer in the grid's order, under other schedules, and with other memory."""
        first = Watch(finds_conflicts=True)
        yield self._answer(call, first)
        for schedule, _ in first.suspicions.schedules():
            yield self._answer(call, Watch(schedule=schedule, longest=first.suspicions.longest))
        for byte in OTHER_BYTES:
            yield self._answer(call, Watch(), byte)

    def _answer(self, call: Callable[[], Any], watch: Watch, byte: int | None = None) -> Any:
        self._interpreter.watch = watch
        with DirtyAllocations(byte=byte):
            return call()
