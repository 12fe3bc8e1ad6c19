"""One run: cases go to the worker until the budget is spent, and failures go to triage."""

import contextlib
import math
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from kernelfuzz._core import interrupts
from kernelfuzz._core.case import SANITIZERS, Sanitizer
from kernelfuzz._core.errors import SetupError, one_line
from kernelfuzz._core.outcome import Outcome
from kernelfuzz._core.report import Finding, Report
from kernelfuzz._engine.execute import sanitizer
from kernelfuzz._engine.execute.exceptions import OUT_OF_MEMORY
from kernelfuzz._engine.execute.messages import Extra
from kernelfuzz._engine.execute.servers import start_ahead
from kernelfuzz._engine.execute.worker import OutOfTime, Worker
from kernelfuzz._engine.search import stream
from kernelfuzz._engine.search.budget import GRACE_SECONDS, WHOLE, Budget, Shard, timer
from kernelfuzz._engine.search.coverage import Coverage
from kernelfuzz._engine.search.plan import Plan
from kernelfuzz._engine.search.sanitizing import Sanitizing
from kernelfuzz._engine.search.shrink import HASTY
from kernelfuzz._engine.search.triage import Triage

# After this many cases or empty groups in a row, a contract is taken to accept nothing.
_BARREN = 5000
# With unexplained failures of this many groups in hand, more searching has less to add.
_BACKLOG = 24
_MOST_TOO_WIDE = 0.95  # of all elements


def begin(
    worker: Worker,
    seed: int | None,
    corpus: Path,
    on_finding: Callable[[Finding], None] = lambda finding: None,
) -> Triage:
    """One target's part in a run, with an empty report."""
    report = Report(worker.op.name, worker.target, worker.device, worker.environment, seed)
    return Triage(worker, report, corpus, on_finding)


def fuzz(
    worker: Worker,
    seed: int,
    budget: Budget,
    corpus: Path,
    *,
    on_finding: Callable[[Finding], None] = lambda finding: None,
    **options: Any,
) -> Report:
    """Returns what was found, also after Ctrl-C or a set-up error. `options` are a Campaign's."""
    triage = begin(worker, seed, corpus, on_finding)
    Campaign([triage], seed, budget, **options).run()
    return triage.report


