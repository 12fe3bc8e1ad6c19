"""What each command does. Those that judge something return the exit status."""

import contextlib
import secrets
import sys
import time
from pathlib import Path

from kernelfuzz._adapters import adapters
from kernelfuzz._case import Case, elements
from kernelfuzz._corpus import folders
from kernelfuzz._corpus.files import load_case
from kernelfuzz._errors import SetupError
from kernelfuzz._execute.devices import available_devices, describe_device, resolve_device
from kernelfuzz._execute.worker import Worker
from kernelfuzz._operations import NAMES, find_operation
from kernelfuzz._report import text
from kernelfuzz._report.model import Finding, Report
from kernelfuzz._report.progress import progress
from kernelfuzz._report.script import script
from kernelfuzz._report.values import describe_args
from kernelfuzz._search.budget import Budget
from kernelfuzz._search.campaign import fuzz
from kernelfuzz._search.replay import Replayer
from kernelfuzz._targets import find_adapter

_RESTAGED_ELEMENTS = 2**22


def list_everything() -> None:
    devices = available_devices()
    print(f"devices\n{text.table({device: describe_device(device) for device in devices})}")
    if devices == ["cpu"]:
        print("  cuda cannot run here: torch sees no GPU")
    for op in map(find_operation, NAMES):
        rows = {}
        for name, adapter in adapters(op.name).items():
            reason = adapter.why_unavailable(devices[0])
            state = f"cannot run here: {reason}" if reason else "installed"
            rows[name] = f"{state} ({adapter.verified})"
        print(f"\n{op.name}{op.signature}: {op.summary}\n{text.table(rows)}")


def _print_finding(finding: Finding) -> None:
    print(f"\n{text.finding_text(finding)}", flush=True)


def _complain(report: Report, problem: object) -> None:
    if str(problem) not in report.errors:
        report.errors.append(str(problem))
        print(f"kernelfuzz: {text.printable(problem)}", file=sys.stderr, flush=True)


def _finish(report: Report, json_path: Path | None) -> int:
    print(text.summary(report), flush=True)
    if not (report.cases or report.errors or report.interrupted):
        _complain(report, f"nothing was checked: {next(iter(report.skipped), 'there was no case')}")
    if json_path:
        report.write_json(json_path)
    return report.exit_status


def run(
    *,
    op: str,
    target: str,
    device: str | None,
    seed: int | None,
    budget: Budget,
    corpus: Path,
    json_path: Path | None,
    alpha: float,
    stop_at_first: bool,
) -> int:
    operation, device = find_operation(op), resolve_device(device)
    seed = secrets.randbits(32) if seed is None else seed
    if json_path:
        folders.prepare_folder(json_path.parent)
    with Worker(operation, target, device, alpha) as worker:
        print(text.heading(Report(op, target, device, worker.environment, seed)), flush=True)
        with progress(budget) as on_progress:
            report = fuzz(
                worker,
                seed,
                budget,
                corpus,
                stop_at_first=stop_at_first,
                on_progress=on_progress,
                on_finding=_print_finding,
            )
    for error in report.errors:
        print(f"kernelfuzz: {text.printable(error)}", file=sys.stderr, flush=True)
    if report.cases:
        print(f"\ncases by family, shape and layout\n{text.coverage_text(report)}\n")
    return _finish(report, json_path)


def _operations_in(files: list[Path]) -> set[str]:
    names = set()
    for path in files:
        with contextlib.suppress(SetupError):  # it is reported in its turn
            names.add(load_case(path)[0].name)
    return names


def replay(
    *,
    paths: tuple[Path, ...],
    target: str,
    device: str | None,
    json_path: Path | None,
    alpha: float,
) -> int:
    report = Report(None, target, resolve_device(device))
    if json_path:
        folders.prepare_folder(json_path.parent)
    files = [f for path in paths for f in (folders.case_files(path) if path.is_dir() else [path])]
    if not paths:
        known = [path for op in NAMES for path in folders.saved_cases(op)]
        names = {path.name for path in known if not path.is_relative_to(folders.DEFAULT)}
        files = known + [f for f in folders.case_files(folders.DEFAULT) if f.name not in names]
    started = time.monotonic()
    with Replayer(report.device, alpha, _operations_in(files)) as replayer:
        for path in dict.fromkeys(files):
            try:
                if finding := replayer.replay(path, target, report):
                    _print_finding(finding)
            except SetupError as error:
                _complain(report, error)
            except KeyboardInterrupt:
                report.interrupted = True
                break
    report.seconds = time.monotonic() - started
    return _finish(report, json_path)


def show(path: Path, as_script: bool, target: str | None) -> None:
    op, case, found = load_case(path)
    if not as_script:
        print(f"{op.name}{op.signature}\n{text.table(describe_args(case))}")
        if found:
            print(f"\nfound\n{text.table(found)}")
        return
    name = target or str(found.get("target", "bundled"))
    if ":" not in name:
        contract = find_adapter(op, name).contract
    elif target:
        with Worker(op, target, resolve_device(None), alpha=0) as worker:
            contract = worker.contract
    else:  # a name in a file is no reason to run its code
        contract = op.contract()
    copies, seed = found.get("copies", 0), found.get("seed", 0)
    staged = type(copies) is int and type(seed) is int and seed >= 0 and not case.layouts
    if staged and 0 < copies * elements(case.args) <= _RESTAGED_ELEMENTS:
        # A rare draw shows only in the very call that made it.
        case = Case(op.restage(case.args, copies, seed))
    print(
        script(op, case, path, name, contract, watch=found.get("kind") in ("memory", "invalid")),
        end="",
    )
