"""`kernelfuzz import`: dumps become cases. One that passes is kept whole, one that fails shrunk."""

import math
import time
from pathlib import Path

from kernelfuzz._core.case import Case
from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.operation import Operation
from kernelfuzz._engine.corpus.files import content_hash, load_case, save_case
from kernelfuzz._engine.corpus.folders import case_files
from kernelfuzz._engine.execute.devices import resolve_device
from kernelfuzz._engine.execute.worker import Worker
from kernelfuzz._engine.search.budget import Budget, timer
from kernelfuzz._engine.search.campaign import begin, keeping_findings
from kernelfuzz._engine.search.confirm import run_case
from kernelfuzz._engine.search.stream import as_spec
from kernelfuzz._ops.catalogue import open_operation
from kernelfuzz._report import text
from kernelfuzz._report.console import finish, print_finding
from kernelfuzz._report.outputs import Outputs
from kernelfuzz._tools.real.dumps import Mending, arguments_of, read_dump
from kernelfuzz._tools.real.strides import case_of


def _read(op: Operation, path: Path, mending: Mending) -> tuple[Case, list[str]]:
    if path.suffix.lower() == ".json":
        its_op, case, _ = load_case(path)
        if its_op.name != op.name:
            raise SetupError(f"{path} is a case of {its_op.name}, not of {op.name}")
        return case, []
    try:
        return case_of(op, arguments_of(op, read_dump(op, path), mending))
    except SetupError as error:
        raise SetupError(f"{path}: {error}") from error


def import_dumps(
    *,
    op: str,
    paths: tuple[Path, ...],
    settings: dict[str, str],
    ignored: tuple[str, ...],
    cast: bool,
    target: str,
    device: str | None,
    corpus: Path,
    outputs: Outputs,
    alpha: float,
) -> int:
    operation, started = open_operation(op, target), time.monotonic()
    files = [file for path in paths for file in (case_files(path) if path.is_dir() else [path])]
    with Worker(operation, target, resolve_device(device), alpha) as worker:
        triage = begin(worker, None, corpus, print_finding)
        report = triage.report
        with keeping_findings(report):
            for path in files:
                try:
                    case, packed = _read(operation, path, Mending(settings, ignored, cast))
                except SetupError as error:
                    report.errors.append(str(error))
                    continue
                report.notes.update(
                    f"no layout has the strides of {n}, so it is packed" for n in packed
                )
                history, key = tuple(worker.history), content_hash(operation, case)
                outcome = run_case(worker, case)
                report.count(outcome, ["source: imported"], f"{operation.name}/{key}")
                if outcome.fault:
                    print(text.printable(f"{path} fails: {outcome.fault.cause}"), flush=True)
                    triage.add(as_spec(operation, case, key, ""), outcome, history)
                    while triage.waiting:
                        triage.shrink_next(Budget.shrink_seconds, timer(math.inf))
                else:
                    saved = save_case(corpus, operation, case, {"source": path.name})
                    state = "is outside the target's contract" if outcome.skipped else "passes"
                    print(text.printable(f"{path} {state}, and is saved as {saved}"), flush=True)
    report.seconds = time.monotonic() - started
    return finish(report, outputs)
