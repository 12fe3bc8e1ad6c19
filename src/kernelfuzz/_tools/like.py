"""Opens an operation that is given as a reference and an example call."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from kernelfuzz._core.callbacks import Callback, blaming, parameters
from kernelfuzz._core.casefile.parsing import fetch, parse
from kernelfuzz._core.casefile.reading import read_document, read_without_operation
from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.imports import import_function
from kernelfuzz._core.operation import Operation
from kernelfuzz._ops import registry
from kernelfuzz._ops._inference.wording import as_code, in_brief
from kernelfuzz._ops.catalogue import open_operation
from kernelfuzz._ops.declare import operation_name
from kernelfuzz._ops.define import describe
from kernelfuzz._report import text
from kernelfuzz._tools.real.dumps import read_dump


def open_any(op: str, like: str | None, fixed: Sequence[str], *targets: str) -> Operation:
    """With `like`, `op` names the reference, as file.py:function or module:function."""
    if not like:
        if fixed:
            raise SetupError("--fixed goes with --like")
        registry.withdraw(op.rpartition(":")[2])
        return open_operation(op, *targets)
    reference = import_function(op)
    options = ["--reference", op, "--like", like, *(w for one in fixed for w in ("--fixed", one))]
    return from_example(reference, _example(reference, like), fixed, options=options)


def from_example(
    reference: Callback,
    like: object,
    fixed: Sequence[str] = (),
    tolerance: Any = None,
    options: Sequence[str] = (),
) -> Operation:
    """`options` are those with which a command finds it again."""
    name = operation_name(reference)
    op = describe(name, reference=reference, like=like, fixed=fixed, tolerance=tolerance)
    registry.adopt(op, options)
    return op


def inferred_lines(op: Operation) -> str:
    return f"{op.name}, as inferred from the example\n{text.table(in_brief(op))}"


def definition(reference: str, like: str, fixed: Sequence[str]) -> str:
    """As code for a module that can see the reference and the example."""
    if ":" not in like and Path(like).suffix.lower() not in (".pt", ".pth"):
        raise SetupError("the printed code has to load the example: give a function or a .pt file")
    example = f"{like.rpartition(':')[2]}()" if ":" in like else f"torch.load({like!r})"
    return as_code(open_any(reference, like, fixed), example)


def _example(reference: Callback, like: str) -> object:
    path = Path(like)
    if path.suffix.lower() in (".json", ".case"):
        try:
            given = read_without_operation(
                read_document(parse(path)), lambda *key: fetch(path, *key)
            )
        except SetupError as error:
            raise SetupError(f"{path}: {error}") from error
        return _as_call(reference, given)
    if ":" not in like or path.exists():
        try:
            return _as_call(reference, read_dump(path, list(parameters(reference))))
        except SetupError as error:
            raise SetupError(f"{path}: {error}") from error
    make = import_function(like)
    # A seed has to name the same cases in every run.
    with torch.random.fork_rng(devices=[]), blaming(make):
        torch.manual_seed(0)
        return make()


def _as_call(reference: Callback, given: dict[str, Any]) -> object:
    """By position as far as that goes, as the kernel may have other names for its parameters."""
    given = {name.rpartition(".")[2]: value for name, value in given.items()}
    wanted, positional = parameters(reference), []
    if not wanted:
        return list(given.values())
    for name, one in wanted.items():
        key = name if name in given else f"{name}_"
        if key not in given or one.kind not in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD):
            break
        positional.append(given.pop(key))
    return {"args": positional, "kwargs": given}
