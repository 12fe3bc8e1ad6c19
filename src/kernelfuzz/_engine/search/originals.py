"""Keeps the input that first failed, which shows how a fault looks at a real size."""

import tempfile
from pathlib import Path

from kernelfuzz._core.case import Case, elements
from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.operation import Operation
from kernelfuzz._core.writing import write_atomically
from kernelfuzz._engine.corpus.files import save_case
from kernelfuzz._engine.search.stream import CaseSpec

FOLDER = "originals"  # in the corpus
SUFFIX = ".case"  # not .json, so that it is replayed only when it is named
_LARGEST = 2**21  # elements


def source_of(spec: CaseSpec) -> str:
    """A key names the same input on every device, and starts with its seed."""
    given = spec.origin
    sizes = ", ".join(f"{axis}={size}" for axis, size in spec.shape.items() if type(size) is int)
    return f"{given or f'case {spec.key}'} ({sizes})"


def save_original(corpus: Path, op: Operation, case: Case, found: dict[str, object]) -> str:
    """Returns its path, or "" if it is too large to keep."""
    if elements(case.args) > _LARGEST:
        return ""
    try:
        with tempfile.TemporaryDirectory() as scratch:
            saved = save_case(Path(scratch), op, case, found)
            path = corpus / FOLDER / saved.with_suffix(SUFFIX).name
            # It is the shrunk case that belongs in a repository.
            write_atomically(path.with_name(".gitignore"), b"*\n")
            if (tensors := saved.with_suffix(".safetensors")).exists():
                write_atomically(path.with_suffix(".safetensors"), tensors.read_bytes())
            write_atomically(path, saved.read_bytes())
    except OSError as error:
        raise SetupError(f"cannot write a temporary file: {error.strerror}") from error
    return str(path)
