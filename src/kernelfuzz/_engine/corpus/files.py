"""Case files: JSON, with large tensors in a safetensors file of the same name."""

import hashlib
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from kernelfuzz._core.case import Case, bits, dtype_name
from kernelfuzz._core.casefile.reading import expect_keys, read_case
from kernelfuzz._core.errors import SetupError, one_line
from kernelfuzz._core.numbers import encode
from kernelfuzz._core.operation import Operation
from kernelfuzz._core.writing import write_atomically
from kernelfuzz._ops.catalogue import find_operation

FORMAT = 1
INLINE_ELEMENTS = 2048
MAX_JSON_BYTES = 32 * 2**20

Contents = Callable[[str, torch.Tensor], dict[str, Any]]


def _args(op: Operation, case: Case, contents: Contents, prefix: str = "") -> dict[str, Any]:
    args = {}
    for name in (argument.name for argument in op.arguments if argument.name in case.args):
        value = case.args[name]
        if isinstance(value, torch.Tensor):
            layout = case.layouts[name].changes() if name in case.layouts else {}
            value = (
                {"dtype": dtype_name(value.dtype), "shape": list(value.shape)}
                | ({"layout": layout} if layout else {})
                | contents(prefix + name, value.contiguous())
            )
        args[name] = dtype_name(value) if isinstance(value, torch.dtype) else value
    return args


def _document(op: Operation, case: Case, contents: Contents) -> dict[str, Any]:
    after = [{"args": _args(op, c, contents, f"after.{i}.")} for i, c in enumerate(case.after)]
    return {"op": op.name, "args": _args(op, case, contents)} | ({"after": after} if after else {})


def content_hash(op: Operation, case: Case) -> str:
    def digest(key: str, tensor: torch.Tensor) -> dict[str, Any]:
        return {"sha256": hashlib.sha256(bits(tensor).numpy().tobytes()).hexdigest()}

    return hashlib.sha256(json.dumps(_document(op, case, digest)).encode()).hexdigest()[:16]


def save_case(corpus: Path, op: Operation, case: Case, found: Mapping[str, object]) -> Path:
    """A case that is there already stays as it is, with whatever a person has noted in it."""
    path = corpus / op.name / f"{content_hash(op, case)}.json"
    if _opens(path):
        return path
    stored = {}

    def contents(key: str, tensor: torch.Tensor) -> dict[str, Any]:
        if tensor.numel() <= INLINE_ELEMENTS:
            return {"data": encode(tensor)}
        stored[key] = _storable(tensor).clone()
        return {"stored": key}

    document = {"format": FORMAT, "found": dict(found)} | _document(op, case, contents)
    if case.repeats > 1:
        document["repeats"] = case.repeats
    if stored:  # first, so that the JSON file never names a file that is not there
        write_atomically(path.with_suffix(".safetensors"), safetensors.torch.save(stored))
    write_atomically(path, (_pretty(document) + "\n").encode())
    return path


def _opens(path: Path) -> bool:
    try:
        load_case(path)
    except SetupError:
        return False
    return True


def _storable(tensor: torch.Tensor) -> torch.Tensor:
    return bits(tensor) if tensor.itemsize == 1 else tensor  # safetensors lacks some FP8 formats


def _pretty(value: Any, indent: str = "") -> str:
    """Indented JSON with each row of numbers on one line."""
    inner = indent + "  "
    if isinstance(value, dict) and value:
        items = [f"{inner}{json.dumps(key)}: {_pretty(item, inner)}" for key, item in value.items()]
        return "{\n" + ",\n".join(items) + f"\n{indent}}}"
    if isinstance(value, list) and value and isinstance(value[0], list | dict):
        return "[\n" + ",\n".join(inner + _pretty(item, inner) for item in value) + f"\n{indent}]"
    return json.dumps(value)


def load_case(path: Path) -> tuple[Operation, Case, dict[str, Any]]:
    """The operation, the case, and the notes on where it was found."""
    try:
        document = _parse(path)
        version = document.get("format", FORMAT) if isinstance(document, dict) else FORMAT
        if type(version) is not int or version < 1:
            raise SetupError(f"format is {version!r:.40}, but should be a version number")
        if version > FORMAT:
            raise SetupError(f"it has format {version}, newer than {FORMAT}: upgrade kernelfuzz")
        expect_keys(
            "the case", document, ["format", "op", "args", "after", "repeats", "found", "note"]
        )
        if "op" not in document:
            raise SetupError('it has no "op"')
        op = find_operation(document["op"])
        case = read_case(op, document, lambda *wanted: _fetch(path, *wanted))
        found = document.get("found", {})
        if not isinstance(found, dict):
            raise SetupError("found should be a JSON object, in braces")
    except SetupError as error:
        raise SetupError(f"{path}: {error}") from error
    return op, case, found | ({"note": document["note"]} if "note" in document else {})


def _parse(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_JSON_BYTES + 1)
        if len(content) > MAX_JSON_BYTES:
            raise SetupError(f"it is over the limit of {MAX_JSON_BYTES // 2**20} MiB for JSON")
        return json.loads(content, object_pairs_hook=_without_duplicates, parse_float=_finite)
    except OSError as error:
        raise SetupError(f"cannot read it: {error.strerror}") from error
    except json.JSONDecodeError as error:
        rest = error.doc[error.pos :]
        hint = (
            '; write infinities and NaN in quotes, as "-inf"'
            if re.match(r"-?(inf|nan)", rest)
            else ""
        )
        problem = f"{error.msg} at {rest[:12]!r}" if rest.strip() else "the file ends too soon"
        raise SetupError(
            f"not JSON, at line {error.lineno}, column {error.colno}: {problem}{hint}"
        ) from error
    except (ValueError, RecursionError) as error:
        raise SetupError(f"not JSON: {one_line(error)}") from error


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise SetupError(f"the key {key!r} is given twice")
    return dict(pairs)


def _finite(text: str) -> float:
    if math.isinf(number := float(text)):
        raise SetupError(f"the number {text:.40} is too large")
    return number


def _fetch(path: Path, key: str, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    beside = path.with_suffix(".safetensors")
    try:
        with safetensors.safe_open(beside, "pt") as file:
            if (actual := file.get_slice(key).get_shape()) != shape:
                raise SetupError(f"{key} has shape {actual} in {beside.name}, not {shape}")
            tensor: torch.Tensor = file.get_tensor(key).clone()
    except (OSError, safetensors.SafetensorError) as error:
        raise SetupError(f"cannot read {key} from {beside.name}: {one_line(error)}") from error
    if tensor.dtype not in (dtype, _storable(torch.empty(0, dtype=dtype)).dtype):
        raise SetupError(
            f"{key} is {dtype_name(tensor.dtype)} in {beside.name}, not {dtype_name(dtype)}"
        )
    return tensor.view(dtype)