@dataclass
class Campaign:
    """Gives every target the same cases, in step. All are of one operation and one device."""

    triages: Sequence[Triage]
    seed: int
    budget: Budget
    shard: Shard = WHOLE
    seed_cases: Sequence[Path] = ()  # to mutate
    stop_at_first: bool = False
    sanitize: bool = False  # after the search, some of its cases go under compute-sanitizer
    extras: Collection[Extra] = ()
    on_progress: Callable[[Report, str], None] = lambda report, activity: None
    on_outcomes: Callable[[stream.CaseSpec, list[Outcome]], None] = lambda spec, outcomes: None

    def __post_init__(self) -> None:
        self._report = self.triages[0].report
        if self.sanitize:
            sanitizer.require(self._report.device)
            if not self.budget.strict:
                self.budget = replace(self.budget, wall_seconds=2 * self.budget.wall_seconds)
        self._started, self._cases_before = time.monotonic(), self._report.cases
        self._shrinking = self._compiling_to_shrink = 0.0
        self._compiled_before = self._compiling()
        self._too_late = timer(self.budget.wall_seconds)
        self._past_grace = timer(self.budget.wall_seconds + GRACE_SECONDS)
        workers = [triage.worker for triage in self.triages]
        self._plan = Plan(workers, self.seed, self.shard, self.seed_cases)
        self._coverage = {triage.worker: Coverage() for triage in self.triages}
        self._sanitizing = {triage.worker: Sanitizing(triage) for triage in self.triages}
        self._forced = Counter[Worker]()  # cases judged at sizes that were set and not drawn

    def run(self) -> None:
        if self.budget.strict:
            self._set_deadline(self._started + self.budget.wall_seconds + GRACE_SECONDS)
        tools = SANITIZERS if self.sanitize else ()
        with keeping_findings(self._report), _as_in_a_worker():
            try:
                for tool in tools:
                    start_ahead(self._report.device, tool)
                self._search()
                for number, tool in enumerate(() if self._found_enough() else tools):
                    self._sanitize(tool, self._seconds_left() / (len(tools) - number + 1))
                for triage in self.triages:
                    self._shrink_the_rest(triage)
            except OutOfTime:
                self._note_the_deadline()
        self._set_deadline(math.inf)
        for triage in self.triages:
            self._conclude(triage)

    def _search(self) -> None:
        searched_enough = timer(
            self.budget.seconds,
            lambda: self._compiling() + self._shrinking - self._compiling_to_shrink,
        )
        half_time = timer(self.budget.wall_seconds / 2 if self.sanitize else math.inf)
        is_late = timer(self.budget.wall_seconds * 3 / 4)
        lookahead = self._plan.lookahead
        with contextlib.closing(self._plan.groups()) as groups:
            for spec in self._while_fruitful(groups):
                outcomes = [self._try(triage, spec) for triage in self.triages]
                self._plan.note(spec, outcomes)
                self.on_outcomes(spec, outcomes)
                for triage in self.triages:
                    while triage.waiting and self._shrinking_is_due() and not self._done():
                        may_wait = triage is self.triages[0] and not is_late()
                        if may_wait and triage.waits_for_helpers(lookahead):
                            break
                        self._shrink_next(triage)
                self.on_progress(self._report, "searching")
                is_over = searched_enough() or half_time() or self._done()
                if is_over or self._searched() >= self.budget.cases:
                    break

    def _sanitize(self, tool: Sanitizer, seconds: float) -> None:
        out_of_time = timer(seconds)
        for sanitizing in self._sanitizing.values():
            self.on_progress(sanitizing.triage.report, f"under {tool}")
            for _ in sanitizing.under(tool):
                if out_of_time():
                    break

    def _shrink_the_rest(self, triage: Triage) -> None:
        while not self._found_enough():
            if self._too_late():
                triage.set_repeats_aside()
            if not triage.waiting or (self._past_grace() and triage.report.new_findings):
                return
            self._shrink_next(triage)

    def _set_deadline(self, deadline: float) -> None:
        for triage in self.triages:
            triage.worker.deadline = deadline

    def _note_the_deadline(self) -> None:
        if self._searched():
            self._report.notes["the time ran out while a case was running"] += 1
            return
        why = ", while the target was compiling or waiting for a build" * (self._compiling() >= 1)
        self._report.errors.append(f"the time ran out before any new case was judged{why}")

    def _while_fruitful(self, groups: Iterator[list[stream.CaseSpec]]) -> Iterator[stream.CaseSpec]:
        report, barren = self._report, 0
        for group in groups:
            self.triages[0].worker.check()
            judged = report.cases
            yield from self._plan.taken(group)
            barren = 0 if report.cases > judged else barren + max(len(group), 1)
            if barren >= _BARREN:
                why = "stopped early: the contract leaves no input that fits this device"
                report.notes[why] += 1
                return

    def _try(self, triage: Triage, spec: stream.CaseSpec) -> Outcome:
        worker, history = triage.worker, tuple(triage.worker.history)
        patience = HASTY if triage.knows_a_hang else 1
        extras, following = (*self.extras, "trace"), self._plan.upcoming()
        outcome = worker.run(
            spec, effort=spec.effort, patience=patience, extras=extras, following=following
        )
        self._sanitizing[worker].offer(spec, outcome, self._coverage[worker].add(outcome))
        if spec.forced and outcome.skipped:  # that says nothing about the run's own inputs
            return outcome
        outcome = self._plan.excused(spec, outcome)
        self._forced[worker] += bool(spec.forced) and not outcome.skipped
        key = f"{worker.op.name}/{spec.key}" if "checksums" in self.extras else ""
        triage.report.count(outcome, _families(spec) | outcome.families, key)
        if outcome.fault:
            triage.add(spec, outcome, history)
        return outcome

    def _searched(self) -> int:
        return self._report.cases - self._cases_before

    def _seconds_left(self) -> float:
        return self._started + self.budget.wall_seconds - time.monotonic()

    def _compiling(self) -> float:
        return sum(triage.worker.compile_seconds for triage in self.triages)

    def _found_enough(self) -> bool:
        return self.stop_at_first and any(triage.report.new_findings for triage in self.triages)

    def _done(self) -> bool:
        return self._too_late() or self._found_enough()

    def _shrinking_is_due(self) -> bool:
        """It has to leave time for searching, or the first faults would hide the rest.

        Waiting for a compiler is no search, so that time goes only to a symptom that is untold.
        """
        groups = sum(len({one.spec.group for one in triage.waiting}) for triage in self.triages)
        share = 0.5 if groups < _BACKLOG else 0.75
        seconds = time.monotonic() - self._started
        if not any(triage.has_a_new_symptom for triage in self.triages):
            seconds -= self._compiling() - self._compiled_before - self._compiling_to_shrink
        return self._shrinking <= share * seconds

    def _shrink_next(self, triage: Triage) -> None:
        self.on_progress(triage.report, "shrinking")
        since, compiled = time.monotonic(), self._compiling()
        left = self._seconds_left()
        # Under a deadline, the second half of the grace is kept for confirming.
        left = left + GRACE_SECONDS / 2 if self.budget.strict else max(left, 0) + GRACE_SECONDS
        lookahead = self._plan.lookahead if triage is self.triages[0] else None
        triage.shrink_next(self.budget.shrink_seconds, timer(left), lookahead)
        self._shrinking += time.monotonic() - since
        self._compiling_to_shrink += self._compiling() - compiled

    def _conclude(self, triage: Triage) -> None:
        report = triage.report
        if not (self.stop_at_first and report.new_findings):
            with keeping_findings(self._report):
                triage.report_waiting()
        if kills := triage.worker.kills:
            report.notes["the worker was killed from outside, and its case was run again"] = kills
        if report.skipped[OUT_OF_MEMORY] > report.cases - self._forced[triage.worker]:
            report.errors.append("most cases ran out of memory, so too little was checked")
        if self.sanitize:
            sanitizer.conclude(report)
        sharp = report.sharpness
        if sharp and sharp.too_wide > _MOST_TOO_WIDE * sharp.elements and not report.findings:
            report.errors.append(
                "nothing was checked: nearly every bound was too wide to show a fault"
            )
        report.unreached = self._coverage[triage.worker].unreached()
        report.shard = "" if self.shard == WHOLE else str(self.shard)
        report.seconds += time.monotonic() - self._started
        report.compile_seconds = triage.worker.compile_seconds


