"""One run: drafts go to the worker until the budget is spent, and failures go to triage."""

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from kernelfuzz._corpus.folders import prepare_folder
from kernelfuzz._errors import SetupError
from kernelfuzz._execute.exceptions import OUT_OF_MEMORY
from kernelfuzz._execute.worker import Worker
from kernelfuzz._generate import stream
from kernelfuzz._report.model import Finding, Report
from kernelfuzz._search.budget import Budget, timer
from kernelfuzz._search.lookahead import looking_ahead, spare_cores
from kernelfuzz._search.shrink import HASTY
from kernelfuzz._search.triage import Triage

# A finding that is in hand when time runs out still gets this long to shrink.
_GRACE_SECONDS = 10
# After this many drafts or empty groups in a row, a contract is taken to accept nothing.
_BARREN = 5000
# A CPU target that has launched no Triton kernel in this many cases is plain torch, and fast.
_PROBATION = 8
# With this many unexplained failures in hand, more searching has less to add.
_BACKLOG = 24


def fuzz(
    worker: Worker,
    seed: int,
    budget: Budget,
    corpus: Path,
    *,
    stop_at_first: bool = False,
    on_progress: Callable[[Report, str], None] = lambda report, activity: None,
    on_finding: Callable[[Finding], None] = lambda finding: None,
) -> Report:
    """Returns what was found, also after Ctrl-C or a set-up error."""
    prepare_folder(corpus)
    report = Report(worker.op.name, worker.target, worker.device, worker.environment, seed)
    started = time.monotonic()
    triage_seconds = triage_compiling = 0.0
    searched_enough = timer(
        budget.seconds, lambda: worker.compile_seconds + triage_seconds - triage_compiling
    )
    too_late = timer(budget.wall_seconds)
    past_grace = timer(budget.wall_seconds + _GRACE_SECONDS)
    triage = Triage(worker, report, corpus, budget.shrink_seconds, past_grace, on_finding)
    interpreted = False

    def pace() -> stream.Pace:
        if worker.device != "cpu":
            return stream.GPU
        return stream.INTERPRETER if interpreted or report.cases < _PROBATION else stream.CPU

    def done() -> bool:
        return too_late() or (stop_at_first and bool(report.findings))

    def shrinking_is_due() -> bool:
        """It has to leave time for searching, or the first faults would hide the rest."""
        share = 0.5 if len(triage.waiting) < _BACKLOG else 0.75
        return triage_seconds <= share * (time.monotonic() - started)

    def shrink_next() -> None:
        nonlocal triage_seconds, triage_compiling
        on_progress(report, "shrinking")
        since, compiled = time.monotonic(), worker.compile_seconds
        triage.shrink_next()
        triage_seconds += time.monotonic() - since
        triage_compiling += worker.compile_seconds - compiled

    groups = stream.drafts(worker.op, worker.contract, seed, pace)
    if worker.device != "cpu" and spare_cores() > 0:
        groups = looking_ahead(worker, groups, spare_cores(), lambda: report.failed > 0)
    with _keeping_findings(report), contextlib.closing(groups):
        for draft in _while_fruitful(groups, report):
            history = tuple(worker.history)
            outcome = worker.run(
                draft, effort=draft.effort, patience=HASTY if triage.knows_a_hang else 1
            )
            interpreted |= outcome.interpreted
            report.count(outcome, _coverage(draft))
            if outcome.fault:
                triage.add(draft, outcome, history)
            while triage.waiting and shrinking_is_due() and not done():
                shrink_next()
            on_progress(report, "searching")
            if report.cases >= budget.cases or searched_enough() or done():
                break
        groups.close()
        while triage.waiting and not (report.findings and done()):
            shrink_next()
    if triage.waiting and not stop_at_first:
        report.notes["a failure was left unshrunk, and may be another fault"] += len(triage.waiting)
    if report.skipped[OUT_OF_MEMORY] > report.cases:
        report.errors.append("most cases ran out of memory, so too little was checked")
    report.seconds = time.monotonic() - started
    report.compile_seconds = worker.compile_seconds
    return report


@contextlib.contextmanager
def _keeping_findings(report: Report) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        report.interrupted = True
    except SetupError as error:
        report.errors.append(str(error))


def _while_fruitful(groups: Iterator[list[stream.Draft]], report: Report) -> Iterator[stream.Draft]:
    barren = 0
    for group in groups:
        judged = report.cases
        yield from group
        barren = 0 if report.cases > judged else barren + max(len(group), 1)
        if barren >= _BARREN:
            report.notes["stopped early: the contract leaves no input that fits this device"] += 1
            return


def _coverage(draft: stream.Draft) -> set[str]:
    sizes = {
        f"{axis}: {_size_class(value)}" if type(value) is int else f"{axis}: {_word(value)}"
        for axis, value in draft.shape.items()
    }
    kinds = {kind for layout in draft.layouts.values() for kind in layout.kinds()} or {"packed"}
    return {*draft.recipe.families(), *sizes, *(f"layout: {kind}" for kind in kinds)}


def _word(value: object) -> str:
    return "neither" if value == "" else str(value).removeprefix("torch.")


def _size_class(size: int) -> str:
    top = next(8**power for power in range(22) if size <= 8**power)
    return str(size) if size <= 1 else f"{top // 8 + 1}-{top}"
