"""Shrinks a failing case, for as long as it keeps its symptom."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch

from kernelfuzz._core.case import Case, elements, tensors
from kernelfuzz._core.casefile.writing import content_hash
from kernelfuzz._core.errors import Fault, SetupError
from kernelfuzz._core.layout import PACKED
from kernelfuzz._core.legality import is_legal
from kernelfuzz._core.outcome import Outcome
from kernelfuzz._engine.execute.messages import BRIEF, Source
from kernelfuzz._engine.execute.worker import Worker
from kernelfuzz._engine.search.reductions import REDUCTIONS, Complexity

# Simpler values may change the size of an error by this factor at most, and fewer positions may
# lessen it by that. Otherwise a subtle fault would end up looking like a gross one, or like none.
_ERROR_DRIFT = 8
_FREE_COMPILE_SECONDS = 8
# While shrinking, half a second of silence counts as the hang. The confirmation waits far longer.
HASTY = 0.1


@dataclass(frozen=True)
class Witness:
    """An input that failed, how it did, and what its process had run before."""

    case: Case
    outcome: Outcome
    history: tuple[Source, ...]

    @property
    def fault(self) -> Fault:
        assert self.outcome.fault is not None
        return self.outcome.fault


def as_case(source: Source, outcome: Outcome | None = None) -> Case:
    """With the `outcome`, it pins the configurations that were drawn for it."""
    drawn = outcome.configs if outcome else {}
    configs = drawn if isinstance(source.configs, int) else source.configs
    args = source.expand(torch.device("cpu"))
    case = Case(args, source.layouts, shared=source.shared, configs=configs)
    return replace(case, sanitizer=source.sanitizer)


def same_fault(outcome: Outcome, fault: Fault) -> bool:
    found = outcome.fault
    if found is None or (found.kind, found.cause) != (fault.kind, fault.cause):
        return False
    return found.traits <= fault.traits  # an input that needs something new shows another fault


@dataclass
class Thrift:
    """Once a run's shrinking has compiled for a while, only a large step is worth another."""

    seconds: float = 0
    variants: set[str] = field(default_factory=set)  # that have run, and so cost nothing more

    def allows(self, candidate: Case, best: Case) -> bool:
        return (
            self.seconds < _FREE_COMPILE_SECONDS
            or _variant(candidate) in self.variants
            or _variant(candidate) == _variant(best)
            or 3 * elements(candidate.args) <= elements(best.args)
        )


def _variant(case: Case) -> str:
    """What a compiler is likely to specialise on. The number of rows seldom matters."""
    return repr(
        [
            (name, value.shape[1:], case.layouts.get(name, PACKED).kinds())
            for name, value in tensors(case.args).items()
        ]
    )


@dataclass
class Shrinker:
    """`best` is a failing witness at every moment, so an interruption loses nothing."""

    worker: Worker
    best: Witness
    effort: float
    thrift: Thrift
    out_of_time: Callable[[], bool]
    # The size of the error at first, and when the case last became smaller.
    _first_error: float | None = None
    _error: float | None = None
    _tried: set[str] = field(default_factory=set)

    def _attempt(self, case: Case) -> tuple[Outcome, tuple[Source, ...]] | None:
        history = tuple(self.worker.history)
        patience = HASTY if self.best.fault.kind == "hang" else 1
        compiled = self.worker.compile_seconds
        try:
            outcome = self.worker.run(case, effort=self.effort, patience=patience)
        except SetupError:  # a path that cannot run here is no reason to lose the fault in hand
            return None
        self.thrift.seconds += self.worker.compile_seconds - compiled
        self.thrift.variants.add(_variant(case))
        alike = same_fault(outcome, self.best.fault) and self._keeps_its_error(case, outcome)
        return (outcome, history) if alike else None

    def _keeps_its_error(self, candidate: Case, outcome: Outcome) -> bool:
        error = outcome.fault and outcome.fault.error
        self._first_error = self._first_error or self.best.fault.error
        self._error = self._error or self.best.fault.error
        if not (error and self._first_error and self._error):
            return True
        if elements(candidate.args) == elements(self.best.case.args):
            return 1 / _ERROR_DRIFT <= error / self._error <= _ERROR_DRIFT
        if error * _ERROR_DRIFT < min(self._first_error, self._error):
            return False
        self._error = error
        return True

    def shrink(self) -> None:
        # The tuner may choose otherwise next time. But it may also be the tuning that is at fault.
        pinned = replace(self.best.case, configs=self.best.outcome.configs)
        if pinned.configs and not self.best.case.configs and (failed := self._attempt(pinned)):
            self.best = Witness(pinned, *failed)
        while self._pass():
            pass

    def _pass(self) -> bool:
        op, contract, before = self.worker.op, self.worker.contract, self.best
        bar = Complexity(before.case)
        for reduction in REDUCTIONS:
            progress = True
            while progress:
                progress = False
                for candidate in reduction(op, contract, self.best.case, self.best.fault):
                    if self.out_of_time():
                        return False
                    if self._worth_trying(candidate, bar) and (failed := self._attempt(candidate)):
                        self.best, progress = Witness(candidate, *failed), True
                        bar = Complexity(candidate)
                        self._draw_fewer()
                        break
        return self.best is not before

    def _draw_fewer(self) -> None:
        """A step that passes takes all its draws, so a plain bias should not be given many."""
        # What shows in an eighth of the draws shows in a quarter with room to spare.
        while self.best.fault.kind == "distribution" and self.effort / 4 >= BRIEF:
            outcome = self.worker.run(self.best.case, effort=self.effort / 8)
            if not same_fault(outcome, self.best.fault):
                return
            self.effort /= 4

    def _worth_trying(self, case: Case, bar: Complexity) -> bool:
        op = self.worker.op
        if not self.thrift.allows(case, self.best.case):
            return False
        if not is_legal(op, self.worker.contract, case):
            return False
        if not Complexity(case) < bar:
            return False
        digest = content_hash(op, case)
        new = digest not in self._tried
        self._tried.add(digest)
        return new