@contextlib.contextmanager
def keeping_findings(report: Report) -> Iterator[None]:
    """Whatever ends the block becomes part of the report, which can then still be written."""
    interrupts.defer()
    try:
        yield
    except KeyboardInterrupt:
        report.interrupted = True
    except SetupError as error:
        report.errors.append(str(error))
    except Exception as error:
        traceback.print_exc()
        report.errors.append(f"internal error: {one_line(error)}")


@contextlib.contextmanager
def _as_in_a_worker() -> Iterator[None]:
    """The parent makes cases too, so it keeps subnormals, whatever its caller has set.

    It takes one thread: while workers fill the cores, each step of torch's pool waits for a turn.
    """
    threads, flushes = torch.get_num_threads(), sys.float_info.min / 2 == 0
    torch.set_num_threads(1)
    torch.set_flush_denormal(False)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        torch.set_flush_denormal(flushes)


def _families(spec: stream.CaseSpec) -> set[str]:
    sizes = {
        f"{axis}: {_size_class(value)}" if type(value) is int else f"{axis}: {_word(value)}"
        for axis, value in spec.shape.items()
        if not isinstance(value, tuple)  # a size for each request is too much to list
    }
    kinds = {kind for layout in spec.layouts.values() for kind in layout.kinds()} or {"packed"}
    return {*filter(None, [spec.origin]), *sizes, *(f"layout: {kind}" for kind in kinds)}


def _word(value: object) -> str:
    return "not passed" if value is None else str(value).removeprefix("torch.")


def _size_class(size: int) -> str:
    top = next(8**power for power in range(22) if size <= 8**power)
    return str(size) if size <= 1 else f"{top // 8 + 1}-{top}"
