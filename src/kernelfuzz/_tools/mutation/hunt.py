"""Runs a seed's cases on the target as it is, and then the most promising on each mutant."""

import pickle
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from kernelfuzz._core.errors import Fault, SetupError
from kernelfuzz._engine.execute.worker import Worker
from kernelfuzz._engine.search import stream
from kernelfuzz._engine.search.confirm import PATIENT
from kernelfuzz._tools.mutation.kernels import Site
from kernelfuzz._tools.mutation.marks import Trace
from kernelfuzz._tools.mutation.mutants import Mutant
from kernelfuzz._tools.mutation.planting import Mutated, Traced

Status = Literal["killed", "survived", "unreached", "invalid"]

# After this many groups in a row without a case, a contract is taken to accept nothing more.
_BARREN = 2000
_OVERHEAD = 0.01  # seconds that a case takes beyond its trace's


@dataclass(frozen=True, eq=False)
class Passed:
    """A case that the unmutated target got right."""

    spec: stream.CaseSpec
    trace: Trace
    families: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Fate:
    mutant: Mutant
    status: Status
    tried: int  # cases, of those that are `reaching` it
    reaching: int
    fault: Fault | None = None
    case: str | None = None  # the key of the spec that showed the fault


def passing_cases(worker: Worker, seed: int) -> Iterator[Passed]:
    """The fuzzer's own stream. A case that launches no kernel has an empty trace."""
    barren, warm = 0, False
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "trace")
        for group in stream.specs(worker.op, worker.contract, seed, lambda: stream.INTERPRETER):
            if (barren := barren + 1) > _BARREN:
                return
            for spec in group:
                passed = _traced(worker, spec, file, seed)
                if passed and passed.trace.sites and not warm:
                    # Its time was mostly that of the imports which the target had put off.
                    passed, warm = _traced(worker, spec, file, seed), True
                if passed:
                    barren = 0
                    yield passed


def _traced(worker: Worker, spec: stream.CaseSpec, file: Path, seed: int) -> Passed | None:
    file.write_bytes(pickle.dumps(Trace()))
    outcome = worker.run(Traced(spec, file), effort=spec.effort, patience=PATIENT)
    if fault := outcome.fault:
        raise SetupError(
            f"{worker.target} fails unmutated, as `kernelfuzz run` shows with "
            f"--device cpu --seed {seed}: {fault.kind}: {fault.message}"
        )
    if outcome.skipped:
        return None
    return Passed(spec, pickle.loads(file.read_bytes()), outcome.families)


class Hunt:
    """Remembers which cases have killed, as they are the likeliest to kill again."""

    def __init__(self, worker: Worker, cases: Sequence[Passed]) -> None:
        self._worker = worker
        self._cases = sorted(cases, key=lambda case: case.trace.seconds)
        self._victims: defaultdict[Passed, set[Site]] = defaultdict(set)

    def fate(self, mutant: Mutant, seconds: float) -> Fate:
        """`seconds` count what the cases took unmutated, so a busy machine tries no fewer."""
        reaching = [case for case in self._cases if mutant.site in case.trace.sites]
        tried = 0
        for case in self._most_promising_first(reaching, mutant.site):
            if tried and case.trace.seconds > seconds:
                continue
            seconds, tried = seconds - case.trace.seconds, tried + 1
            fault = self._fault(mutant, case)
            if fault and fault.kind == "crash":  # it may be an earlier mutant's doing
                fault = self._fault(mutant, case)
            if fault and fault.kind == "error":  # it takes no fuzzer to find that
                return Fate(mutant, "invalid", tried, len(reaching), fault, case.spec.key)
            if fault:
                self._victims[case].add(mutant.site)
                return Fate(mutant, "killed", tried, len(reaching), fault, case.spec.key)
        return Fate(mutant, "survived" if reaching else "unreached", tried, len(reaching))

    def _fault(self, mutant: Mutant, case: Passed) -> Fault | None:
        source = Mutated(case.spec, mutant, case.trace)
        return self._worker.run(source, effort=case.spec.effort, patience=PATIENT).fault

    def _most_promising_first(self, cases: Sequence[Passed], site: Site) -> list[Passed]:
        """`cases` are cheapest first."""
        killers = [case for case in cases if case in self._victims]
        here = [case for case in killers if site in self._victims[case]]
        # Without these, the budget would go on many small cases that are much alike.
        code, geometry, values = (_novel(cases, kind) for kind in (_code, _geometry, _values))
        return list(dict.fromkeys([*cases[:1], *here, *killers, *code, *geometry, *values, *cases]))


def _novel(cases: Sequence[Passed], features: Callable[[Passed], set[Any]]) -> Iterator[Passed]:
    """The few that have every feature between them, by the most new ones for their time."""
    left = {case: features(case) for case in cases}
    while any(left.values()):
        best = max(left, key=lambda case: len(left[case]) / (case.trace.seconds + _OVERHEAD))
        yield best
        left = {case: unseen - left[best] for case, unseen in left.items()}


def _code(case: Passed) -> set[Any]:
    return {*case.trace.sites, case.trace.longest_loop.bit_length()}


def _geometry(case: Passed) -> set[Any]:
    shape, layouts = case.spec.shape.items(), case.spec.layouts.items()
    sizes = {(axis, n.bit_length() // 2 if type(n) is int else n) for axis, n in shape}
    return sizes | {(name, kind) for name, layout in layouts for kind in layout.kinds()}


def _values(case: Passed) -> set[Any]:
    return set(case.families)
