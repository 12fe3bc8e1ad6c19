"""`kernelfuzz replay`: which cases run on which targets, and what the last lines say."""

import contextlib
import itertools
import os
import shlex
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernelfuzz._core.case import SANITIZERS, Sanitizer
from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.project import Project, find_project
from kernelfuzz._core.report import Report, exit_status
from kernelfuzz._engine.corpus import folders
from kernelfuzz._engine.corpus.files import load_case
from kernelfuzz._engine.execute import sanitizer
from kernelfuzz._engine.execute.devices import environment, resolve_device
from kernelfuzz._engine.search.campaign import keeping_findings
from kernelfuzz._engine.search.replay import Replayer
from kernelfuzz._ops import registry
from kernelfuzz._ops.catalogue import NAMES
from kernelfuzz._report import text
from kernelfuzz._report.console import finish, print_finding
from kernelfuzz._report.outputs import Outputs
from kernelfuzz._tools.like import open_any

_MOST_NAMED = 3  # targets in the last lines, and cases in one command


@dataclass(frozen=True)
class _Saved:
    path: Path
    op: str = ""  # none, if the file does not open
    found_with: str = ""  # only ever printed: a name in a file is no reason to run its code
    bundled: bool = False

    @property
    def whose(self) -> tuple[str, bool]:
        return self.op, self.bundled


def replay(
    *,
    paths: tuple[Path, ...],
    target: str,
    target_given: bool,
    device: str | None,
    outputs: Outputs,
    alpha: float,
    sanitize: bool = False,
) -> int:
    device = resolve_device(device)
    if sanitize:
        sanitizer.require(device)
    root, project = _enter_project(needed=not target_given)
    configured = {} if target_given else _configured_targets(root, project)
    registry.offer(target)
    files = [f for path in paths for f in (folders.case_files(path) if path.is_dir() else [path])]
    files = files if paths else _whole_corpus(root / project.corpus)
    cases = [_survey(file) for file in dict.fromkeys(files)]
    plan: dict[str, list[_Saved]] = {}
    for case in cases:
        for name in configured.get(case.whose, [target]):
            plan.setdefault(name, []).append(case)

    reports = []
    for name, its_cases in (plan or {target: []}).items():
        reports.append(report := Report(None, name, device))
        _replay_cases(its_cases, report, alpha / max(len(plan), 1), sanitize)
        finish(report, Outputs())
        if report.interrupted:
            break
    outputs.write(reports if len(plan) > 1 else reports[0])
    if not target_given:
        own = [c for c in cases if paths or not c.path.resolve().is_relative_to(folders.BUNDLED)]
        missed = [case for case in own if _missed(case, root, configured.get(case.whose, [target]))]
        _say_what_was_not_run(missed, reports, paths)
    return exit_status(reports)


def _enter_project(needed: bool) -> tuple[Path, Project]:
    """The project's folder and settings. Its modules can then be imported from any subfolder."""
    try:
        found = find_project()
    except SetupError:
        if needed:
            raise
        found = None
    folder, project = found or (Path.cwd(), Project())
    if folder != Path.cwd():
        sys.path += [str(folder), str(folder / "src")]
    return Path(os.path.relpath(folder)), project


def _from_here(root: Path, name: str) -> str:
    """Restates `file.py:name`, whose path starts at the project's folder."""
    source, _, function = name.rpartition(":")
    return f"{root / source}:{function}" if source.endswith(".py") else name


def _configured_targets(root: Path, project: Project) -> dict[tuple[str, bool], list[str]]:
    """The project's targets, by their operation's name and whether it is bundled."""
    targets: dict[tuple[str, bool], list[str]] = {}
    # Inferred operations come last, as opening a namesake would withdraw them.
    for name, entry in sorted(project.targets.items(), key=lambda item: bool(item[1].like)):
        target = _from_here(root, entry.target)
        try:
            like = (
                _from_here(root, entry.like)
                if ":" in entry.like
                else entry.like and str(root / entry.like)
            )
            op = open_any(_from_here(root, entry.op or name), like, entry.fixed, target)
        except SetupError as error:
            raise SetupError(f"tool.kernelfuzz.targets.{name}: {error}") from error
        whose = op.name, op.bundled
        targets[whose] = [*dict.fromkeys([*targets.get(whose, []), target])]
    return targets


