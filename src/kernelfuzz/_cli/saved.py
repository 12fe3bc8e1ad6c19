"""`kernelfuzz show`, which describes a saved case or prints its reproducer."""

from pathlib import Path

from kernelfuzz._core.callbacks import by_name
from kernelfuzz._core.case import Case, elements
from kernelfuzz._core.evidence import describe_args
from kernelfuzz._engine.corpus.files import load_case
from kernelfuzz._engine.execute.devices import resolve_device
from kernelfuzz._engine.execute.suspicions import RACES, UNWRITTEN
from kernelfuzz._engine.execute.targets import find_adapter
from kernelfuzz._engine.execute.worker import Worker
from kernelfuzz._ops import registry
from kernelfuzz._report import text
from kernelfuzz._report.script import script

_RESTAGED_ELEMENTS = 2**22


def show(path: Path, as_script: bool, target: str | None) -> None:
    registry.offer(target or "")
    op, case, found = load_case(path)
    if not as_script:
        print(f"{op.name}{op.signature}\n{text.table(describe_args(op, case))}")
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
    if staged and op.verdict.restage and 0 < copies * elements(case.args) <= _RESTAGED_ELEMENTS:
        # A rare draw shows only in the very call that made it.
        case = Case(by_name(op.verdict.restage, case.args, copies=copies, call_seed=seed))
    watch, interpreted = found.get("kind") in ("memory", "invalid"), "interpreted" in found
    rerun = str(found.get("cause")).startswith((RACES, UNWRITTEN))
    if case.sanitizer:  # a larger buffer would hide the fault from it, and one call shows it
        watch = rerun = False
    print(script(op, case, path, name, contract, watch, interpreted, rerun), end="")
