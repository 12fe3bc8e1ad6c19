"""Runs stored cases again."""

from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Self

from kernelfuzz._core.case import Case, Sanitizer
from kernelfuzz._core.casefile.writing import content_hash
from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.operation import Operation
from kernelfuzz._core.outcome import Outcome
from kernelfuzz._core.report import Finding, Report
from kernelfuzz._engine.corpus.files import load_case
from kernelfuzz._engine.execute.sanitizer import is_affordable
from kernelfuzz._engine.execute.targets import OtherOperation
from kernelfuzz._engine.execute.worker import Worker
from kernelfuzz._engine.search.confirm import run_case
from kernelfuzz._engine.search.findings import finding_of


class Replayer:
    """Keeps the last worker, as cases come sorted by operation."""

    def __init__(self, device: str, alpha: float, ops: Collection[str] = ()) -> None:
        """If the cases span several `ops`, a target skips those that are not its own."""
        self._ops = ops
        self._device, self._alpha = device, alpha
        self._worker: Worker | None = None
        self._workers = 0
        self._refused: dict[tuple[Operation, str], SetupError] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.rest()

    def rest(self) -> None:
        """End the process until the next case."""
        if self._worker:
            self._worker.stop()

    def _worker_for(self, op: Operation, target: str) -> Worker:
        if (op, target) in self._refused:
            raise self._refused[op, target]
        if self._worker is None or (self._worker.op, self._worker.target) != (op, target):
            self.rest()
            self._workers += 1
            alpha = self._alpha / (self._workers * (self._workers + 1))
            rivals = tuple(name for name in self._ops if name != op.name)
            try:
                self._worker = Worker(op, target, self._device, alpha, rivals=rivals)
            except SetupError as error:
                self._refused[op, target] = error
                raise
        return self._worker

    def replay(
        self, path: Path, target: str, report: Report, tool: Sanitizer = ""
    ) -> Finding | None:
        """Add one case to the report. Raises SetupError if it or the target cannot be loaded."""
        op, case, _ = load_case(path)
        has_failed = any(finding.case == str(path) for finding in report.findings)
        if tool and (has_failed or tool == case.sanitizer):
            return None
        if tool and not is_affordable(case):
            report.count(Outcome(skipped="it is too large for compute-sanitizer"), ())
            return None
        case = _under(tool, case) if tool else case
        try:
            worker = self._worker_for(op, target)
        except OtherOperation as error:
            if len(self._ops) < 2:
                raise
            report.count(Outcome(skipped=str(error)), ())
            return None
        report.environment = worker.environment
        # A report of several operations' cases names none.
        report.op = op.name if len(self._ops) < 2 else None
        outcome = replay_case(worker, path, case, report)
        if outcome.fault is None:
            return None
        finding = replayed_finding(worker, path, case, outcome)
        report.findings.append(replace(finding, sanitize=bool(tool)))
        return report.findings[-1]


def _under(tool: Sanitizer, case: Case) -> Case:
    after = tuple(replace(earlier, sanitizer=tool) for earlier in case.after)
    return replace(case, sanitizer=tool, after=after, repeats=1)


def replay_case(
    worker: Worker,
    path: Path,
    case: Case,
    report: Report,
    on_unconfirmed: Callable[[Finding], None] | None = None,
) -> Outcome:
    """A failure in a used process is tried again in a fresh one.

    If that is cut short, the first failure goes to `on_unconfirmed`, or else into the report.
    """
    op, fresh = worker.op, not worker.history
    key = f"{op.name}/{content_hash(op, case)}"
    outcome = run_case(worker, case)
    try:
        if outcome.fault and not fresh:  # an earlier case may have left something behind
            worker.stop()
            again = run_case(worker, case)
            if not again.fault:
                report.notes[f"{path} failed after other cases, but not in a fresh process"] += 1
            outcome = again if again.fault else outcome
    except (KeyboardInterrupt, SetupError):
        if outcome.fault:
            finding = replace(replayed_finding(worker, path, case, outcome), failures=0, runs=0)
            (on_unconfirmed or report.findings.append)(finding)
        raise
    finally:
        family = f"sanitizer: {case.sanitizer}" if case.sanitizer else f"operation: {op.name}"
        report.count(outcome, [family], key)
        report.replayed += not outcome.skipped
    return outcome


def replayed_finding(worker: Worker, path: Path, case: Case, outcome: Outcome) -> Finding:
    return replace(finding_of(worker.op, worker, case, outcome), case=str(path), replayed=True)
