"""aiter's CSV tables: a row for each GPU and shape, with K in elements."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from kernelfuzz.kernels._table_entry import (
    LARGEST_SIZE,
    Entry,
    NotATableError,
    TableError,
    dtype_bits,
    family_name,
    named_bits,
    plain_dtype,
)

# Batched and bf16 tables have further columns in their key.
_OTHER_KEYS = ("B", "bias", "dtype", "outdtype", "scaleAB", "bpreshuffle", "_tag")
_KEYS = ("gfx", "cu_num", "M", "N", "K", "q_dtype_w", *_OTHER_KEYS)
_SPELLING = {
    name.lower(): name for name in (*_KEYS, "kernelId", "splitK", "kernelName", "errRatio")
}
# aiter merges every file whose name holds a family's, such as dsv3_a8w8_tuned_gemm.csv.
_FAMILY = re.compile(r"(a\d+w\d+|bf16)(_blockscale|_bpreshuffle|_mxscale)*_tuned_(batched_)?gemm")


def parse_csv(text: str, path: Path) -> Iterator[Entry]:
    first = next((line for line in text.splitlines() if line.strip()), "")
    separator = max(",;\t|", key=first.count)
    rows = _rows(text, separator, path)
    line, header = next(rows, (1, []))
    columns = _columns(header, f"{path}:{line}")
    named = _FAMILY.search(family_name(path.stem))
    family = named[0] if named else family_name(path.stem)
    for line, cells in rows:
        if len(cells) < len(columns) or any(cells[len(columns) :]):
            raise TableError(f"{path}:{line}: {len(cells)} cells under {len(columns)} columns")
        if cells != header:  # tables that were joined with cat repeat it
            row = {name: cell for name, cell in zip(columns, cells, strict=False) if name}
            yield _entry(row, family, path, line, decimal_comma=separator != ",")


def _rows(text: str, separator: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    lines = io.StringIO(text, newline="")
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield reader.line_num, cells
    except csv.Error as error:
        raise TableError(f"{path}:{reader.line_num}: not CSV: {error}") from None


def _columns(header: list[str], place: str) -> list[str]:
    columns = [_SPELLING.get(name.lower(), name.lower()) for name in header]
    while columns and not columns[-1]:
        columns.pop()
    if missing := [name for name in "MNK" if name not in columns]:
        raise NotATableError(
            f"{place}: the header has no column {', '.join(missing)}; "
            f"it reads {','.join(header)[:80]!r}"
        )
    for name, count in Counter(columns).items():
        if name and count > 1:
            raise TableError(f"{place}: the header has the column {name!r} twice")
        # Taken for a setting, a misspelt key would silently make each row fit every GPU.
        for key in ("cu_num", "q_dtype_w"):
            if name != key and re.sub(r"[\W_]", "", name) == key.replace("_", ""):
                raise TableError(f"{place}: the column {name!r} should be spelt {key}")
    return columns


def _entry(row: dict[str, str], family: str, path: Path, line: int, decimal_comma: bool) -> Entry:
    def size(column: str) -> int:
        whole = re.fullmatch(r"([0-9]{1,10})([.,]00?)?", row[column])
        if not whole or not 1 <= int(whole[1]) <= LARGEST_SIZE:
            raise TableError(
                f"{path}:{line}: {column} is {row[column][:40]!r}, "
                f"but should be a whole number from 1 to {LARGEST_SIZE}"
            )
        return int(whole[1])

    def word(column: str) -> str | None:
        if row.get(column) == "":
            raise TableError(f"{path}:{line}: {column} is empty")
        return row[column].lower() if column in row else None

    dtype_column = "q_dtype_w" if "q_dtype_w" in row else "dtype"
    dtype = plain_dtype(name) if (name := word(dtype_column)) else None
    config = {name: _value(cell, decimal_comma) for name, cell in row.items() if name not in _KEYS}
    others = [name for name in _OTHER_KEYS if row.get(name) and name != dtype_column]
    bits = named_bits(family) or named_bits(row.get("kernelName", ""))
    return Entry(
        family=family,
        arch=word("gfx"),
        cu_num=size("cu_num") if "cu_num" in row else None,
        dtype=dtype,
        bits=dtype_bits(dtype) if dtype else bits,
        bucket=size("M"),
        n=size("N"),
        k_elements=size("K"),
        others=tuple(sorted((name, row[name].lower()) for name in others)),
        path=path,
        line=line,
        _config=json.dumps(config, sort_keys=True),
    )


def _value(cell: str, decimal_comma: bool) -> int | float | str | None:
    number = cell.replace(",", ".") if decimal_comma else cell
    if re.fullmatch(r"-?[0-9]{1,18}(\.0*)?", number):
        return int(number.partition(".")[0])
    if re.fullmatch(r"-?[0-9]{1,18}(\.[0-9]*)?([eE][-+]?[0-9]{1,2})?", number):
        return float(number)
    return cell or None
