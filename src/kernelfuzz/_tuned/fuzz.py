"""`tuned fuzz`: a run of a GEMM whose shapes are a table's."""

import secrets
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from kernelfuzz._commands import finish, print_finding
from kernelfuzz._errors import SetupError
from kernelfuzz._execute.devices import resolve_device
from kernelfuzz._execute.worker import Worker
from kernelfuzz._generate import stream
from kernelfuzz._operation import Operation
from kernelfuzz._operations import find_operation
from kernelfuzz._report import text
from kernelfuzz._report.model import Report
from kernelfuzz._report.outputs import Outputs
from kernelfuzz._report.progress import progress
from kernelfuzz._search import campaign
from kernelfuzz._search.budget import DEFAULT_ALPHA, Budget
from kernelfuzz._tuned.rows import as_setup_error
from kernelfuzz.kernels.tuned_lookup import Tables, read_tables


def fuzz(
    *,
    path: Path,
    op: str,
    family: str | None,
    target: str,
    device: str | None,
    seed: int | None,
    budget: Budget,
    corpus: Path,
    outputs: Outputs,
    stop_at_first: bool,
) -> int:
    operation, device = find_operation(op), resolve_device(device)
    if not hasattr(operation.contract, "shapes"):
        raise SetupError(f"{op} is no GEMM, so it cannot take a table's shapes")
    with as_setup_error():
        tables = read_tables(path, family=family)
    seed = secrets.randbits(32) if seed is None else seed
    with Worker(operation, target, device, DEFAULT_ALPHA) as worker:
        shapes = _shapes(tables, operation)
        largest = (stream.CPU if device == "cpu" else stream.GPU).largest
        fitting = [s for s in shapes if operation.work(dict(zip("MNK", s, strict=True))) <= largest]
        if not fitting:
            why = f"all are too large for {device}" if shapes else "none has its type of weights"
            why = why if tables.shapes() else "a default file names no N and K"
            raise SetupError(f"{path} has no shape for {op}: {why}")
        terms: dict[str, Any] = {"shapes": fitting}
        worker.contract = replace(worker.contract, **terms)
        print(text.heading(Report(op, target, device, worker.environment, seed)))
        too_large = f"; {len(shapes) - len(fitting)} more are too large for {device}"
        print(f"drawing from {len(fitting)} shapes{too_large * (fitting != shapes)}", flush=True)
        with progress(budget) as on_progress:
            report = campaign.fuzz(
                worker,
                seed,
                budget,
                corpus,
                stop_at_first=stop_at_first,
                extras=["checksums"] if outputs.json else [],
                on_progress=on_progress,
                on_finding=print_finding,
            )
    if report.cases:
        print(f"\ncases by family, shape and layout\n{text.coverage_text(report)}\n")
    return finish(report, outputs)


def _shapes(tables: Tables, op: Operation) -> list[tuple[int, int, int]]:
    """Those for weights as wide as the GEMM's. A shape tuned for one FP8 format suits them all."""
    formats = ["mxfp4" if dtype == torch.uint8 else dtype for dtype in op.arguments[0].types]
    return list(dict.fromkeys(shape for dtype in formats for shape in tables.shapes(dtype)))
