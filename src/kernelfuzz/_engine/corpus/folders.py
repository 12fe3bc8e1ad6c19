"""Finding case files."""

import contextlib
import json
import os
from pathlib import Path

from kernelfuzz._core.errors import unknown
from kernelfuzz._core.project import DEFAULT_CORPUS, configured_corpus
from kernelfuzz._ops import registry

BUNDLED = (Path(__file__).parents[2] / "corpora").resolve()


def default_corpus() -> Path:
    return configured_corpus(Path.cwd()) or Path(DEFAULT_CORPUS)


def own_corpora() -> list[Path]:
    """Cases in ./corpora are read even if new ones go elsewhere, so that none is lost sight of."""
    return [*dict.fromkeys((Path(DEFAULT_CORPUS), default_corpus()))]


def saved_cases(op: str, corpus: str | os.PathLike[str] | None = None) -> list[Path]:
    """The files of an operation's cases: those that ship with kernelfuzz, and those in `corpus`."""
    bundled = registry.look_up(op) is None
    if bundled and op not in registry.FAMILIES:
        raise unknown("operation", op, [*registry.FAMILIES, *registry.DEFINED])
    own = own_corpora() if corpus is None else [Path(corpus)]
    by_name = {path.name: path for root in (BUNDLED, *own) for path in cases_of(op, bundled, root)}
    return [by_name[name] for name in sorted(by_name)]


def cases_of(op: str, bundled: bool, corpus: Path) -> list[Path]:
    """A user's operation and a bundled one of its name share a folder, but not their cases."""
    files = case_files(corpus / op)
    if op not in registry.FAMILIES:
        return files
    return [file for file in files if is_bundled(file, _says_bundled(file)) in (None, bundled)]


def is_bundled(path: Path, stated: bool | None) -> bool | None:
    """Whether a case is a bundled operation's. None if it goes by its operation's name alone."""
    return True if stated is None and path.resolve().is_relative_to(BUNDLED) else stated


def _says_bundled(path: Path) -> bool | None:
    with contextlib.suppress(OSError, ValueError, RecursionError):  # opening it says what is wrong
        if b'"bundled":' in (text := path.read_bytes()):
            stated = document.get("bundled") if type(document := json.loads(text)) is dict else None
            return stated if isinstance(stated, bool) else None
    return None


def case_files(folder: Path) -> list[Path]:
    # Hidden files are an editor's or another system's, not cases.
    return sorted(p for p in folder.rglob("*.[jJ][sS][oO][nN]") if not p.name.startswith("."))
