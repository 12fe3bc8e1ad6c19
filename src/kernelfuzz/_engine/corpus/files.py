"""Saves and opens cases: JSON, with large tensors in a safetensors file of the same name."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch

from kernelfuzz._core.case import Case
from kernelfuzz._core.casefile.parsing import fetch, parse
from kernelfuzz._core.casefile.reading import read_case, read_document
from kernelfuzz._core.casefile.writing import content_hash, contents_of
from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.operation import Operation
from kernelfuzz._core.writing import write_atomically
from kernelfuzz._engine.corpus.folders import is_bundled
from kernelfuzz._ops.catalogue import NAMES, bundled_operation, named_operation
from kernelfuzz._ops.registry import FIRST_RELEASE


def save_case(corpus: Path, op: Operation, case: Case, found: Mapping[str, object]) -> Path:
    """A case that is there already stays as it is, with whatever a person has noted in it."""
    path = corpus / op.name / f"{content_hash(op, case)}.json"
    if _opens(path):
        return path
    say_whose = op.name in NAMES and not (op.bundled and op.name in FIRST_RELEASE)
    text, stored = contents_of(op, case, found, say_whose)
    if stored:  # first, so that the JSON file never names a file that is not there
        write_atomically(path.with_suffix(".safetensors"), safetensors.torch.save(stored))
    write_atomically(path, text.encode())
    return path


def _opens(path: Path) -> bool:
    try:
        load_case(path)
    except SetupError:
        return False
    return True


def _operation_of(name: str, bundled: bool | None) -> Operation:
    if bundled and name in NAMES:
        return bundled_operation(name)
    op = named_operation(name)
    if op.bundled and bundled is False:
        raise SetupError(
            f"it is a case of your own {name}, not of the bundled one"
            " (list the file that defines it in tool.kernelfuzz.operations)"
        )
    return op


def load_case(path: Path) -> tuple[Operation, Case, dict[str, Any]]:
    """The operation, the case, and the notes on where it was found."""
    try:
        document = read_document(parse(path))
        op = _operation_of(document.op, is_bundled(path, document.bundled))
        case = read_case(op, document, partial(fetch, path))
    except SetupError as error:
        raise SetupError(f"{path}: {error}") from error
    return op, case, document.found | ({} if document.note is None else {"note": document.note})
