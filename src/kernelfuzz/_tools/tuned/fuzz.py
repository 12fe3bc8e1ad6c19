"""`tuned fuzz`: a run of a GEMM whose shapes are a table's."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.operation import Operation
from kernelfuzz._engine.execute.devices import resolve_device
from kernelfuzz._engine.execute.worker import Worker
from kernelfuzz._engine.search import stream
from kernelfuzz._engine.search.budget import DEFAULT_ALPHA, WHOLE
from kernelfuzz._ops.catalogue import find_operation
from kernelfuzz._ops.tuned._rows import as_setup_error
from kernelfuzz._tools.run import run
from kernelfuzz.kernels.tuned_lookup import Tables, read_tables


def fuzz(*, path: Path, op: str, family: str | None, device: str | None, **options: Any) -> int:
    """`options` are those of `run`."""
    operation, device = find_operation(op), resolve_device(device)
    if not hasattr(operation.contract, "shapes"):
        raise SetupError(f"{op} is no GEMM, so it cannot take a table's shapes")
    with as_setup_error():
        tables = read_tables(path, family=family)
    shapes = _shapes(tables, operation)
    largest = (stream.CPU if device == "cpu" else stream.GPU).largest
    fitting = [s for s in shapes if operation.work(dict(zip("MNK", s, strict=True))) <= largest]
    if not fitting:
        why = f"all are too large for {device}" if shapes else "none has its type of weights"
        why = why if tables.shapes() else "a default file names no N and K"
        raise SetupError(f"{path} has no shape for {op}: {why}")

    def narrow(worker: Worker) -> None:
        terms: dict[str, Any] = {"shapes": fitting}
        worker.contract = replace(worker.contract, **terms)
        too_large = f"; {len(shapes) - len(fitting)} more are too large for {device}"
        print(f"drawing from {len(fitting)} shapes{too_large * (fitting != shapes)}", flush=True)

    return run(op=op, device=device, shard=WHOLE, alpha=DEFAULT_ALPHA, narrow=narrow, **options)


def _shapes(tables: Tables, op: Operation) -> list[tuple[int, int, int]]:
    """Those for weights as wide as the GEMM's. A shape tuned for one FP8 format suits them all."""
    formats = ["mxfp4" if dtype == torch.uint8 else dtype for dtype in op.arguments[0].types]
    return list(dict.fromkeys(shape for dtype in formats for shape in tables.shapes(dtype)))
