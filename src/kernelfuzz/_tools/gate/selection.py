"""Checks the gate's settings, and picks the targets that a change touches."""

import os
from pathlib import Path

from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.operation import Operation
from kernelfuzz._core.project import PYPROJECT, Entry, Project
from kernelfuzz._engine.execute.targets import find_adapter
from kernelfuzz._ops.registry import definition_of
from kernelfuzz._tools.gate.changes import Change
from kernelfuzz._tools.gate.check import known_causes
from kernelfuzz._tools.gate.dependencies import Repository, real
from kernelfuzz._tools.like import open_any


def operations_of(project: Project) -> dict[str, Operation]:
    """Each entry's. A mistake in any is an error, also while no change touches it."""
    if not project.targets:
        raise SetupError("tool.kernelfuzz has no targets: add a [tool.kernelfuzz.targets.NAME]")
    if project.budget <= 0:
        raise SetupError(f"tool.kernelfuzz.budget is {project.budget}, but should be above 0")
    operations = {}
    for name, entry in project.targets.items():
        try:
            op = operations[name] = open_any(
                entry.op or name, entry.like, entry.fixed, entry.target
            )
            source = entry.target.rpartition(":")[0]
            if not source:
                find_adapter(op, entry.target)
            elif source.endswith(".py") and not Path(source).is_file():
                raise SetupError(f"there is no file {source}")
            known_causes(op, entry)
        except SetupError as error:
            raise SetupError(f"tool.kernelfuzz.targets.{name}: {error}") from error
    return operations


def _sources(repository: Repository, patterns: list[str], where: str) -> set[Path]:
    found = set()
    for pattern in patterns:
        if not (matches := repository.matching(pattern)):
            raise SetupError(f"{where}.sources has {pattern!r}, which matches no file")
        found |= matches
    return found


def _module(repository: Repository, source: str) -> set[Path]:
    return {real(source)} if source.endswith(".py") else repository.module(source)


def _own_files(repository: Repository, name: str, entry: Entry) -> set[Path]:
    where, source = f"tool.kernelfuzz.targets.{name}", entry.target.rpartition(":")[0]
    files = _sources(repository, entry.sources, where)
    files |= _module(repository, source) if source else set()
    if not files:
        raise SetupError(f"{where} needs sources, as {entry.target} is no file of this repository")
    return files


def touched(project: Project, operations: dict[str, Operation], change: Change) -> dict[str, str]:
    """The names of the entries to check, each with the reason."""
    repository = Repository(change.files)
    shared = _sources(repository, project.sources, "tool.kernelfuzz") | {real(PYPROJECT)}
    reasons = {}
    for name, entry in project.targets.items():
        op, files = operations[name].name, _own_files(repository, name, entry)
        if entry.like:
            files |= _module(repository, entry.op.rpartition(":")[0])
            source = entry.like.rpartition(":")[0]
            files |= _module(repository, source) if source else {real(entry.like)}
        elif defined := definition_of(operations[name]):
            files |= _module(repository, defined.source)
        needed = repository.closure(files | shared)
        needed |= {real(known.case) for known in entry.known}
        submodules = {folder for file in needed for folder in file.parents}
        corpus = real(Path(project.corpus, op))
        hits = [
            os.path.relpath(file)
            for file in sorted(set(change.changed), key=lambda f: (f not in files, f))
            if file in needed or file in submodules or corpus in file.parents
        ]
        if hits:
            reasons[name] = hits[0] + (f" and {len(hits) - 1} more" if hits[1:] else "")
    return reasons
