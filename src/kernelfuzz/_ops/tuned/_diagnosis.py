"""Names the mistake behind a wrong answer.

One answer fits many mistakes: a miss may be a stale list or K in bytes. So each mistake is a model
of a lookup, and the one that is named also predicts the target's answers to a survey of others.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from kernelfuzz._ops.tuned._questions import own_question, pools
from kernelfuzz.oracles.tuned_lookup import (
    FP4,
    Answer,
    LookupContract,
    Question,
    Row,
    Table,
    is_right,
    right_rows,
)

Ask = Callable[[Question], Answer | None]  # None if the target cannot be asked that
_SURVEYED_SHAPES = 6


@dataclass(frozen=True)
class _Mistake:
    cause: str
    detail: str
    part: str  # of the key; a model has one mistake at most for each
    asks: Callable[[Question], Sequence[Question]]  # what is looked up instead


def diagnose(
    table: Table, contract: LookupContract, asked: Question, answer: Answer, ask: Ask
) -> tuple[str, str]:
    """The cause, and what it looks like in words."""
    ask = functools.cache(ask)
    mistakes = list(_mistakes(table, contract))
    pairs = (p for p in itertools.combinations(mistakes, 2) if p[0].part != p[1].part)
    survey = list(_survey(table, contract, asked))

    def predicts(model: Sequence[_Mistake], question: Question, given: Answer | None) -> bool:
        questions = [question]
        for mistake in model:
            questions = [instead for one in questions for instead in mistake.asks(one)]
        rows = [row for one in questions for row in right_rows(table, one, contract.ignores_m)]
        return given is None or is_right(given, rows)

    for model in itertools.chain(zip(mistakes), pairs):
        if predicts(model, asked, answer) and all(predicts(model, q, ask(q)) for q in survey):
            return " and ".join(m.cause for m in model), ", and ".join(m.detail for m in model)
    return _by_elimination(table, contract, asked, answer, ask)


def _mistakes(table: Table, contract: LookupContract) -> Iterator[_Mistake]:
    def scaled(factor: float, dtypes: Sequence[object]) -> Callable[[Question], Sequence[Question]]:
        return lambda q: [q._replace(k=int(q.k * factor)) if q.dtype in dtypes else q]

    def among(**choices: Sequence[object]) -> Callable[[Question], Sequence[Question]]:
        combined = [
            dict(zip(choices, c, strict=True)) for c in itertools.product(*choices.values())
        ]
        return lambda q: [q._replace(**changes) for changes in combined]  # type: ignore[arg-type]

    for factor, words in ((0.5, "half"), (2, "twice"), (4, "four times"), (0.25, "a quarter of")):
        detail = f"it confuses elements with packed bytes, and looks up {words} this K"
        for dtypes in ([FP4], table.dtypes):
            yield _Mistake("K is in the wrong unit", detail, "k", scaled(factor, dtypes))
    firsts = [rows[0] for rows in pools(table).groups]
    archs = sorted({row.arch for row in firsts if row.arch})
    counts = sorted({row.cu_num for row in firsts if row.cu_num})
    for name, word, values in (("arch", "gfx", archs), ("cu_num", "cu_num", counts)):
        cause = f"{word} is ignored"
        yield _Mistake(cause, f"it takes the entries of any {word}", name, among(**{name: values}))
        for value in values:
            yield _Mistake(
                cause, f"it always answers for {word} {value}", name, among(**{name: [value]})
            )
    yield _Mistake(
        "dtype is ignored", "it takes the entries of any dtype", "dtype", among(dtype=table.dtypes)
    )
    yield _Mistake(
        "N and K are swapped", "it looks up N as K", "k", lambda q: [q._replace(n=q.k, k=q.n)]
    )
    if not contract.ignores_m:
        yield _Mistake(
            "M is ignored",
            "it takes the entries of any M (if it is meant to, declare ignores_m=True)",
            "m",
            lambda q: [q._replace(m=row.m) for row in table.by_shape.get((q.n, q.k), ())],
        )


def _survey(table: Table, contract: LookupContract, asked: Question) -> Iterator[Question]:
    """Entries from all over the table and of this shape, and a near miss in each part of each."""
    pool = pools(table)
    groups = [rows for rows in pool.groups if rows[0].n] or pool.groups
    spread = [rows[0] for rows in groups[:: max(len(groups) // _SURVEYED_SHAPES, 1)]]
    for number, row in enumerate([*spread, *table.by_shape.get((asked.n, asked.k), ())[:1]]):
        own = own_question(row, contract)
        archs = [arch for arch, _ in pool.gpus if arch != own.arch]
        counts = [count for _, count in pool.gpus if count != own.cu_num]
        yield own
        yield own._replace(k=own.k * 2)
        yield own._replace(k=own.k // 2)
        yield own._replace(arch=archs[number % len(archs)])
        yield own._replace(cu_num=counts[number % len(counts)])
        yield own._replace(dtype=table.dtypes[number % len(table.dtypes)])
        yield own._replace(m=own.m * 5 + 1)


def _by_elimination(
    table: Table, contract: LookupContract, asked: Question, answer: Answer, ask: Ask
) -> tuple[str, str]:
    right = right_rows(table, asked, contract.ignores_m)
    tuned = [row for row in table.rows_for(asked) if row.tuned]
    if answer.tuned == any(row.tuned for row in right):
        if answer.entry is None:
            return "a miss has no fallback", "it drops the entry that the tables keep for a miss"
        if not any(is_right(answer, [row]) for row in table.rows_for(asked)):
            return "the entry is not the table's", "it holds a stale copy, or another shape's entry"
    elif answer.tuned and right and answer.entry and _is_entry_of(answer, right):
        return "a fallback is taken for tuned", "it counts a default file or `any` as tuned"
    elif answer.tuned and not tuned:
        return "a stale list: it claims a shape that is not tuned", (
            "it answers from a hard-coded list that still has this shape"
        )
    elif not answer.tuned and not any(
        (given := ask(asked._replace(m=row.m))) and given.tuned for row in tuned[:_SURVEYED_SHAPES]
    ):
        # Both look the same from outside, as such a target is not told which M to try.
        probes = f", or else probes no M like {tuned[0].m}" if contract.ignores_m else ""
        return "a stale list: it misses a shape that is tuned", (
            f"it answers from a hard-coded list that lacks this shape{probes}"
        )
    return "M falls in the wrong bucket", "it knows this N and K, but has other rules for M"


def _is_entry_of(answer: Answer, rows: Sequence[Row]) -> bool:
    return is_right(answer._replace(tuned=False), rows)
