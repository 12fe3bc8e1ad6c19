"""Makes a finding of a failing case."""

from pathlib import Path

from kernelfuzz._core.case import Case
from kernelfuzz._core.evidence import EXPECTED, describe_args
from kernelfuzz._core.operation import Operation
from kernelfuzz._core.outcome import Outcome
from kernelfuzz._core.report import Finding
from kernelfuzz._engine.execute.worker import Worker
from kernelfuzz._engine.search.layout_picture import layout_picture
from kernelfuzz._engine.search.offsets import offsets_hint
from kernelfuzz._ops.registry import definition_of


def finding_of(op: Operation, worker: Worker, case: Case, outcome: Outcome) -> Finding:
    fault, defined = outcome.fault, definition_of(op)
    assert fault is not None
    return Finding(
        kind=fault.kind,
        cause=fault.cause,
        detail=fault.detail,
        message=fault.message,
        op=op.name,
        target=worker.target,
        device=worker.device,
        inputs=describe_args(op, case, fault),
        outputs=dict(outcome.outputs),
        output=", ".join(shown for name, shown in outcome.outputs.items() if name != EXPECTED),
        picture=outcome.picture or layout_picture(case, fault),
        definition=defined.source.removeprefix(f"{Path.cwd()}/") if defined else "",
        options=list(defined.options) if defined else [],
        hint=offsets_hint(op, case),
        configs=dict(outcome.configs),
    )
