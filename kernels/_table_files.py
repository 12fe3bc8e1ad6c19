"""From a file or a folder to entries."""

from pathlib import Path

from kernelfuzz.kernels._table_csv import parse_csv
from kernelfuzz.kernels._table_entry import Entry, NotATableError, TableError
from kernelfuzz.kernels._table_json import parse_json

BUNDLED = Path(__file__).with_name("tuned")
MOST_BYTES = 32 * 2**20  # all of aiter's tables together have 10 MiB
MOST_LINES = 200_000  # of one file; aiter's longest has fewer than 10,000


def read_entries(path: Path) -> tuple[list[Entry], list[Path]]:
    """The entries at or under `path`, and the files there that are no tuned GEMM tables."""
    try:
        files = _files(path)
        if sum(file.stat().st_size for file in files) > MOST_BYTES:
            raise TableError(f"{path}: more than the limit of {MOST_BYTES // 2**20} MiB of tables")
        if files == [path]:
            return _read(path), []
        found = {file: _read_if_a_table(file) for file in sorted(files)}
    except OSError as error:
        raise TableError(f"{error.filename or path}: {error.strerror}") from None
    skipped = [file for file, entries in found.items() if entries is None]
    if len(skipped) == len(files):
        raise TableError(f"{path}: no tuned GEMM table (.csv or .json) in this folder")
    return [entry for entries in found.values() for entry in entries or ()], skipped


def _files(path: Path) -> list[Path]:
    if path.is_dir():
        found = path.rglob("*")
        return [f for f in found if f.suffix.lower() in (".csv", ".tsv", ".json") and f.is_file()]
    if path.exists() and not path.is_file():
        raise TableError(f"{path}: neither a file nor a folder")
    return [path]


def _read_if_a_table(path: Path) -> list[Entry] | None:
    """aiter keeps its lists of untuned shapes, and other kernels' tables, in the same folders."""
    if "untuned" in path.name.lower():
        return None
    try:
        entries = _read(path)
    except NotATableError:
        if "gemm" in f"{path.parent.name}/{path.name}".lower():
            raise
        return None
    # Convolutions have M buckets too, under other rules.
    gemm = all(e.line or e.bits or e.family.startswith("gemm") for e in entries)
    return entries if gemm else None


def _read(path: Path) -> list[Entry]:
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise TableError(
            f"{path}: not UTF-8 text (byte {error.start}); save it as CSV or JSON in UTF-8"
        ) from None
    if "\0" in text:
        raise TableError(f"{path}: not UTF-8 text (it holds NUL bytes); save it in UTF-8")
    if max(text.count("\n"), text.count("\r")) > MOST_LINES:
        raise TableError(f"{path}: more than the limit of {MOST_LINES:,} lines")
    return list((parse_json if path.suffix.lower() == ".json" else parse_csv)(text, path))
