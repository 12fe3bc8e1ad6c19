"""The verdict on a lookup. It needs further calls: to name a mistake, and to try the cache."""

import contextlib
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

from kernelfuzz._core.case import Args, dtype_name
from kernelfuzz._core.errors import Failure
from kernelfuzz._core.verdict import Trial
from kernelfuzz._ops.tuned._diagnosis import diagnose
from kernelfuzz._ops.tuned._questions import pools
from kernelfuzz._ops.tuned._rows import args_of, question_of, table_of
from kernelfuzz.oracles import tuned_lookup as oracle
from kernelfuzz.oracles.tuned_lookup import Answer, Question, Row, Table

_ADDED = "ADDED_BY_A_CALLER"


def question_further(args: Args, trial: Trial) -> None:
    contract = trial.contract
    table, asked = table_of(args, contract), question_of(args, contract)
    right = oracle.right_rows(table, asked, contract.ignores_m)
    answer = oracle.read_answer(trial.call(args)["out"])

    def ask(question: Question) -> Answer | None:
        other = {**args, **args_of(question, contract)}
        with contextlib.suppress(Failure):  # that is another fault, for another case to find
            if trial.takes(other) and question_of(other, contract) == question:
                return oracle.read_answer(trial.call(other)["out"])
        return None

    # As a trait, this keeps a case from shrinking to a GPU with one compute unit.
    known = any(count == asked.cu_num for _, count in pools(table).gpus)
    traits = [] if known else ["an unknown count of compute units"]
    if not oracle.is_right(answer, right):
        cause, likeness = diagnose(table, contract, asked, answer, ask)
        message = f"{_mismatch(table, asked, answer, right)}. It looks as if {likeness}"
        if contract.tables is None and "table" not in args:
            message += ". Its contract names no tables, so the bundled ones were used"
        raise Failure("wrong", cause, message, traits=traits)
    if answer.entry is not None:
        with _changed(answer.entry):
            again = oracle.read_answer(trial.call(args)["out"]).entry
            if _is_marked(again):
                raise Failure(
                    "unstable",
                    "callers can change a cached entry",
                    "a key that a caller added to the entry is there in the next lookup's too; "
                    "return a deep copy, or a read-only mapping",
                )


def _mismatch(table: Table, asked: Question, answer: Answer, right: list[Row]) -> str:
    shape = (
        f"M={asked.m}, N={asked.n}, K={asked.k} elements of {dtype_name(asked.dtype)} "
        f"on {asked.arch} with {asked.cu_num} CUs"
    )
    tuned = [row for row in right if row.tuned]
    if tuned and not answer.tuned:
        return f"{shape} is said not to be tuned, but {tuned[0].place} tunes it"
    if answer.tuned and not tuned:
        nearest = table.rows_for(asked) or table.by_shape.get((asked.n, asked.k))
        hint = f" (the nearest is {(right or nearest)[0].place})" if nearest else ""
        return f"{shape} is said to be tuned, but no entry tunes it{hint}"
    row = (tuned or right)[0]
    if answer.entry is None:
        return f"{shape} gets no entry, but should get {row.place}"
    name, (given, wanted) = next(iter(oracle.differences(answer.entry, row).items()))
    return f"{shape} gets {name}={given!r:.80}, but {row.place} has {wanted!r:.80}"


def _mappings(value: Any, depth: int = 4) -> Iterator[Mapping[Any, Any]]:
    if isinstance(value, Mapping) and depth:
        yield value
        for inner in list(value.values()):
            yield from _mappings(inner, depth - 1)


@contextlib.contextmanager
def _changed(entry: Mapping[Any, Any]) -> Iterator[None]:
    """Adds a key at every depth, and takes it out again so that later cases are not affected."""
    changed = []
    for mapping in list(_mappings(entry)):
        if isinstance(mapping, MutableMapping):
            with contextlib.suppress(Exception):  # a frozen dictionary may refuse as it likes
                mapping[_ADDED] = True
                changed.append(mapping)
    try:
        yield
    finally:
        for mapping in changed:
            mapping.pop(_ADDED, None)


def _is_marked(entry: Any) -> bool:
    return any(_ADDED in mapping for mapping in _mappings(entry))
