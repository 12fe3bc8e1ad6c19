"""One entry of the gate on one device: its known cases, its corpus, and then the search."""

import math
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.operation import Operation
from kernelfuzz._core.project import Entry, Known, Project
from kernelfuzz._core.report import Finding, Report
from kernelfuzz._engine.corpus import folders
from kernelfuzz._engine.corpus.files import load_case
from kernelfuzz._engine.execute.devices import describe_device
from kernelfuzz._engine.execute.worker import OutOfTime, Worker
from kernelfuzz._engine.search.budget import Budget
from kernelfuzz._engine.search.campaign import Campaign, keeping_findings
from kernelfuzz._engine.search.replay import replay_case, replayed_finding
from kernelfuzz._engine.search.stream import as_spec
from kernelfuzz._engine.search.triage import Triage
from kernelfuzz._tools.gate.dependencies import real
from kernelfuzz._tools.like import open_any


@dataclass(frozen=True)
class Task:
    name: str  # of the entry
    devices: list[str]  # any one of these, which are alike; none stands for a host's own
    seed: int
    alpha: float
    strict: bool = False  # its time was given by --time, and is a deadline


def _symptom(cause: str) -> str:
    """An exception's line moves with every edit above it."""
    return re.sub(r":\d+$", "", cause)


def known_causes(op: Operation, entry: Entry) -> dict[Path, tuple[Known, str]]:
    causes = {}
    for known in entry.known:
        its_op, _, found = load_case(Path(known.case))
        if its_op.name != op.name:
            raise SetupError(f"{known.case} is a case of {its_op.name}, not of {op.name}")
        if not known.reason.strip():
            raise SetupError(f"the known case {known.case} needs a reason")
        if not (cause := known.cause or str(found.get("cause", ""))):
            raise SetupError(f"{known.case} records no cause, so its entry needs one")
        causes[real(known.case)] = known, _symptom(cause)
    return causes


def _replay(triage: Triage, entry: Entry, corpus: Path) -> None:
    worker, report = triage.worker, triage.report
    listed = known_causes(worker.op, entry)
    saved = partial(folders.cases_of, worker.op.name, worker.op.bundled)
    own = [Path(known.case) for known in entry.known] + saved(corpus)
    names = {path.name for path in own}
    shipped = [path for path in saved(folders.BUNDLED) if path.name not in names]

    def marked(finding: Finding) -> Finding:
        known, cause = listed.get(real(finding.case), (None, ""))
        if known and cause == _symptom(finding.cause):
            finding.known = known.reason
        elif known:
            report.notes[f"{finding.case} is known for another cause: {cause}"] += 1
        return finding

    def keep_unconfirmed(finding: Finding) -> None:
        report.findings.append(marked(finding))

    for resolved, path in {real(path): path for path in own + shipped}.items():
        op, case, _ = load_case(path)
        if op.name != worker.op.name:
            raise SetupError(f"{path} is a case of {op.name}, not of {worker.op.name}")
        outcome = replay_case(worker, path, case, report, keep_unconfirmed)
        if outcome.fault is None:
            if resolved in listed and not outcome.skipped:
                report.mended.append(listed[resolved][0].case)
        elif path in shipped and not case.after and case.repeats == 1:
            # It came of another kernel's fault, so it is shrunk and saved for this one's.
            triage.add(as_spec(op, case, path.stem, f"shipped case {path.name}"), outcome, ())
        else:
            triage.adopt(marked(replayed_finding(worker, path, case, outcome)), case, outcome.fault)


def check(
    project: Project,
    task: Task,
    device: str,
    seconds: float,
    corpus: Path,
    on_finding: Callable[[Finding], None] = lambda finding: None,
) -> Report:
    """New cases go to `corpus`. A set-up error is among the report's errors."""
    entry, started = project.targets[task.name], time.monotonic()
    about = {"device": describe_device(device)}
    report = Report(entry.op or task.name, entry.target, device, about, task.seed)
    budget = Budget(wall_seconds=seconds, strict=task.strict)
    with keeping_findings(report):
        require_gpu(project, task.name, device)
        op, loading = (
            open_any(entry.op or task.name, entry.like, entry.fixed, entry.target),
            budget.loading_seconds,
        )
        with Worker(op, entry.target, device, task.alpha, loading_seconds=loading) as worker:
            report.op, report.environment = op.name, worker.environment
            triage = Triage(worker, report, corpus, on_finding)
            try:
                worker.deadline = started + loading
                _replay(triage, entry, Path(project.corpus))
                worker.deadline, report.seconds = math.inf, time.monotonic() - started
                seeds = folders.saved_cases(op.name, project.corpus)
                Campaign([triage], task.seed, budget, seed_cases=seeds, extras=["checksums"]).run()
            except OutOfTime:
                late = f"the saved cases were not replayed within {loading:.0f} s"
                report.errors.append(f"{late}: give it more --time")
            finally:
                report.seconds = report.seconds or time.monotonic() - started
                triage.report_waiting()
    if not (report.cases or report.errors or report.interrupted):
        report.errors.append(f"nothing was checked: {next(iter(report.skipped), 'no case fits')}")
    report.name = task.name
    return report


def require_gpu(project: Project, name: str, device: str) -> None:
    if device == "cpu" and (project.require_gpu or project.targets[name].require_gpu):
        raise SetupError(
            f"{name} has to be checked on a GPU (require_gpu), but there is none to use"
        )
