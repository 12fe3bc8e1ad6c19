"""Sorts failures into findings, so that one fault neither hides another nor is told many times.

A shrunk case shows what a fault needs: a layout, a large batch, ties. A later failure with the same
symptom and all those traits is taken for the same fault; any other is shrunk in its turn.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from kernelfuzz._case import Layouts
from kernelfuzz._corpus.files import save_case
from kernelfuzz._errors import Fault
from kernelfuzz._execute.messages import Outcome, Source
from kernelfuzz._execute.worker import Worker
from kernelfuzz._generate.stream import Draft
from kernelfuzz._operation import sizes
from kernelfuzz._report.model import Finding, Report, finding_of
from kernelfuzz._search.budget import timer
from kernelfuzz._search.confirm import Confirmed, confirm
from kernelfuzz._search.shrink import Shrinker, Thrift, Witness, as_case

# Failures of one symptom that are shrunk, however they differ. This bounds a bad kernel's time.
_SHRINKS_PER_SYMPTOM = 8
_RECIPE_SECONDS = 2
_SMALL = 4  # an axis that shrinks to this is not what the fault needs

Symptom = tuple[str, str]


@dataclass
class _Group:
    finding: Finding
    symptoms: set[Symptom]
    layouts: frozenset[str]
    traits: frozenset[str]
    sizes: dict[str, int]


def _layout_traits(layouts: Layouts) -> frozenset[str]:
    return frozenset(f"{kind} {name}" for name, one in layouts.items() for kind in one.kinds())


@dataclass
class Triage:
    worker: Worker
    report: Report
    corpus: Path
    shrink_seconds: float
    out_of_time: Callable[[], bool]
    on_finding: Callable[[Finding], None]
    _groups: list[_Group] = field(default_factory=list)
    _thrift: Thrift = field(default_factory=Thrift)
    _shrinks: Counter[Symptom] = field(default_factory=Counter)

    @property
    def knows_a_hang(self) -> bool:
        return any(group.finding.kind == "hang" for group in self._groups)

    def add(self, draft: Draft, outcome: Outcome, history: Iterable[Source]) -> None:
        """A new finding is saved, added to the report and announced."""
        fault = outcome.fault
        assert fault is not None
        symptom = (fault.kind, fault.cause)
        alike = [group for group in self._groups if symptom in group.symptoms]
        explaining = [group for group in alike if self._explains(group, draft, fault)]
        if explaining or (alike and self._shrinks[symptom] >= _SHRINKS_PER_SYMPTOM):
            (explaining or alike)[0].finding.count += 1
            return
        self._shrinks[symptom] += 1

        timed_out = timer(self.shrink_seconds, lambda: self.worker.compile_seconds)
        # A bias that was only just caught needs more draws to be caught again and again.
        effort = 1 if fault.kind == "distribution" else draft.effort
        original = Witness(as_case(draft), outcome, tuple(history))
        shrinker = Shrinker(
            self.worker, original, effort, self._thrift, lambda: timed_out() or self.out_of_time()
        )
        try:
            shrinker.shrink_recipe(draft, timer(_RECIPE_SECONDS))
            shrinker.shrink_tensors()
            witnesses = [shrinker.best, original][: 1 if shrinker.best is original else 2]
            confirmed = confirm(self.worker, witnesses, timer(self.shrink_seconds))
        except KeyboardInterrupt:
            self._file(Confirmed(shrinker.best.case, shrinker.best.outcome, 0, 0), symptom)
            raise
        if confirmed is None:
            self.report.notes[f"dismissed on a closer look: {fault.cause}"] += 1
            return
        self._file(confirmed, symptom)

    def _explains(self, group: _Group, draft: Draft, fault: Fault) -> bool:
        if fault.kind == "hang":  # telling two apart would cost minutes
            return True
        if group.layouts:
            return group.layouts <= _layout_traits(draft.layouts)
        large_enough = all(
            size <= draft.shape.get(axis, size) for axis, size in group.sizes.items()
        )
        return group.traits <= fault.traits and large_enough

    def _file(self, confirmed: Confirmed, symptom: Symptom) -> None:
        op, case, fault = self.worker.op, confirmed.case, confirmed.outcome.fault
        assert fault is not None
        layouts = _layout_traits(case.layouts)
        large = {axis: size for axis, size in sizes(op, case.args).items() if size > _SMALL}
        symptoms = {symptom, (fault.kind, fault.cause)}
        for group in self._groups:
            # A misread layout has many symptoms; otherwise the symptom is part of the fault.
            same = layouts == group.layouts and (
                (layouts and fault.kind == group.finding.kind)
                or (
                    symptoms & group.symptoms
                    and group.traits <= fault.traits
                    and group.sizes.keys() <= large.keys()
                )
            )
            if same:
                group.symptoms |= symptoms
                group.sizes = {a: min(n, large[a]) for a, n in group.sizes.items() if a in large}
                group.finding.count += 1
                return
        finding = finding_of(op, self.worker, case, confirmed.outcome)
        finding.failures, finding.runs = confirmed.failures, confirmed.runs
        found = {"kind": fault.kind, "cause": fault.cause, "message": fault.message}
        found |= {"target": self.worker.target, **self.worker.environment}
        finding.case = str(save_case(self.corpus, op, case, found))
        self._groups.append(_Group(finding, symptoms, layouts, fault.traits, large))
        self.report.findings.append(finding)
        self.on_finding(finding)
