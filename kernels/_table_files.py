"""From a file or a folder to entries."""

from pathlib import Path

from kernelfuzz.kernels._table_csv import parse_csv
from kernelfuzz.kernels._table_entry import Entry, NotATableError, TableError
from kernelfuzz.kernels._table_json import parse_json

MOST_BYTES = 32 * 2**20  # all of aiter's tables together have 9 MiB


def read_entries(path: Path) -> tuple[list[Entry], list[Path]]:
    """The entries at or under `path`, and the files there that are no tuned GEMM tables."""
    try:
        files = _files(path)
        if sum(file.stat().st_size for file in files) > MOST_BYTES:
            raise TableError(f"{path}: more than the limit of {MOST_BYTES // 2**20} MiB of tables")
        if files == [path]:
            return _read(path), []
        entries, skipped = [], [file for file in files if "untuned" in file.name.lower()]
        for file in sorted(set(files) - set(skipped)):
            try:
                entries += _read(file)
            except NotATableError:
                if "gemm" in f"{file.parent.name}/{file.name}".lower():
                    raise
                skipped.append(file)
    except OSError as error:
        raise TableError(f"{error.filename or path}: {error.strerror}") from None
    if len(skipped) == len(files):
        raise TableError(f"{path}: no tuned GEMM table (.csv or .json) in this folder")
    return entries, skipped


def _files(path: Path) -> list[Path]:
    if path.is_dir():
        found = path.rglob("*")
        return [f for f in found if f.suffix.lower() in (".csv", ".tsv", ".json") and f.is_file()]
    if path.exists() and not path.is_file():
        raise TableError(f"{path}: neither a file nor a folder")
    return [path]


def _read(path: Path) -> list[Entry]:
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise TableError(
            f"{path}: not UTF-8 text (byte {error.start}); save it as CSV or JSON in UTF-8"
        ) from None
    if "\0" in text:
        raise TableError(f"{path}: not UTF-8 text (it holds NUL bytes); save it in UTF-8")
    return list((parse_json if path.suffix.lower() == ".json" else parse_csv)(text, path))
