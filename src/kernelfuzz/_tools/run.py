"""`run`: fuzzes one target."""

import secrets
from collections.abc import Callable
from pathlib import Path

from kernelfuzz._core.report import Report
from kernelfuzz._engine.corpus import folders
from kernelfuzz._engine.execute.devices import resolve_device
from kernelfuzz._engine.execute.worker import Worker
from kernelfuzz._engine.search.budget import Budget, Shard
from kernelfuzz._engine.search.campaign import fuzz
from kernelfuzz._ops.catalogue import open_operation
from kernelfuzz._report import text
from kernelfuzz._report.console import finish, print_finding
from kernelfuzz._report.outputs import Outputs
from kernelfuzz._report.progress import progress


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
    verbose: bool = False,
    sanitize: bool = False,
    narrow: Callable[[Worker], None] | None = None,
) -> int:
    """With `narrow`, which changes the worker's contract, the corpus gives no seeds."""
    operation, device = open_operation(op, target), resolve_device(device)
    seed = secrets.randbits(32) if seed is None else seed
    alpha, loading = alpha / shard.count, budget.loading_seconds
    with Worker(operation, target, device, alpha, loading_seconds=loading) as worker:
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
                sanitize=sanitize,
                extras=["checksums"] if outputs.json else [],
                on_progress=on_progress,
                on_finding=print_finding,
            )
    if verbose and report.cases:
        print(f"\n{text.coverage_text(report)}")
    print()
    return finish(report, outputs, recap=True)
