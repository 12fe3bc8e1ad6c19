"""`kernelfuzz diff`: two targets on the same cases, each judged under its own contract."""

import secrets
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import torch

from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.operation import Operation
from kernelfuzz._core.outcome import Outcome
from kernelfuzz._core.report import Report, exit_status
from kernelfuzz._engine.corpus.files import load_case
from kernelfuzz._engine.corpus.folders import saved_cases
from kernelfuzz._engine.execute.devices import resolve_device
from kernelfuzz._engine.execute.worker import Worker
from kernelfuzz._engine.search.budget import GRACE_SECONDS, Budget
from kernelfuzz._engine.search.campaign import Campaign, begin
from kernelfuzz._engine.search.confirm import run_case
from kernelfuzz._engine.search.stream import CaseSpec
from kernelfuzz._ops.catalogue import open_operation
from kernelfuzz._report import text
from kernelfuzz._report.console import print_errors
from kernelfuzz._report.outputs import Outputs
from kernelfuzz._report.progress import progress
from kernelfuzz._tools.compare.difference import ROUNDING, by_checksums, difference


@dataclass
class _Tally:
    op: Operation
    identical: int = 0
    differences: Counter[str] = field(default_factory=Counter)  # both are right
    ulps: int = 0
    failed: int = 0  # in either

    def add(self, spec: CaseSpec, outcomes: list[Outcome]) -> None:
        a, b = outcomes
        if a.fault or b.fault:
            self.failed += 1
        elif a.result and b.result and a.result.output == b.result.output:
            self.identical += 1
        elif a.answer and b.answer:
            how, ulps = difference(self.op, spec.expand(torch.device("cpu")), a.answer, b.answer)
            self.differences[how] += 1
            self.ulps = max(self.ulps, ulps)
        elif a.result and b.result:
            self.differences[by_checksums(self.op.verdict.leeway, [a.result, b.result])] += 1

    @property
    def cases(self) -> int:
        return self.identical + self.differences.total() + self.failed

    def how(self, name: str) -> str:
        return (
            f"{name}, by up to {text.counted(self.ulps, 'ulp')}"
            if name == ROUNDING and self.ulps
            else name
        )


def _verdict(tally: _Tally, a: Report, b: Report) -> tuple[str, str]:
    """In a word for the report, and in a sentence."""
    if a.findings and b.findings:
        return "both wrong", "both are wrong"
    for letter, report in (("A", a), ("B", b)):
        if report.findings:
            return f"{letter} wrong", f"{letter} is wrong: {text.printable(report.target)}"
    if a.errors or a.interrupted or not tally.cases:
        return "undecided", "undecided, as the run did not finish"
    if tally.differences:
        ways = "; ".join(tally.how(name) for name, _ in tally.differences.most_common())
        return "different", f"different, but both are right: {ways}"
    return "identical", f"identical, bit for bit, on {text.counted(tally.identical, 'case')}"


def _second_opinion(other: Worker, path: str) -> str:
    try:
        if not path:
            raise SetupError("it was not saved")
        outcome = run_case(other, load_case(Path(path))[1])
    except SetupError as error:
        return f"cannot run this case: {error}"
    except KeyboardInterrupt:
        return "was not tried on this case, as the run ended first"
    if outcome.skipped:
        return f"does not take this case: {outcome.skipped}"
    return f"fails too: {outcome.fault.cause}" if outcome.fault else "is right on this case"


def diff(
    *,
    op: str,
    a: str,
    b: str,
    device: str | None,
    seed: int | None,
    budget: Budget,
    corpus: Path,
    outputs: Outputs,
    alpha: float,
    stop_at_first: bool,
) -> int:
    operation, device = open_operation(op, a, b), resolve_device(device)
    seed = secrets.randbits(32) if seed is None else seed
    tally, loading = _Tally(operation), budget.loading_seconds
    with (
        Worker(operation, a, device, alpha / 2, loading_seconds=loading) as first,
        Worker(operation, b, device, alpha / 2, loading_seconds=loading) as second,
    ):
        triages = [begin(worker, seed, corpus) for worker in (first, second)]
        reports = [triage.report for triage in triages]
        for letter, report in zip("AB", reports, strict=True):
            print(f"{letter}  {text.heading(report)}", flush=True)
        deadline = time.monotonic() + budget.wall_seconds + GRACE_SECONDS
        with progress(budget) as on_progress:
            Campaign(
                triages,
                seed,
                budget,
                seed_cases=saved_cases(operation.name, corpus),
                stop_at_first=stop_at_first,
                extras=("checksums", "answer"),
                on_progress=on_progress,
                on_outcomes=tally.add,
            ).run()
        if budget.strict:
            first.deadline = second.deadline = deadline
        for letters, report, other in zip(("AB", "BA"), reports, (second, first), strict=True):
            for finding in report.findings:
                print(f"\n{letters[0]}  {text.finding_text(finding)}", flush=True)
                print(f"  {letters[1]} {text.printable(_second_opinion(other, finding.case))}")
    if not (tally.cases or reports[0].errors or reports[0].interrupted):
        reports[0].errors.append("nothing was checked: there was no case that both targets take")
    for report in reports:
        print_errors(report)
    word, sentence = _verdict(tally, *reports)
    rows = {"identical": tally.identical}
    rows |= {f"both right: {tally.how(how)}": n for how, n in tally.differences.most_common()}
    rows |= {f"{x} failed": r.failed for x, r in zip("AB", reports, strict=True) if r.failed}
    print(
        f"\n{text.counted(tally.cases, 'case')} in {reports[0].seconds:.1f} s\n{text.table(rows)}"
    )
    for letter, report in zip("AB", reports, strict=True):
        for line in text.remarks(report):
            print(f"{letter}  {line}")
    print(f"\n{sentence}")
    counts = {"identical": tally.identical, "differences": dict(tally.differences)}
    outputs.write(reports, sentence, verdict=word, **counts, ulps=tally.ulps)
    return exit_status(reports)
