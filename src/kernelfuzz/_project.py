"""`[tool.kernelfuzz]` in the user's pyproject.toml. docs/gate.md describes it."""

import tomllib
from dataclasses import dataclass, field
from pathlib import Path

from kernelfuzz._errors import SetupError, one_line
from kernelfuzz._typed import build

PYPROJECT = "pyproject.toml"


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
    sources: list[str] = field(default_factory=list)
    require_gpu: bool = False
    known: list[Known] = field(default_factory=list)


@dataclass(frozen=True)
class Project:
    targets: dict[str, Entry] = field(default_factory=dict)
    operations: list[str] = field(default_factory=list)  # modules or files that define them
    sources: list[str] = field(default_factory=list)  # that every target depends on
    corpus: str = "corpora"
    budget: float = 120  # seconds of fuzzing, for all targets together
    require_gpu: bool = False


def find_project() -> tuple[Path, Project] | None:
    """From the nearest pyproject.toml that has the table, with the folder that it stands in."""
    for folder in (Path.cwd(), *Path.cwd().parents):
        path = folder / PYPROJECT
        if not path.is_file():
            continue
        try:
            tools = tomllib.loads(path.read_text("utf-8-sig")).get("tool")
        except (OSError, ValueError) as error:
            raise SetupError(f"cannot read {path}: {one_line(error)}") from error
        if isinstance(tools, dict) and "kernelfuzz" in tools:
            return folder, build(Project, tools["kernelfuzz"], "tool.kernelfuzz")
    return None
