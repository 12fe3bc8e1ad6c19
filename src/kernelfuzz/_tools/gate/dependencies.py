"""Which of a repository's files a target depends on, read from its sources without running them.

When in doubt a file counts: a target that runs needlessly costs seconds, and one that is passed
over costs a fault.
"""

import ast
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from kernelfuzz._core.imports import imports_in

_INCLUDE = re.compile(rb'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)
_C_SUFFIXES = (".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hip", ".hpp", ".inl")


def real(path: str | Path) -> Path:
    return Path(os.path.realpath(path))


class Repository:
    def __init__(self, files: Sequence[Path]) -> None:
        self._files = set(files)
        self._folders = {folder for file in files for folder in file.parents}
        self._direct: dict[Path, list[Path]] = {}  # so that targets share the parsing
        self._by_name = defaultdict[str, set[Path]](set)
        for path in self._files | self._folders:
            self._by_name[path.name].add(path)

    def matching(self, pattern: str) -> set[Path]:
        """`pattern` is a file, a folder or a glob, from the working directory."""
        literal = real(pattern)
        if literal.exists() or literal in self._files or literal in self._folders:
            return {literal, *(file for file in self._files if literal in file.parents)}
        glob = os.path.normpath(pattern)
        globs = {glob, glob.replace("**/", ""), f"{glob}/*"}
        return {f for f in self._files if any(fnmatchcase(os.path.relpath(f), g) for g in globs)}

    def module(self, name: str) -> set[Path]:
        """The files that `import name` may mean."""
        return {file for file in self._candidates(name, None) if self._holds(file)}

    def closure(self, files: Iterable[Path]) -> set[Path]:
        """With all that they import or include, directly or not."""
        found, waiting = set[Path](), list(files)
        while waiting:
            if (file := waiting.pop()) not in found:
                found.add(file)
                if file not in self._direct:
                    self._direct[file] = list(filter(self._holds, set(self._needed_by(file))))
                waiting += self._direct[file]
        # A package's __init__.py runs too. What it imports counts only if something is taken from
        # it, or every kernel of a package would depend on all the others.
        folders = {folder for file in found if file.suffix == ".py" for folder in file.parents}
        return found | ({folder / "__init__.py" for folder in folders} & self._files)

    def _holds(self, file: Path) -> bool:
        """Git lists a submodule as one file."""
        return file in self._files or (file.is_file() and not self._files.isdisjoint(file.parents))

    def _needed_by(self, file: Path) -> Iterator[Path]:
        if file.suffix in _C_SUFFIXES and file.is_file():
            for header in map(os.fsdecode, _INCLUDE.findall(file.read_bytes())):
                yield real(file.parent / header)
                yield from (p for p in self._by_name[Path(header).name] if p.match(header))
        for node in imports_in(file) if file.suffix == ".py" else ():
            for alias in node.names:
                if isinstance(node, ast.Import):
                    yield from self._candidates(alias.name, file.parent)
                    continue
                package, level = node.module or "", min(node.level, len(file.parents))
                whole, part = (
                    list(_files_of(file.parents[level - 1], name))
                    if level
                    else list(self._candidates(name, file.parent))
                    for name in (package, f"{package}.{alias.name}")
                )
                yield from part if any(map(self._holds, part)) else whole

    def _candidates(self, name: str, beside: Path | None) -> Iterator[Path]:
        """Any folder may be on sys.path, unless it is a package."""
        top = name.partition(".")[0]
        for path in self._by_name[top] | self._by_name[f"{top}.py"]:
            if path.parent == beside or path.parent / "__init__.py" not in self._files:
                yield from _files_of(path.parent, name)


def _files_of(root: Path, name: str) -> Iterator[Path]:
    path = root.joinpath(*name.split("."))
    yield from (real(f"{path}.py"), real(path / "__init__.py"))
