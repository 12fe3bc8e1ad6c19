"""`kernelfuzz mutate`: trace the target, choose mutants, try each, and tell."""

import itertools
import secrets
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from rich.console import Console
from rich.progress import Progress

from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.imports import shown
from kernelfuzz._core.report import Report
from kernelfuzz._core.writing import prepare_folder
from kernelfuzz._engine.execute.worker import Worker
from kernelfuzz._engine.search.budget import DEFAULT_ALPHA, Shard
from kernelfuzz._ops.catalogue import open_operation
from kernelfuzz._report import text
from kernelfuzz._report.documents import write_json
from kernelfuzz._tools.mutation import report
from kernelfuzz._tools.mutation.hunt import Fate, Hunt, passing_cases
from kernelfuzz._tools.mutation.kernels import Kernel, Site, functions_in, kernels_behind
from kernelfuzz._tools.mutation.mutants import Mutant, mutants_of, shuffled

T = TypeVar("T")


def mutate(
    *,
    op: str,
    target: str,
    sources: Sequence[Path],
    seed: int | None,
    cases: int,
    seconds: float,
    sample: int | None,
    only: Sequence[str],
    shard: Shard,
    verbose: bool,
    json: Path | None,
) -> int:
    sources = [path.resolve() for path in sources]
    for path in sources:  # bad files are refused before the wait
        functions_in(path)
    if json:
        prepare_folder(json.parent)
    operation = open_operation(op, target)
    seed = secrets.randbits(32) if seed is None else seed
    with Worker(operation, target, "cpu", DEFAULT_ALPHA) as worker:
        print(text.heading(Report(operation.name, target, "cpu", worker.environment, seed)))
        stream = itertools.islice(passing_cases(worker, seed), cases)
        passed = list(_with_progress(stream, cases, "cases, unmutated"))
        if not passed:
            raise SetupError(
                "nothing was checked: the contract leaves no input for the interpreter"
            )
        reached = {site for case in passed for site in case.trace.sites}
        kernels = _kernels(target, reached, sources)
        files, every = report.reach_document(kernels, reached), mutants_of(kernels)
        chosen = _chosen(every, seed, sample, only)[shard.number - 1 :: shard.count]
        print(
            f"\n{len(passed)} cases pass unmutated, and reach", *report.reach_text(files), sep="\n"
        )
        print(f"\ntrying {len(chosen)} of {len(every)} mutants", flush=True)

        hunt, fates = Hunt(worker, passed), list[Fate]()
        about = {
            **{"op": operation.name, "target": target, "environment": worker.environment},
            **{"seed": seed, "shard": str(shard), "cases": len(passed)},
            **{"reach": files, "all_mutants": len(every), "chosen": len(chosen)},
        }
        try:
            for mutant in _with_progress(chosen, len(chosen), "mutants"):
                fates.append(fate := hunt.fate(mutant, seconds))
                if verbose or not fate.fault:
                    print(report.fate_text(fate), flush=True)
        finally:  # Ctrl-C keeps what is known so far
            print(f"\n{report.summary(fates)}", flush=True)
            if json:
                results = {**report.counts(fates), "score": report.score(fates)}
                write_json(json, about | results | {"mutants": [*map(report.fate_document, fates)]})
    if report.score(fates) is None:
        raise SetupError("nothing was measured: there was no mutant that runs")
    return int(any(not fate.fault for fate in fates))


def _kernels(target: str, reached: Collection[Site], sources: Sequence[Path]) -> list[Kernel]:
    if not reached:
        raise SetupError(f"{target} launched no Triton kernel, so there is nothing to mutate")
    kernels = kernels_behind(reached, sources)
    for path in sources:
        if not any(kernel.path == path for kernel in kernels):
            ran = ", ".join(sorted({shown(site.path) for site in reached}))
            raise SetupError(f"{target} uses no kernel of {shown(path)}, only those of {ran}")
    return kernels


def _chosen(
    mutants: Sequence[Mutant], seed: int, sample: int | None, only: Sequence[str]
) -> list[Mutant]:
    """In the order of the source, where one mutant's killer often kills the next."""
    if unknown := sorted(set(only) - {mutant.id for mutant in mutants}):
        raise SetupError(f"there is no mutant {unknown[0]}; its statement may have changed")
    mutants = [mutant for mutant in mutants if not only or mutant.id in only]
    drawn = set(shuffled(mutants, seed)[:sample])
    return [mutant for mutant in mutants if mutant in drawn]


def _with_progress(items: Iterable[T], total: int, what: str) -> Iterable[T]:
    console = Console(soft_wrap=True)
    if not console.is_terminal:
        yield from items
        return
    with Progress(console=console, transient=True) as display:
        yield from display.track(items, total, description=what)
