"""Chooses how many cases a run takes, from what its target has turned out to be."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from kernelfuzz._core.operation import Operation
from kernelfuzz._core.outcome import Outcome
from kernelfuzz._engine.search import stream

# A CPU target that has launched no Triton kernel in this many cases is plain torch, and fast.
_PROBATION = 8
# A short run must not be spent on one shape. This goes by the cases so far and not by the budget,
# so that a shorter run of a seed is the start of a longer one.
_SHARE_OF_A_GROUP, _LARGE_GROUP = 3, stream.GPU.cases * (1 + stream.GPU.spares)


class Pacer:
    def __init__(self, op: Operation, device: str) -> None:
        self._op, self._device, self._judged = op, device, 0
        self._interpreted = False
        self.compiled = 0  # bytes, for the present group
        self.left = deque[stream.CaseSpec]()  # of that group, as far as is known

    def pace(self) -> stream.Pace:
        if self._device != "cpu":
            return stream.GPU
        slow = self._interpreted or self._judged < _PROBATION
        return stream.INTERPRETER if slow else stream.CPU

    def taken(self, group: Sequence[stream.CaseSpec]) -> Iterator[stream.CaseSpec]:
        """With its spare cases. `note` each case's outcomes before asking for the next."""
        self.compiled, most = 0, max(self._judged // _SHARE_OF_A_GROUP, _LARGE_GROUP)
        yield from self._in_turn(group)
        if self.compiled:
            spares = stream.spares(self._op, group, self.pace(), self.compiled)
            yield from self._in_turn(itertools.islice(spares, max(most - len(group), 0)))

    def _in_turn(self, specs: Iterable[stream.CaseSpec]) -> Iterator[stream.CaseSpec]:
        self.left = deque(specs)
        while self.left:
            yield self.left.popleft()

    def note(self, *outcomes: Outcome) -> None:
        self._judged += not outcomes[0].skipped
        self._interpreted |= any(outcome.interpreted for outcome in outcomes)
        self.compiled += sum(outcome.compiled for outcome in outcomes)
