"""Writing files so that no reader ever sees half of one."""

import os
import secrets
from collections.abc import Callable
from pathlib import Path

from kernelfuzz._core.errors import SetupError


def prepare_folder(folder: Path) -> None:
    """Fail before a run, not after it, if what it finds could not be kept."""
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise SetupError(f"cannot write into {folder}: {existing} is not a writable folder")


def write_each(*writers: Callable[[], object]) -> None:
    """One file that cannot be written is no reason to go without the others."""
    errors = []
    for write in writers:
        try:
            write()
        except SetupError as error:
            errors.append(str(error))
    if errors:
        raise SetupError("; ".join(errors))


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
        raise SetupError(f"cannot write {path}: {error.strerror or error}") from error
