"""Finding case files, and writing files so that no reader ever sees half of one."""

import os
import secrets
from pathlib import Path

from kernelfuzz import _registry
from kernelfuzz._errors import SetupError, unknown
from kernelfuzz._project import DEFAULT_CORPUS, configured_corpus

BUNDLED = (Path(__file__).parents[1] / "corpora").resolve()


def default_corpus() -> Path:
    return configured_corpus(Path.cwd()) or Path(DEFAULT_CORPUS)


def own_corpora() -> list[Path]:
    """Cases in ./corpora are read even if new ones go elsewhere, so that none is lost sight of."""
    return [*dict.fromkeys((Path(DEFAULT_CORPUS), default_corpus()))]


def saved_cases(op: str, corpus: str | os.PathLike[str] | None = None) -> list[Path]:
    """The files of an operation's cases: those that ship with kernelfuzz, and those in `corpus`."""
    known = sorted(folder.name for folder in BUNDLED.iterdir())
    if op not in known and not _registry.look_up(op):
        raise unknown("operation", op, [*known, *_registry.DEFINED])
    own = own_corpora() if corpus is None else [Path(corpus)]
    by_name = {path.name: path for root in (BUNDLED, *own) for path in case_files(root / op)}
    return [by_name[name] for name in sorted(by_name)]


def case_files(folder: Path) -> list[Path]:
    # Hidden files are an editor's or another system's, not cases.
    return sorted(p for p in folder.rglob("*.[jJ][sS][oO][nN]") if not p.name.startswith("."))


def prepare_folder(folder: Path) -> None:
    """Fail before a run, not after it, if what it finds could not be kept."""
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise SetupError(f"cannot write into {folder}: {existing} is not a writable folder")


def write_atomically(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}") from error
