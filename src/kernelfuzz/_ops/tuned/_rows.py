"""Hands the oracle the tables that a case is about, as plain rows. Only the reader is shared."""

import functools
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from kernelfuzz._core.case import Args, dtype_name
from kernelfuzz._core.errors import SetupError
from kernelfuzz.kernels._table_buckets import bounds
from kernelfuzz.kernels._table_csv import parse_csv
from kernelfuzz.kernels._table_entry import Entry, TableError
from kernelfuzz.kernels._table_files import BUNDLED
from kernelfuzz.kernels._table_json import unshadowed
from kernelfuzz.kernels.tuned_lookup import read_tables
from kernelfuzz.oracles.tuned_lookup import BITS, LookupContract, Question, Row, Table

_MOST_CHARACTERS = 2**16  # of a table inside a case


@contextmanager
def as_setup_error() -> Iterator[None]:
    try:
        yield
    except TableError as error:
        raise SetupError(str(error)) from None


def table_of(args: Args, contract: LookupContract) -> Table:
    return inline_table(args["table"]) if "table" in args else named_table(contract)


def named_table(contract: LookupContract) -> Table:
    return _read(Path(contract.tables or BUNDLED), contract.family)


@functools.lru_cache(maxsize=8)
def inline_table(text: str) -> Table:
    if len(text) > _MOST_CHARACTERS:
        raise SetupError(f"table is longer than the limit of {_MOST_CHARACTERS} characters")
    with as_setup_error():
        return Table(map(_row, parse_csv(text, Path("table"))), list(BITS))


@functools.cache
def _read(path: Path, family: str | None) -> Table:
    with as_setup_error():
        entries = unshadowed(read_tables(path, family=family).entries)
    for bits in set(BITS.values()):
        if len(families := {e.family for e in entries if e.bits in (None, bits)}) > 1:
            raise SetupError(
                f"{path} holds the tables of several GEMMs; "
                f"give the contract a family: {', '.join(sorted(families))}"
            )
    # No question names a batch size or the like, so none reaches the entries that need one.
    rows = [row for row in (_row(entry) for entry in entries if not entry.others) if row.dtypes]
    if not rows:
        raise SetupError(
            f"{path} has no entry that is keyed on no more than GPU, a known dtype, M, N and K"
        )
    widths = {BITS[dtype] for row in rows for dtype in row.dtypes}
    return Table(rows, [dtype for dtype, bits in BITS.items() if bits in widths])


def _row(entry: Entry) -> Row:
    rule: Any = "any" if entry.bucket == "any" else "never"
    m = 1
    if isinstance(entry.bucket, int):
        rule, m = "padded", entry.bucket
    elif found := re.fullmatch(r"M_(LEQ|GEQ)_([1-9][0-9]{0,9})", entry.bucket):
        m = int(found[2])
        if m in bounds(entry.family):
            rule = "up to" if found[1] == "LEQ" else "from"
    dtypes = _dtypes(entry.dtype, entry.bits)
    place = f"{entry.path.name}:{entry.line or entry.bucket}"
    return Row(
        entry.arch, entry.cu_num, dtypes, rule, m, entry.n, entry.k_elements, entry.config, place
    )


@functools.cache
def _dtypes(name: str | None, bits: int | None) -> Sequence[torch.dtype]:
    return [d for d in BITS if name in (None, dtype_name(d)) and bits in (None, BITS[d])]


def question_of(args: Args, contract: LookupContract) -> Question:
    asked = Question(*(args[name] for name in Question._fields))
    in_bytes = contract.k_unit == "bytes"
    return asked._replace(k=asked.k * 8 // BITS[asked.dtype]) if in_bytes else asked


def args_of(question: Question, contract: LookupContract) -> dict[str, Any]:
    k = question.k * BITS[question.dtype] // 8 if contract.k_unit == "bytes" else question.k
    return question._replace(k=max(k, 1))._asdict()
