"""Sorts failures into findings, so that one fault neither hides another nor is told many times.

A shrunk case shows what a fault needs: a layout, a large batch, ties. A failure with the same
symptom and all those traits is taken for the same fault; any other waits to be shrunk in its turn.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from kernelfuzz._case import Case, Layouts
from kernelfuzz._corpus.files import save_case
from kernelfuzz._errors import Fault, SetupError
from kernelfuzz._execute.messages import Outcome, Source
from kernelfuzz._execute.worker import Worker
from kernelfuzz._generate.stream import Draft
from kernelfuzz._operation import sizes
from kernelfuzz._report.model import Finding, Report, finding_of
from kernelfuzz._search.budget import timer
from kernelfuzz._search.confirm import Confirmed, confirm
from kernelfuzz._search.shrink import Shrinker, Thrift, Witness, as_case

# These bound the time and memory that a thoroughly broken kernel can take.
_SHRINKS_PER_CLASS, _WAITING_PER_CLASS = 5, 64
_RECIPE_SECONDS = 2
_SMALL = 8  # an axis that shrinks to this is not what the fault needs
_LARGE_BATCH = 64

Symptom = tuple[str, str]


@dataclass(frozen=True)
class _Failed:
    draft: Draft
    outcome: Outcome
    fault: Fault
    history: tuple[Source, ...]
    # Large batches often take another kernel, so they queue apart.
    large_batch: bool

    @property
    def symptom(self) -> Symptom:
        return self.fault.kind, self.fault.cause

    @property
    def queue(self) -> tuple[Symptom, bool]:
        return self.symptom, self.large_batch

    @property
    def oddity(self) -> int:
        """The plainest failure is the most telling, and explains the most others."""
        return len(self.fault.traits) + len(_layout_traits(self.draft.layouts))


@dataclass
class _Group:
    finding: Finding
    symptoms: set[Symptom]
    layouts: frozenset[str]
    traits: frozenset[str]
    sizes: dict[str, int]

    def explains(self, failed: _Failed) -> bool:
        if failed.symptom not in self.symptoms:
            return False
        if failed.fault.kind == "hang":  # telling two apart would cost minutes
            return True
        if self.layouts:
            return self.layouts <= _layout_traits(failed.draft.layouts)
        shape = failed.draft.shape
        large_enough = all(size <= shape.get(axis, size) for axis, size in self.sizes.items())
        return self.traits <= failed.fault.traits and large_enough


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
    waiting: list[_Failed] = field(default_factory=list)
    _groups: list[_Group] = field(default_factory=list)
    _thrift: Thrift = field(default_factory=Thrift)
    _shrinks: Counter[tuple[Symptom, bool]] = field(default_factory=Counter)

    @property
    def knows_a_hang(self) -> bool:
        return any(group.finding.kind == "hang" for group in self._groups)

    def add(self, draft: Draft, outcome: Outcome, history: tuple[Source, ...]) -> None:
        assert outcome.fault is not None
        large_batch = draft.shape.get(self.worker.op.rows, 0) > _LARGE_BATCH
        self._enqueue(_Failed(draft, outcome, outcome.fault, history, large_batch))

    def _enqueue(self, failed: _Failed) -> None:
        groups = [group for group in self._groups if group.explains(failed)]
        if not groups and self._shrinks[failed.queue] >= _SHRINKS_PER_CLASS:
            groups = [group for group in self._groups if failed.symptom in group.symptoms]
        if groups:
            groups[0].finding.count += 1
            return
        self.waiting.append(failed)
        queue = [other for other in self.waiting if other.queue == failed.queue]
        if len(queue) > _WAITING_PER_CLASS:
            oddest = max(queue, key=lambda other: other.oddity)
            self.waiting = [other for other in self.waiting if other is not oddest]

    def shrink_next(self) -> None:
        """Take the failure that stands for the most others. A new finding is saved and told."""
        cells = Counter((failed.queue, failed.fault.traits) for failed in self.waiting)

        def urgency(failed: _Failed) -> tuple[float, int]:
            covered = sum(
                count
                for (queue, traits), count in cells.items()
                if queue == failed.queue and failed.fault.traits <= traits
            )
            return -covered / (1 + self._shrinks[failed.queue]), failed.oddity

        failed, *others = sorted(self.waiting, key=urgency)
        self._shrinks[failed.queue] += 1
        self.waiting = []
        try:
            self._shrink(failed)
        finally:
            for other in others:
                self._enqueue(other)

    def _shrink(self, failed: _Failed) -> None:
        timed_out = timer(self.shrink_seconds, lambda: self.worker.compile_seconds)
        # A bias that was only just caught needs more draws to be caught again and again.
        effort = max(failed.draft.effort, 1 if failed.fault.kind == "distribution" else 0)
        original = Witness(as_case(failed.draft), failed.outcome, failed.history)
        shrinker = Shrinker(
            self.worker, original, effort, self._thrift, lambda: timed_out() or self.out_of_time()
        )
        try:
            shrinker.shrink_recipe(failed.draft, timer(_RECIPE_SECONDS))
            shrinker.shrink_tensors()
            if self._merge(shrinker.best.case, shrinker.best.fault, failed.symptom):
                return
            witnesses = [original] if shrinker.best is original else [shrinker.best, original]
            confirmed = confirm(self.worker, witnesses, timer(self.shrink_seconds))
        except (KeyboardInterrupt, SetupError):
            self._file(Confirmed(shrinker.best.case, shrinker.best.outcome, 0, 0), failed.symptom)
            raise
        if confirmed is None:
            self.report.notes[f"dismissed on a closer look: {failed.fault.cause}"] += 1
        else:
            self._file(confirmed, failed.symptom)

    def _needs(self, case: Case) -> tuple[frozenset[str], dict[str, int]]:
        """The layouts and the large axes that a shrunk case has kept."""
        op = self.worker.op
        axes = {axis for argument in op.arguments for axis in argument.axes}
        large = {a: n for a, n in sizes(op, case.args).items() if a in axes and n > _SMALL}
        return _layout_traits(case.layouts), large

    def _merge(self, case: Case, fault: Fault, symptom: Symptom) -> bool:
        """Count a shrunk case under the finding that it repeats, if there is one."""
        layouts, large = self._needs(case)
        for group in self._groups:
            alike = group.traits <= fault.traits and group.sizes.keys() == large.keys()
            # A misread layout has many symptoms; otherwise the symptom is part of the fault.
            same = (
                fault.kind == group.finding.kind if layouts else symptom in group.symptoms and alike
            )
            if same and layouts == group.layouts:
                group.symptoms.add(symptom)
                group.sizes = {a: min(n, large[a]) for a, n in group.sizes.items() if a in large}
                group.finding.count += 1
                return True
        return False

    def _file(self, confirmed: Confirmed, symptom: Symptom) -> None:
        op, case, fault = self.worker.op, confirmed.case, confirmed.outcome.fault
        assert fault is not None
        layouts, large = self._needs(case)
        symptoms = {symptom, (fault.kind, fault.cause)}
        finding = finding_of(op, self.worker, case, confirmed.outcome)
        finding.failures, finding.runs = confirmed.failures, confirmed.runs
        found: dict[str, object] = {
            "kind": fault.kind,
            "cause": fault.cause,
            "message": fault.message,
        }
        found |= {**fault.call, "target": self.worker.target, **self.worker.environment}
        finding.case = str(save_case(self.corpus, op, case, found))
        self._groups.append(_Group(finding, symptoms, layouts, fault.traits, large))
        self.report.findings.append(finding)
        self.on_finding(finding)
