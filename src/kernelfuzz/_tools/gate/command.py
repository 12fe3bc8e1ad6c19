"""`kernelfuzz gate`."""

import contextlib
import traceback
from collections.abc import Sequence
from pathlib import Path

from kernelfuzz._core import interrupts
from kernelfuzz._core.errors import SetupError, one_line
from kernelfuzz._core.project import Project, find_project
from kernelfuzz._core.report import Report
from kernelfuzz._core.writing import prepare_folder, write_atomically, write_each
from kernelfuzz._engine.execute.devices import devices_by_kind, resolve_device
from kernelfuzz._report import text
from kernelfuzz._report.console import print_errors
from kernelfuzz._report.outputs import Outputs
from kernelfuzz._tools.gate import running
from kernelfuzz._tools.gate.changes import change_since, head_seed
from kernelfuzz._tools.gate.check import Task, require_gpu
from kernelfuzz._tools.gate.junit import junit
from kernelfuzz._tools.gate.markdown import markdown
from kernelfuzz._tools.gate.selection import operations_of, touched
from kernelfuzz._tools.gate.verdict import REFUSAL_HINT, Verdict, entry_for, fixed_in_words


def gate(
    *,
    base: str | None,
    devices: Sequence[str],
    seed: int | None,
    seconds: float | None,
    workers: int,
    hosts: Sequence[str],
    alpha: float,
    outputs: Outputs,
    junit_path: Path | None,
    markdown_path: Path | None,
) -> int:
    for path in filter(None, (junit_path, markdown_path)):
        prepare_folder(path.parent)
    verdict = Verdict()
    try:
        interrupts.defer()
        if (found := find_project()) is None:
            raise SetupError("no pyproject.toml here or above has a [tool.kernelfuzz] table")
        folder, project = found
        with contextlib.chdir(folder):
            kinds = [[]] if hosts else _devices(project, devices)
            names = _select(project, base, verdict)
            seed = head_seed() if seed is None else seed
            share, strict = alpha / max(len(names), 1) / len(kinds), seconds is not None
            tasks = [Task(name, kind, seed, share, strict) for name in names for kind in kinds]
            seconds = seconds or project.budget
            reports = running.in_turn(project, tasks, seconds)
            if tasks and (hosts or workers > 1):
                reports = running.in_parallel(project, tasks, seconds, workers, hosts)
            for report in reports:
                verdict.reports.append(report)
                _print_run(report)
    except SetupError as error:
        verdict.error = str(error)
    except KeyboardInterrupt:
        verdict.error = "it was interrupted"
    except Exception as error:
        traceback.print_exc()
        verdict.error = f"internal error: {one_line(error)}"
    # These are written after an error too, or an earlier run's might pass for this one's.
    more = {"verdict": verdict.headline, "status": verdict.status}
    summary = markdown(verdict).encode()
    write_each(
        lambda: outputs.write(verdict.reports, verdict.headline, **more),
        lambda: write_atomically(junit_path, junit(verdict)) if junit_path else None,
        lambda: write_atomically(markdown_path, summary) if markdown_path else None,
    )
    if verdict.error:
        raise SetupError(verdict.error)
    _print_end(verdict)
    return verdict.status


def _devices(project: Project, named: Sequence[str]) -> list[list[str]]:
    """Every target is checked on one device of each list."""
    kinds = [[device] for device in dict.fromkeys(map(resolve_device, named))] or devices_by_kind()
    for name in project.targets:
        for alike in kinds:
            require_gpu(project, name, alike[0])
    return kinds


def _select(project: Project, base: str | None, verdict: Verdict) -> list[str]:
    change = None if base is None else change_since(base)
    operations = operations_of(project)
    if change is None:
        return list(project.targets)
    reasons = touched(project, operations, change)
    verdict.since = change.since
    verdict.untouched = [name for name in project.targets if name not in reasons]
    files = text.counted(len(set(change.changed)), "file")
    rows = {
        n: f"touched by {reasons[n]}" if n in reasons else "not touched" for n in project.targets
    }
    print(f"{files} changed since {text.printable(change.since)}\n{text.table(rows)}", flush=True)
    return list(reasons)


def _print_run(report: Report) -> None:
    print(f"\n{text.heading(report)}")
    failing = sum(finding.replayed for finding in report.new_findings)
    regressions = f", of which {failing} of this repository's fail" if failing else ""
    print(f"replayed {text.counted(report.replayed, 'saved case')}{regressions}")
    for finding in report.findings:
        lead = "known" if finding.known else "new, in replay" if finding.replayed else "new"
        print(f"\n({lead}) {text.finding_text(finding)}")
    for line in fixed_in_words(report):
        print(text.printable(line))
    print(text.summary(report), flush=True)
    print_errors(report)


def _print_end(verdict: Verdict) -> None:
    # Several devices may fail on one case.
    entries = dict.fromkeys(
        entry_for(report.name, finding)
        for report in verdict.reports
        for finding in report.new_findings
        if finding.case
    )
    if entries:
        print("\nFix the kernel and commit the case. Or, to tolerate a finding, list it with")
        print("a reason in pyproject.toml:", *entries, sep="\n\n")
    if any(report.refusals for report in verdict.reports):
        print(f"\n{REFUSAL_HINT}")
    print(f"\n{text.printable(verdict.headline)}")
