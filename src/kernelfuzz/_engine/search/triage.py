"""Sorts failures into findings, so that one fault neither hides another nor is told many times."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from kernelfuzz._core.case import Case
from kernelfuzz._core.casefile.writing import content_hash
from kernelfuzz._core.errors import Fault, SetupError
from kernelfuzz._core.evidence import describe_args
from kernelfuzz._core.outcome import Outcome
from kernelfuzz._core.report import Finding, Original, Report
from kernelfuzz._core.writing import prepare_folder
from kernelfuzz._engine.corpus.files import save_case
from kernelfuzz._engine.execute.messages import BRIEF, Source
from kernelfuzz._engine.execute.worker import Worker
from kernelfuzz._engine.search.budget import timer
from kernelfuzz._engine.search.confirm import Confirmed, confirm
from kernelfuzz._engine.search.findings import finding_of
from kernelfuzz._engine.search.grouping import Failed, Group, Symptom, needs_of
from kernelfuzz._engine.search.lookahead import Lookahead, Task
from kernelfuzz._engine.search.originals import save_original, source_of
from kernelfuzz._engine.search.reductions import next_shapes
from kernelfuzz._engine.search.shrink import Shrinker, Thrift, Witness, as_case
from kernelfuzz._engine.search.stream import CaseSpec

# These bound the time and memory that a thoroughly broken kernel can take.
_SHRINKS_PER_CLASS, _WAITING_PER_CLASS = 5, 64
_LARGE_BATCH = 64
_HELPERS_SECONDS = 10  # the longest that a shrink is put off while they compile for it


@dataclass(frozen=True)
class _Chosen:
    """The failure that is to be shrunk next."""

    failed: Failed
    original: Witness
    tasks: list[Task]  # for its likely shapes
    is_overdue: Callable[[], bool]


@dataclass
class Triage:
    worker: Worker
    report: Report
    corpus: Path
    on_finding: Callable[[Finding], None] = lambda finding: None
    waiting: list[Failed] = field(default_factory=list)
    _groups: list[Group] = field(default_factory=list)
    _thrift: Thrift = field(default_factory=Thrift)
    _shrinks: Counter[tuple[Symptom, bool]] = field(default_factory=Counter)
    _chosen: _Chosen | None = None

    def __post_init__(self) -> None:
        prepare_folder(self.corpus)

    @property
    def knows_a_hang(self) -> bool:
        return any(group.finding.kind == "hang" for group in self._groups)

    @property
    def has_a_new_symptom(self) -> bool:
        """Among the waiting failures."""
        told = {one for group in self._groups if not group.finding.known for one in group.symptoms}
        return any(failed.symptom not in told for failed in self.waiting)

    def add(self, spec: CaseSpec, outcome: Outcome, history: tuple[Source, ...]) -> None:
        assert outcome.fault is not None
        large_batch = spec.shape.get(self.worker.op.rows, 0) > _LARGE_BATCH
        self._enqueue(Failed(spec, outcome, outcome.fault, history, large_batch))

    def adopt(self, finding: Finding, case: Case, fault: Fault) -> None:
        """Report a finding, and put the failures that are like it down to it."""
        needs = needs_of(self.worker.op, case, fault)
        self._groups.append(Group(finding, {(fault.kind, fault.cause)}, needs))
        self.report.findings.append(finding)
        self.on_finding(finding)

    def _enqueue(self, failed: Failed) -> None:
        groups = [group for group in self._groups if group.explains(failed)]
        if not groups and self._shrinks[failed.queue] >= _SHRINKS_PER_CLASS:
            groups = [
                g for g in self._groups if failed.symptom in g.symptoms and not g.finding.known
            ]
        if groups:
            groups[0].finding.count += 1
            return
        self.waiting.append(failed)
        queue = [other for other in self.waiting if other.queue == failed.queue]
        if len(queue) > _WAITING_PER_CLASS:
            oddest = max(queue, key=lambda other: other.oddity)
            self.waiting = [other for other in self.waiting if other is not oddest]

    def waits_for_helpers(self, lookahead: Lookahead) -> bool:
        """The search goes on while they compile for a shrink, unless it has no finding yet."""
        if not self.report.new_findings:
            return False
        chosen = self._choose(lookahead)
        return not chosen.is_overdue() and lookahead.is_at_work_on(chosen.tasks)

    def shrink_next(
        self, seconds: float, out_of_time: Callable[[], bool], lookahead: Lookahead | None = None
    ) -> None:
        """A new finding is saved and told."""
        lookahead = lookahead or Lookahead(self.worker, 0)
        chosen, self._chosen = self._choose(lookahead), None
        others = [other for other in self._by_urgency() if other is not chosen.failed]
        self._shrinks[chosen.failed.queue] += 1
        self.waiting = []
        try:
            self._shrink(chosen, seconds, out_of_time, lookahead)
        finally:
            for other in others:
                self._enqueue(other)

    def _choose(self, lookahead: Lookahead) -> _Chosen:
        if (chosen := self._chosen) and any(one is chosen.failed for one in self.waiting):
            return chosen
        lookahead.drop(chosen.tasks if chosen else ())
        failed = self._by_urgency()[0]
        original = Witness(as_case(failed.spec, failed.outcome), failed.outcome, failed.history)
        steps = next_shapes(self.worker.op, self.worker.contract, original.case, failed.fault)
        self._chosen = _Chosen(failed, original, lookahead.first(steps), timer(_HELPERS_SECONDS))
        return self._chosen

    def _by_urgency(self) -> list[Failed]:
        """First comes the failure that stands for the most others."""
        cells = Counter((failed.queue, failed.fault.traits) for failed in self.waiting)

        def urgency(failed: Failed) -> tuple[float, int, int]:
            covered = sum(
                count
                for (queue, traits), count in cells.items()
                if queue == failed.queue and failed.fault.traits <= traits
            )
            return -covered / (1 + self._shrinks[failed.queue]), failed.oddity, failed.spec.size

        return sorted(self.waiting, key=urgency)

    def set_repeats_aside(self) -> None:
        """When time is short, it goes to the failures whose symptom has not been told yet."""
        self.waiting = [failed for failed in self.waiting if not self._count_as_repeat(failed)]

    def report_waiting(self) -> None:
        """There is no time to shrink these, so the smallest of each symptom is told as it is."""
        waiting, self.waiting = self.waiting, []
        for failed in sorted(waiting, key=lambda failed: failed.spec.size):
            self._file_unconfirmed(failed)

    def _shrink(
        self, chosen: _Chosen, seconds: float, out_of_time: Callable[[], bool], lookahead: Lookahead
    ) -> None:
        failed, original = chosen.failed, chosen.original
        timed_out = timer(seconds, lambda: self.worker.compile_seconds)
        effort = (
            failed.spec.effort
            if self.worker.op.verdict.repeated or failed.fault.thorough
            else BRIEF
        )
        # A bias that was only just caught needs more draws to be caught again and again.
        effort = max(effort, 1 if failed.fault.kind == "distribution" else 0)
        shrinker = Shrinker(
            self.worker, original, effort, self._thrift, lambda: timed_out() or out_of_time()
        )
        try:
            shrinker.shrink()
            lookahead.drop(chosen.tasks)
            if self._merge(shrinker.best.case, shrinker.best.fault, failed.symptom):
                return
            witnesses = [original] if shrinker.best is original else [shrinker.best, original]
            confirmed = confirm(self.worker, witnesses, timer(seconds))
        except BaseException:
            # Shrinking takes a short silence for a hang, which only confirming would bear out.
            best = original if failed.fault.kind == "hang" else shrinker.best
            self._file_unconfirmed(failed, best)
            raise
        if confirmed is None:
            self.report.notes[f"dismissed on a closer look: {failed.fault.cause}"] += 1
        else:
            self._file(confirmed, failed, original.case)

    def _merge(self, case: Case, fault: Fault, symptom: Symptom) -> bool:
        needs = needs_of(self.worker.op, case, fault)
        return any(group.absorb(symptom, fault.kind, needs) for group in self._groups)

    def _count_as_repeat(self, failed: Failed) -> bool:
        for group in self._groups:
            if failed.symptom in group.symptoms and not group.finding.known:
                group.finding.count += 1
                self.report.notes["a failure was left unshrunk, and may be another fault"] += 1
                return True
        return False

    def _file_unconfirmed(self, failed: Failed, best: Witness | None = None) -> None:
        if self._count_as_repeat(failed):
            return
        if failed.fault.kind == "hang" and self.knows_a_hang:  # so the search hardly waited
            self.report.notes["a slow case was left unconfirmed, and may be another hang"] += 1
            return
        first = as_case(failed.spec, failed.outcome)
        if failed.fault.kind == "hang":  # the search waits less long than a slow call may take
            doubt = f"there was no time to tell a hang from a slow call ({failed.fault.message})"
            self.report.errors.append(f"{doubt}; replay {self._save(first, failed.outcome)}")
            return
        case, outcome = (best.case, best.outcome) if best else (first, failed.outcome)
        self._file(Confirmed(case, outcome, 0, 0), failed, first)

    def _save(self, case: Case, outcome: Outcome) -> str:
        """Its path, or nothing if it cannot be written."""
        assert outcome.fault is not None
        found = self._found(outcome.fault) | ({"interpreted": True} if outcome.interpreted else {})
        try:
            return str(save_case(self.corpus, self.worker.op, case, found))
        except SetupError as error:
            self.report.errors.append(f"a finding's case was not saved: {error}")
            return ""

    def _file(self, confirmed: Confirmed, failed: Failed, first: Case) -> None:
        op, case, fault = self.worker.op, confirmed.case, confirmed.outcome.fault
        assert fault is not None
        finding = finding_of(op, self.worker, case, confirmed.outcome)
        finding.failures, finding.runs = confirmed.failures, confirmed.runs
        finding.source = source_of(failed.spec)
        finding.case = self._save(case, confirmed.outcome)
        if content_hash(op, first) != content_hash(op, case):
            finding.original = self._original(failed.fault, first)
        self.adopt(finding, case, fault)
        self._groups[-1].symptoms.add(failed.symptom)

    def _original(self, fault: Fault, case: Case) -> Original:
        try:
            path = save_original(self.corpus, self.worker.op, case, self._found(fault))
        except SetupError as error:
            path = ""
            self.report.notes[f"an input that first failed was not saved: {error}"] += 1
        return Original(fault.message, describe_args(self.worker.op, case, fault), path)

    def _found(self, fault: Fault) -> dict[str, object]:
        what = {"kind": fault.kind, "cause": fault.cause, "message": fault.message}
        return {**what, **fault.call, "target": self.worker.target, **self.worker.environment}
