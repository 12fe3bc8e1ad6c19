"""What the commands for one target do. Those that judge something return the exit status."""

import secrets
import sys
from collections.abc import Callable
from pathlib import Path

from kernelfuzz import _registry
from kernelfuzz._adapters import adapters
from kernelfuzz._corpus import folders
from kernelfuzz._execute.devices import available_devices, describe_device, resolve_device
from kernelfuzz._execute.worker import Worker
from kernelfuzz._imports import import_source
from kernelfuzz._operation import Operation
from kernelfuzz._operations import NAMES, find_operation
from kernelfuzz._report import text
from kernelfuzz._report.documents import read_reports
from kernelfuzz._report.model import Finding, Report, exit_status
from kernelfuzz._report.outputs import Outputs
from kernelfuzz._report.progress import progress
from kernelfuzz._search.budget import Budget, Shard
from kernelfuzz._search.campaign import fuzz


def list_everything() -> None:
    devices = available_devices()
    print(f"devices\n{text.table({device: describe_device(device) for device in devices})}")
    if devices == ["cpu"]:
        print("  cuda cannot run here: torch sees no GPU")
    _registry.import_configured()
    for op in map(find_operation, (*NAMES, *_registry.DEFINED)):
        rows = {}
        for name, adapter in adapters(op.name).items():
            reason = adapter.why_unavailable(devices[0])
            state = f"cannot run here: {reason}" if reason else "installed"
            rows[name] = f"{state} ({adapter.verified})"
        print(f"\n{op.name}{op.signature}: {op.summary}\n{text.table(rows)}".rstrip())


def open_operation(op: str, *targets: str) -> Operation:
    """`op` is a name, or file.py:name or module:name. A target's module may define it too."""
    source, _, name = op.rpartition(":")
    if source:
        import_source(source)
    _registry.offer(*targets)
    return find_operation(name)


def print_finding(finding: Finding) -> None:
    print(f"\n{text.finding_text(finding)}", flush=True)


def print_errors(report: Report) -> None:
    for error in report.errors:
        print(f"kernelfuzz: {text.printable(error)}", file=sys.stderr, flush=True)


def finish(report: Report, outputs: Outputs, recap: bool = False) -> int:
    """With `recap`, the findings are named again, as other output has pushed them up."""
    again = [f"{text.recap(finding)}\n" for finding in report.findings if recap]
    print(*text.remarks(report), *again, text.verdict(report), sep="\n", flush=True)
    if not (report.cases or report.errors or report.interrupted):
        reason = next(iter(report.skipped), "there was no case")
        report.errors.append(f"nothing was checked: {reason}")
    print_errors(report)
    outputs.write(report)
    return exit_status([report])


def run(
    *,
    op: str,
    target: str,
    device: str | None,
    seed: int | None,
    shard: Shard,
    budget: Budget,
    corpus: Path,
    outputs: Outputs,
    alpha: float,
    stop_at_first: bool,
    narrow: Callable[[Worker], None] | None = None,
) -> int:
    """With `narrow`, which changes the worker's contract, the corpus gives no seeds."""
    operation, device = open_operation(op, target), resolve_device(device)
    seed = secrets.randbits(32) if seed is None else seed
    with Worker(operation, target, device, alpha / shard.count) as worker:
        heading = Report(operation.name, target, device, worker.environment, seed)
        print(text.heading(heading), flush=True)
        if narrow:
            narrow(worker)
        with progress(budget) as on_progress:
            report = fuzz(
                worker,
                seed,
                budget,
                corpus,
                shard=shard,
                seed_cases=() if narrow else folders.saved_cases(operation.name, corpus),
                stop_at_first=stop_at_first,
                extras=["checksums"] if outputs.json else [],
                on_progress=on_progress,
                on_finding=print_finding,
            )
    if report.cases:
        print(f"\ncases by family, shape and layout\n{text.coverage_text(report)}\n")
    return finish(report, outputs, recap=True)


def write_page(paths: tuple[Path, ...], page: Path) -> None:
    Outputs(html=page).write([report for path in paths for report in read_reports(path)])
