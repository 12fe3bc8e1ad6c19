"""Finding case files."""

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
    known = sorted(folder.name for folder in BUNDLED.iterdir())
    if op not in known and not registry.look_up(op):
        raise unknown("operation", op, [*known, *registry.DEFINED])
    own = own_corpora() if corpus is None else [Path(corpus)]
    by_name = {path.name: path for root in (BUNDLED, *own) for path in case_files(root / op)}
    return [by_name[name] for name in sorted(by_name)]


def case_files(folder: Path) -> list[Path]:
    # Hidden files are an editor's or another system's, not cases.
    return sorted(p for p in folder.rglob("*.[jJ][sS][oO][nN]") if not p.name.startswith("."))
