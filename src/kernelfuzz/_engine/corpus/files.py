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
from kernelfuzz._ops.catalogue import find_operation


def save_case(corpus: Path, op: Operation, case: Case, found: Mapping[str, object]) -> Path:
    """A case that is there already stays as it is, with whatever a person has noted in it."""
    path = corpus / op.name / f"{content_hash(op, case)}.json"
    if _opens(path):
        return path
    text, stored = contents_of(op, case, found)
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


def load_case(path: Path) -> tuple[Operation, Case, dict[str, Any]]:
    """The operation, the case, and the notes on where it was found."""
    try:
        document = read_document(parse(path))
        op = find_operation(document.op)
        case = read_case(op, document, partial(fetch, path))
    except SetupError as error:
        raise SetupError(f"{path}: {error}") from error
    return op, case, document.found | ({} if document.note is None else {"note": document.note})
