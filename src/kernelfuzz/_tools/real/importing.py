"""`kernelfuzz import`: dumps become cases. One that passes is kept whole, one that fails shrunk."""

import math
import time
from dataclasses import dataclass, replace
from pathlib import Path

from kernelfuzz._core.case import Case
from kernelfuzz._core.casefile.writing import content_hash
from kernelfuzz._core.contract import Contract
from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.operation import Operation
from kernelfuzz._engine.corpus.files import load_case, save_case
from kernelfuzz._engine.corpus.folders import case_files
from kernelfuzz._engine.execute.devices import resolve_device
from kernelfuzz._engine.execute.worker import Worker
from kernelfuzz._engine.search import originals
from kernelfuzz._engine.search.budget import Budget, timer
from kernelfuzz._engine.search.campaign import begin, keeping_findings
from kernelfuzz._engine.search.confirm import run_case
from kernelfuzz._engine.search.stream import as_spec
from kernelfuzz._engine.search.triage import Triage
from kernelfuzz._ops.catalogue import open_operation
from kernelfuzz._report import text
from kernelfuzz._report.console import finish, print_finding
from kernelfuzz._report.outputs import Outputs
from kernelfuzz._tools.real import fitting
from kernelfuzz._tools.real.dumps import read_dump
from kernelfuzz._tools.real.naming import Fixes, pick_arguments
from kernelfuzz._tools.real.rows import LeftOut, leave_out_rows, row_in_words


@dataclass(frozen=True)
class _Call:
    """One file, made ready for the target."""

    case: Case
    whole: Case  # before any row was left out
    batch: tuple[int, ...]  # the dump's leading axes
    left_out: LeftOut
    notes: list[str]


def _from_dump(op: Operation, path: Path, fixes: Fixes) -> tuple[Case, tuple[int, ...], list[str]]:
    dump = read_dump(path, op.positional)
    given, notes = pick_arguments(op.name, fitting.tensor_arguments(op), dump, fixes)
    case, packed = fitting.case_of(op, fitting.reshaped(op, given, fixes.cast))
    notes += [f"no layout has the strides of {name}, so it is packed" for name in packed]
    if len(batch := fitting.batch_shape(op, given)) > 1:
        notes.append(f"the leading axes {list(batch)} are taken as one axis of rows")
    return case, batch, notes


def _read(op: Operation, contract: Contract, path: Path, fixes: Fixes) -> _Call:
    saved = None
    if path.suffix.lower() in (".json", originals.SUFFIX):
        its_op, saved, _ = load_case(path)
        if its_op.name != op.name:
            raise SetupError(f"{path} is a case of {its_op.name}, not of {op.name}")
    try:
        case, batch, notes = (saved, (), []) if saved else _from_dump(op, path, fixes)
        converted = fitting.cast_for(op, contract, case)
        if converted is not case and not fixes.cast:
            notes.append("--cast would convert it to a dtype that the target takes")
        whole = converted if fixes.cast else case
        case, left_out = leave_out_rows(op, contract, whole)
        fitting.check_values(op, case.args)
    except SetupError as error:
        raise SetupError(f"{path}: {error}") from error
    return _Call(case, whole, batch, left_out, notes)


def _judge(triage: Triage, path: Path, call: _Call) -> None:
    worker, report, case = triage.worker, triage.report, call.case
    report.notes.update(call.notes + ([f"{path}: {call.left_out}"] if call.left_out.copies else []))
    if call.left_out.copies and fitting.is_legal(worker.op, call.whole.args):
        # Another target may take the rows that this one does not.
        save_case(triage.corpus, worker.op, call.whole, {"source": path.name})
    history, key = tuple(worker.history), content_hash(worker.op, case)
    outcome = run_case(worker, case)
    report.count(outcome, ["source: imported"], f"{worker.op.name}/{key}")
    if not outcome.fault:
        saved = save_case(triage.corpus, worker.op, case, {"source": path.name})
        state = "is outside the target's contract" if outcome.skipped else "passes"
        print(text.printable(f"{path} {state}, and is saved as {saved}"), flush=True)
        return
    fault = call.left_out.in_the_dump(outcome.fault)
    where = f"{path}" if fault.row is None else f"{path}, {row_in_words(fault.row, call.batch)}"
    spec = as_spec(worker.op, case, key, f"dump: {where}")
    triage.add(spec, replace(outcome, fault=fault), history)
    print(text.printable(f"{where} fails: {fault.cause}"), flush=True)
    while triage.waiting:
        triage.shrink_next(Budget.shrink_seconds, timer(math.inf))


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
                    call = _read(operation, worker.contract, path, Fixes(settings, ignored, cast))
                except SetupError as error:
                    report.errors.append(str(error))
                else:
                    _judge(triage, path, call)
    report.seconds = time.monotonic() - started
    return finish(report, outputs)
