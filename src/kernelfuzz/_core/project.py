"""`[tool.kernelfuzz]` in the user's pyproject.toml. docs/gate.md describes it."""

import os
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kernelfuzz._core.errors import SetupError, one_line
from kernelfuzz._core.typed import build

PYPROJECT = "pyproject.toml"
DEFAULT_CORPUS = "corpora"


@dataclass(frozen=True)
class Known:
    """A fault that the gate tolerates for now."""

    case: str
    reason: str
    cause: str = ""  # by default, the one that the case file records


@dataclass(frozen=True)
class Entry:
    """One target of the gate."""

    target: str
    op: str = ""  # by default, the entry's name
    like: str = ""  # an example call, if `op` names a reference
    fixed: list[str] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)
    require_gpu: bool = False
    known: list[Known] = field(default_factory=list)


@dataclass(frozen=True)
class Project:
    targets: dict[str, Entry] = field(default_factory=dict)
    operations: list[str] = field(default_factory=list)  # modules or files that define them
    sources: list[str] = field(default_factory=list)  # that every target depends on
    corpus: str = DEFAULT_CORPUS
    budget: float = 120  # seconds of fuzzing, for all targets together
    require_gpu: bool = False


def _find_table(start: Path) -> tuple[Path, Any] | None:
    for folder in (start, *start.parents):
        path = folder / PYPROJECT
        if not path.is_file():
            continue
        try:
            tools = tomllib.loads(path.read_text("utf-8-sig")).get("tool")
        except (OSError, ValueError) as error:
            raise SetupError(f"cannot read {path}: {one_line(error)}") from error
        if isinstance(tools, dict) and "kernelfuzz" in tools:
            return folder, tools["kernelfuzz"]
    return None


def find_project() -> tuple[Path, Project] | None:
    """From the nearest pyproject.toml that has the table, with the folder that it stands in."""
    found = _find_table(Path.cwd())
    return found and (found[0], build(Project, found[1], "tool.kernelfuzz"))


def configured_corpus(start: Path) -> Path | None:
    """The `corpus` key, as a path from the working folder."""
    folder, corpus = _setting(start, "corpus", str)
    return None if corpus is None else Path(os.path.relpath(folder / corpus))


def configured_operations(start: Path) -> list[str]:
    """The `operations` key, with whole paths for its files."""
    folder, sources = _setting(start, "operations", list[str])
    return [str(folder / source) if source.endswith(".py") else source for source in sources or ()]


def _setting(start: Path, key: str, kind: Any) -> tuple[Path, Any]:
    """Every run asks, so a file is held to account only if it may set that key."""
    files = [folder / PYPROJECT for folder in (start, *start.parents)]
    texts = [file.read_bytes() for file in files if os.access(file, os.R_OK) and file.is_file()]
    if not any(b"kernelfuzz" in text and key.encode() in text for text in texts):
        return start, None
    folder, table = _find_table(start) or (start, {})
    if not isinstance(table, dict) or key not in table:
        return folder, None
    return folder, build(kind, table[key], f"tool.kernelfuzz.{key}")
