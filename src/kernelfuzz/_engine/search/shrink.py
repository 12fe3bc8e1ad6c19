"""Shrinks a failure: first its recipe, then its tensors."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch

from kernelfuzz._core.case import PACKED, Case, elements, tensors
from kernelfuzz._core.contract import Contract
from kernelfuzz._core.errors import Fault, SetupError
from kernelfuzz._core.operation import Operation, Recipe, outside, sizes
from kernelfuzz._core.outcome import Outcome
from kernelfuzz._engine.corpus.files import content_hash
from kernelfuzz._engine.execute.messages import Source
from kernelfuzz._engine.execute.worker import Worker
from kernelfuzz._engine.search.reductions import REDUCTIONS, complexity
from kernelfuzz._engine.search.stream import CaseSpec, Given
from kernelfuzz._inputs.draws import Enough, shrink_drawn

_RECIPE_ATTEMPTS = 25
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


def as_case(source: Source) -> Case:
    return Case(source.expand(torch.device("cpu")), source.layouts)


def is_legal(op: Operation, contract: Contract, case: Case) -> bool:
    try:
        sizes(op, case.args)
        op.check(case.args)
    except SetupError:
        return False
    return outside(op, contract, case.args, case.layouts) is None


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
    _tried: set[str] = field(default_factory=set)

    def _attempt(self, source: Source) -> tuple[Outcome, tuple[Source, ...]] | None:
        history = tuple(self.worker.history)
        patience = HASTY if self.best.fault.kind == "hang" else 1
        compiled = self.worker.compile_seconds
        try:
            outcome = self.worker.run(source, effort=self.effort, patience=patience)
        except SetupError:  # a path that cannot run here is no reason to lose the fault in hand
            return None
        self.thrift.seconds += self.worker.compile_seconds - compiled
        if isinstance(source, Case):
            self.thrift.variants.add(_variant(source))
        return (outcome, history) if same_fault(outcome, self.best.fault) else None

    def shrink_recipe(self, spec: CaseSpec, out_of_time: Callable[[], bool]) -> None:
        """Drops rows and families. The shape stays, so nothing compiles."""
        if isinstance(spec.recipe, Given):
            return
        attempts = iter(range(_RECIPE_ATTEMPTS))
        simplest: tuple[CaseSpec, Outcome, tuple[Source, ...]] | None = None

        def fails(recipe: Recipe) -> bool:
            nonlocal simplest
            if recipe == spec.recipe:
                return True
            if next(attempts, None) is None or out_of_time() or self.out_of_time():
                raise Enough
            candidate = replace(spec, recipe=recipe)
            if failed := self._attempt(candidate):
                simplest = (candidate, *failed)
            return failed is not None

        shrink_drawn(
            self.worker.op.recipes(spec.shape, self.worker.contract), spec.recipe_key, fails
        )
        if simplest:
            self.best = Witness(as_case(simplest[0]), *simplest[1:])

    def shrink_tensors(self) -> None:
        while self._pass():
            pass

    def _pass(self) -> bool:
        op, contract, before = self.worker.op, self.worker.contract, self.best
        for reduction in REDUCTIONS:
            progress = True
            while progress:
                progress, bar = False, complexity(self.best.case)
                for candidate in reduction(op, contract, self.best.case, self.best.fault):
                    if self.out_of_time():
                        return False
                    if self._worth_trying(candidate, bar) and (failed := self._attempt(candidate)):
                        self.best, progress = Witness(candidate, *failed), True
                        break
        return self.best is not before

    def _worth_trying(self, case: Case, bar: tuple[float, ...]) -> bool:
        op = self.worker.op
        if not self.thrift.allows(case, self.best.case):
            return False
        if not is_legal(op, self.worker.contract, case):
            return False
        if elements(case.args) >= bar[0] and not complexity(case) < bar:
            return False
        digest = content_hash(op, case)
        new = digest not in self._tried
        self._tried.add(digest)
        return new
