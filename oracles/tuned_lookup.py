"""Is this GEMM shape tuned for this GPU, and with which entry? aiter's rules, over plain rows."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from kernelfuzz._core.contract import Contract, overlap, term, union
from kernelfuzz._core.errors import Failure

FP4 = torch.float4_e2m1fn_x2
BITS = {
    **dict.fromkeys([torch.int8, torch.float8_e4m3fn, torch.float8_e4m3fnuz], 8),
    FP4: 4,
    **dict.fromkeys([torch.bfloat16, torch.float16], 16),
}
# Up to each M, a CSV table is also searched at the next multiple of this.
_STEPS = {256: 16, 1024: 32, 4096: 64, math.inf: 128}
# pandas may read a decimal an ulp or two off.
_PARSING = 1e-12


@dataclass(frozen=True, kw_only=True)
class LookupContract(Contract):
    tables: str | Path | None = None  # a file or a folder; None means the bundled tables
    family: str | None = None  # if they hold several GEMMs for one width of weights
    k_unit: Literal["elements", "bytes"] = "elements"  # of the argument k
    ignores_m: bool = False  # it says whether any M of this N and K is tuned
    archs: Sequence[str] = term((), overlap("archs"))  # the only ones to ask about
    # Likewise; () means all of the tables' widths.
    weights: Sequence[torch.dtype] = term((), overlap("weights"))
    suspects: Sequence[Sequence[int]] = term((), union)  # (N, K) or (M, N, K) to ask about too


class Question(NamedTuple):
    arch: str
    cu_num: int
    dtype: torch.dtype
    m: int
    n: int
    k: int  # in elements


@dataclass(frozen=True, eq=False)
class Row:
    """A CSV row or a JSON bucket. None fits every GPU, and n and k are None in a default file."""

    arch: str | None
    cu_num: int | None
    dtypes: Sequence[torch.dtype]
    rule: Literal["padded", "up to", "from", "any", "never"]  # which M it serves, given `m`
    m: int
    n: int | None
    k: int | None
    config: Mapping[str, Any]
    place: str

    @property
    def tuned(self) -> bool:
        return self.n is not None and self.rule != "any"


class Table:
    def __init__(self, rows: Iterable[Row], dtypes: Sequence[torch.dtype]) -> None:
        """`dtypes` are those that it makes sense to ask about."""
        self.rows, self.dtypes = tuple(rows), dtypes
        self.by_shape: dict[tuple[int | None, int | None], list[Row]] = defaultdict(list)
        for row in self.rows:
            self.by_shape[row.n, row.k].append(row)

    def rows_for(self, question: Question) -> list[Row]:
        """For any M. A shape's own rows replace the default ones whole."""
        own, default = (
            [
                row
                for row in self.by_shape.get(shape, ())
                if row.arch in (None, question.arch)
                and row.cu_num in (None, question.cu_num)
                and question.dtype in row.dtypes
            ]
            for shape in ((question.n, question.k), (None, None))
        )
        return own or default


def right_rows(table: Table, question: Question, ignores_m: bool = False) -> list[Row]:
    """The row that answers, tuned or not; several if the table repeats its key; or none."""
    rows = table.rows_for(question)
    if ignores_m:
        return [row for row in rows if row.tuned and row.rule != "never"]
    ranked = [(rank, row) for row in rows if (rank := _rank(row, question)) is not None]
    best = min((rank for rank, _ in ranked), default=None)
    return [row for rank, row in ranked if rank == best]


def _rank(row: Row, question: Question) -> tuple[int, int] | None:
    """The lowest wins; None if the row does not serve this M."""
    m = question.m
    if row.rule == "padded":
        step = next(step for limit, step in _STEPS.items() if m <= limit)
        if m > 8192 and question.n > 4096:
            coarse = row.m == 8192
        else:
            coarse = row.m.bit_count() == 1 and row.m / 2 < m <= row.m
        fits = [row.m == m, row.m % step == 0 and m <= row.m < m + step, coarse]
        return (0, fits.index(True)) if any(fits) else None
    if row.rule == "up to" and m <= row.m:
        return 1, row.m
    if row.rule == "from" and m >= row.m:
        return 2, -row.m
    return (3, 0) if row.rule == "any" else None


class Answer(NamedTuple):
    tuned: bool
    entry: Mapping[Any, Any] | None = None
    has_fallback: bool = False  # `entry` is meant to be used even if it is not tuned


def read_answer(output: Any) -> Answer:
    """A bool, an entry or None, or aiter's pair of an entry and a bool."""
    match output:
        case None:
            return Answer(False)
        case bool() | np.bool_():
            return Answer(bool(output))
        case Mapping():
            return Answer(True, output)
        case (Mapping() | None as entry, bool() | np.bool_() as tuned):
            return Answer(bool(tuned), entry, has_fallback=True)
    raise Failure(
        "invalid",
        "the answer has the wrong type",
        f"out is {output!r:.80}, but should be a bool, a mapping or None, or (mapping, bool)",
    )


def is_right(answer: Answer, rows: Sequence[Row]) -> bool:
    tuned = [row for row in rows if row.tuned]
    if answer.tuned != bool(tuned):
        return False
    if answer.entry is None:
        return not (answer.has_fallback and rows)
    return not rows or any(not differences(answer.entry, row) for row in tuned or rows)


def differences(entry: Mapping[Any, Any], row: Row) -> dict[str, tuple[Any, Any]]:
    """An entry may leave settings out, add others, and hold numbers as text."""
    given = {str(name).lower(): value for name, value in entry.items()}
    return {
        name: (given[name.lower()], value)
        for name, value in row.config.items()
        if name.lower() in given and not _same(given[name.lower()], value)
    }


def _same(given: Any, value: Any) -> bool:
    if isinstance(value, dict):
        return isinstance(given, Mapping) and all(_same(given.get(k), v) for k, v in value.items())
    if isinstance(value, list):
        alike = isinstance(given, list | tuple) and len(given) == len(value)
        return alike and all(map(_same, given, value))
    try:
        return math.isclose(float(given), float(value), rel_tol=_PARSING) or _text(given) == _text(
            value
        )
    except (TypeError, ValueError, OverflowError):
        return _text(given) == _text(value)


def _text(value: Any) -> str:
    """Readers give an empty cell as "", None or NaN."""
    text = str(value).strip().lower()
    return "" if text in ("none", "nan") else text