def _whole_corpus(projects_corpus: Path) -> list[Path]:
    bundled = [op for op in NAMES if not registry.look_up(op)]
    shipped = [file for op in bundled for file in folders.case_files(folders.BUNDLED / op)]
    corpora = [*folders.own_corpora(), projects_corpus]
    own = {file.resolve(): file for corpus in corpora for file in folders.case_files(corpus)}
    names = {file.name for file in own.values()}
    files = [*own.values(), *(file for file in shipped if file.name not in names)]
    return sorted(files, key=lambda file: file.parent.name)  # one worker serves each operation


def _survey(path: Path) -> _Saved:
    with contextlib.suppress(SetupError):  # it is reported in its turn
        op, _, found = load_case(path)
        return _Saved(path, op.name, str(found.get("target", "")), op.bundled)
    return _Saved(path)


def _replay_cases(cases: Sequence[_Saved], report: Report, alpha: float, sanitize: bool) -> None:
    started, shown = time.monotonic(), 0
    with keeping_findings(report):
        print(f"replay: {text.subject(report.target, environment(report.device))}", flush=True)
        with Replayer(report.device, alpha, {case.op for case in cases if case.op}) as replayer:
            for case, tool in _in_turn(cases, SANITIZERS if sanitize else ()):
                try:
                    replayer.replay(case.path, report.target, report, tool)
                except SetupError as error:
                    report.errors += [str(error)] * (str(error) not in report.errors)
                for finding in report.findings[shown:]:
                    print_finding(finding)
                    shown += 1
    for finding in report.findings[shown:]:  # one whose second try was cut short
        print_finding(finding)
    if sanitize:
        sanitizer.conclude(report)
    report.seconds = time.monotonic() - started


def _in_turn(
    cases: Sequence[_Saved], tools: Sequence[Sanitizer]
) -> Iterator[tuple[_Saved, Sanitizer]]:
    """Each change of operation or tool costs a new process."""
    plain: Sanitizer = ""
    for _, alike in itertools.groupby(cases, lambda case: case.whose):
        yield from ((case, tool) for tool, case in itertools.product((plain, *tools), alike))


def _missed(case: _Saved, root: Path, targets: Sequence[str]) -> bool:
    """Whether it was found with a target other than these. Its path may start here or at `root`."""
    spellings = {_from_here(folder, case.found_with) for folder in (Path(), root)}
    return bool(case.found_with) and spellings.isdisjoint(targets)


def _say_what_was_not_run(
    missed: Sequence[_Saved], reports: Sequence[Report], paths: Sequence[Path]
) -> None:
    """A pass of one kernel must not be taken for a pass of the one that failed."""
    by_target: dict[str, list[_Saved]] = {}
    for case in missed:
        by_target.setdefault(case.found_with, []).append(case)
    names = {"bundled": "the kernel bundled with kernelfuzz"}
    ran = " and ".join(names.get(report.target, report.target) for report in reports)
    outcome = "was run" if exit_status(reports) else "passed"
    if (more := len(by_target) - _MOST_NAMED) > 0:
        print(f"Cases name {text.counted(more, 'more target')} than those below, also not run.")
    for target, cases in list(by_target.items())[:_MOST_NAMED]:
        files = [case.path for case in cases] if len(cases) <= _MOST_NAMED else paths
        command = _command(
            files, target, reports[0].device, {case.op for case in cases if not case.bundled}
        )
        line = f"Only {ran} {outcome}. To replay the kernel that failed: {command}"
        print(text.printable(line), flush=True)


def _command(files: Sequence[Path], target: str, device: str, ops: set[str]) -> str:
    words = [f"./{file}" if str(file).startswith("-") else str(file) for file in files]
    words += ["--target", target, "--device", device]
    for op in sorted(ops & registry.DEFINED.keys()):
        defined = registry.DEFINED[op]
        words += ["--operations", defined.source] if defined.source else defined.options
    return shlex.join(["kernelfuzz", "replay", *words])
