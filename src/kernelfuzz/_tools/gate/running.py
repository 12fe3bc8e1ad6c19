"""Runs the gate's tasks: one after another in this process, or through pytest-xdist."""

import contextlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from kernelfuzz._core import interrupts
from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.project import Project
from kernelfuzz._core.report import Report
from kernelfuzz._engine.execute.heartbeat import TICK
from kernelfuzz._report.documents import read_reports
from kernelfuzz._tools.gate.check import Task, check


def in_turn(project: Project, tasks: Sequence[Task], seconds: float) -> Iterator[Report]:
    for task in tasks:
        report = check(project, task, task.devices[0], seconds / len(tasks), Path(project.corpus))
        yield report
        if report.interrupted:
            return


def in_parallel(
    project: Project, tasks: Sequence[Task], seconds: float, workers: int, hosts: Sequence[str]
) -> Iterator[Report]:
    """Local workers share the tasks. Each of the `hosts` runs them all, on its own device."""
    each = seconds / -(-len(tasks) // (1 if hosts else workers))
    plan = json.dumps({"seconds": each, "tasks": [asdict(task) for task in tasks]})
    spread = ["--dist=each", *(f"--tx={host}" for host in hosts)] if hosts else [f"-n{workers}"]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "runs.json")
        words = [
            *("--pyargs", "kernelfuzz._pytest.gate_suite", "-q", "--tb=line", *spread),
            # The project's own pytest settings are for its own tests.
            *("--config-file=/dev/null", "--rootdir=.", "--noconftest", "-pno:cacheprovider"),
            *(f"--fuzz-gate={plan}", f"--fuzz-corpus={project.corpus}", f"--fuzz-json={path}"),
        ]
        status, output = _run_pytest(words)
        reports = read_reports(path) if path.exists() else []
    yield from reports
    if status or len(reports) < len(tasks):
        if any(report.interrupted for report in reports):
            return
        interrupts.check()
        lines = output.strip().splitlines()
        told = [line for line in lines if line.startswith(("FAILED", "ERROR", "INTERNALERROR"))]
        raise SetupError(f"pytest-xdist did not finish every task: {(told or lines or [''])[-1]}")


def _run_pytest(words: Sequence[str]) -> tuple[int, str]:
    """A signal is passed on, and pytest is waited for, as its workers may hold findings."""
    command, told = [sys.executable, "-m", "pytest", *words], False
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    try:
        while True:
            with contextlib.suppress(subprocess.TimeoutExpired):
                output = process.communicate(timeout=TICK)[0]
                return process.returncode, output.decode(errors="replace")
            if interrupts.requested() and not told:
                process.terminate()
                told = True
    finally:
        process.kill()
