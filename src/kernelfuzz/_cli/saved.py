"""The commands for saved cases: `replay` and `show`."""

import contextlib
import time
from collections.abc import Iterable
from pathlib import Path

from kernelfuzz._core.case import Case, elements
from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.report import Report
from kernelfuzz._core.values import describe_args
from kernelfuzz._engine.corpus import folders
from kernelfuzz._engine.corpus.files import load_case
from kernelfuzz._engine.execute.devices import environment, resolve_device
from kernelfuzz._engine.execute.targets import find_adapter
from kernelfuzz._engine.execute.worker import Worker
from kernelfuzz._engine.search.replay import Replayer
from kernelfuzz._ops import registry
from kernelfuzz._ops.catalogue import NAMES
from kernelfuzz._report import text
from kernelfuzz._report.console import finish, print_finding
from kernelfuzz._report.outputs import Outputs
from kernelfuzz._report.script import script

_RESTAGED_ELEMENTS = 2**22
_NAMED_TARGETS = 3


def _whole_corpus() -> list[Path]:
    known = [path for op in NAMES for path in folders.saved_cases(op)]
    names = {path.name for path in known}
    others = (file for corpus in folders.own_corpora() for file in folders.case_files(corpus))
    return known + [file for file in others if file.name not in names]


def _survey(files: list[Path]) -> tuple[set[str], dict[Path, str]]:
    """The operations of these cases, and the target that each was found with."""
    ops, finders = set(), {}
    for path in files:
        with contextlib.suppress(SetupError):  # it is reported in its turn
            op, _, found = load_case(path)
            ops.add(op.name)
            if "target" in found:
                finders[path] = str(found["target"])
    return ops, finders


def _point_out_other_targets(finders: Iterable[str], target: str) -> None:
    """A pass of the bundled kernel must not be taken for a pass of the one that failed."""
    if others := sorted(set(finders) - {target}):
        names = ", ".join(others[:_NAMED_TARGETS] + ["…"] * (len(others) > _NAMED_TARGETS))
        print(text.printable(f"found with {names}, which this does not run: pass --target"))


def replay(
    *,
    paths: tuple[Path, ...],
    target: str,
    target_given: bool,
    device: str | None,
    outputs: Outputs,
    alpha: float,
) -> int:
    report = Report(None, target, resolve_device(device))
    registry.offer(target)
    files = [f for path in paths for f in (folders.case_files(path) if path.is_dir() else [path])]
    files = files if paths else _whole_corpus()
    started = time.monotonic()
    ops, finders = _survey(files)
    print(f"replay: {text.subject(target, environment(report.device))}", flush=True)
    if not target_given:
        own = [f for f in finders if paths or not f.resolve().is_relative_to(folders.BUNDLED)]
        _point_out_other_targets((finders[file] for file in own), target)
    with Replayer(report.device, alpha, ops) as replayer:
        for path in dict.fromkeys(files):
            try:
                if finding := replayer.replay(path, target, report):
                    print_finding(finding)
            except SetupError as error:
                report.errors += [str(error)] * (str(error) not in report.errors)
            except KeyboardInterrupt:
                report.interrupted = True
                break
    report.seconds = time.monotonic() - started
    return finish(report, outputs)


def show(path: Path, as_script: bool, target: str | None) -> None:
    registry.offer(target or "")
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
