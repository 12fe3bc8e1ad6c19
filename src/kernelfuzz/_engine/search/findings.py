"""Makes a finding of a failing case."""

from dataclasses import replace
from pathlib import Path

from kernelfuzz._core.case import Case
from kernelfuzz._core.evidence import describe_args
from kernelfuzz._core.operation import Operation
from kernelfuzz._core.outcome import Outcome
from kernelfuzz._core.report import Finding
from kernelfuzz._engine.execute.worker import Worker
from kernelfuzz._engine.search.layout_picture import layout_picture
from kernelfuzz._engine.search.offsets import offsets_hint
from kernelfuzz._ops.registry import DEFINED


def finding_of(op: Operation, worker: Worker, case: Case, outcome: Outcome) -> Finding:
    fault = outcome.fault
    assert fault is not None
    where = (op.name, worker.target, worker.device)
    inputs = describe_args(op, case, fault)
    what = (fault.kind, fault.cause, fault.message)
    source = DEFINED[op.name].source if op.name in DEFINED else ""
    source = source.removeprefix(f"{Path.cwd()}/")
    picture = outcome.picture or layout_picture(case, fault)
    finding = Finding(*what, *where, inputs, picture=picture, definition=source)
    finding.options = list(DEFINED[op.name].options) if op.name in DEFINED else []
    return replace(
        finding, hint=offsets_hint(op, case), outputs=dict(outcome.outputs), detail=fault.detail
    )
