"""Chooses how many cases a run takes, from what its target has turned out to be."""

from collections.abc import Iterable, Iterator

from kernelfuzz._core.outcome import Outcome
from kernelfuzz._engine.search import stream

# A CPU target that has launched no Triton kernel in this many cases is plain torch, and fast.
_PROBATION = 8


class Pacer:
    def __init__(self, device: str) -> None:
        self._device, self._judged = device, 0
        self._interpreted = self._compiled = False

    def pace(self) -> stream.Pace:
        if self._device != "cpu":
            return stream.GPU
        slow = self._interpreted or self._judged < _PROBATION
        return stream.INTERPRETER if slow else stream.CPU

    def taken(self, group: Iterable[stream.CaseSpec]) -> Iterator[stream.CaseSpec]:
        """`note` each case's outcomes before asking for the next."""
        self._compiled = False
        return (spec for spec in group if self._compiled or not spec.spare)

    def note(self, *outcomes: Outcome) -> None:
        self._judged += not outcomes[0].skipped
        self._interpreted |= any(outcome.interpreted for outcome in outcomes)
        self._compiled |= any(outcome.compiled for outcome in outcomes)
