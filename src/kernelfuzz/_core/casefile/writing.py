"""From a case to JSON, with large tensors set aside for a safetensors file."""

import hashlib
import json
from collections.abc import Callable, Mapping
from typing import Any

import torch

from kernelfuzz._core.case import Case, bits, dtype_name
from kernelfuzz._core.casefile.schema import FORMAT, FORMAT_2_KEYS
from kernelfuzz._core.layout import FIELD_ALIASES, PACKED
from kernelfuzz._core.numbers import encode
from kernelfuzz._core.operation import Operation

INLINE_ELEMENTS = 2048
# These stay in the files that are written, so that a case keeps its hash and its name.
_FORMAT_1_NAMES = {new: old for old, new in FIELD_ALIASES.items()}

Contents = Callable[[str, torch.Tensor], dict[str, Any]]


def _args(op: Operation, case: Case, contents: Contents, prefix: str = "") -> dict[str, Any]:
    args = {}
    for argument in (argument for argument in op.arguments if argument.name in case.args):
        name, value = argument.name, case.args[argument.name]
        if isinstance(value, torch.Tensor):
            changes = case.layouts.get(name, PACKED).changes()
            layout = {_FORMAT_1_NAMES.get(key, key): item for key, item in changes.items()}
            value = (
                {"dtype": dtype_name(value.dtype), "shape": list(value.shape)}
                | ({"layout": layout} if layout else {})
                | contents(prefix + name, value.contiguous())
            )
        elif isinstance(value, torch.dtype):
            value = dtype_name(value)
        elif argument.types[0] is object and value is not None:
            value = (
                list(value)
                if isinstance(value, tuple) and all(type(v) is int for v in value)
                else type(value).__name__
            )
        args[name] = value
    return args


def _document(op: Operation, case: Case, contents: Contents) -> dict[str, Any]:
    after = [{"args": _args(op, c, contents, f"after.{i}.")} for i, c in enumerate(case.after)]
    configs = dict(sorted(case.configs.items()))
    more = {"after": after, "configs": configs, "sanitizer": case.sanitizer}
    given = {key: value for key, value in more.items() if value}
    return {"op": op.name, "args": _args(op, case, contents)} | given


def content_hash(op: Operation, case: Case) -> str:
    def digest(key: str, tensor: torch.Tensor) -> dict[str, Any]:
        return {"sha256": hashlib.sha256(bits(tensor).numpy().tobytes()).hexdigest()}

    return hashlib.sha256(json.dumps(_document(op, case, digest)).encode()).hexdigest()[:16]


def contents_of(
    op: Operation, case: Case, found: Mapping[str, object], say_whose: bool = False
) -> tuple[str, dict[str, torch.Tensor]]:
    stored = {}

    def contents(key: str, tensor: torch.Tensor) -> dict[str, Any]:
        if tensor.numel() <= INLINE_ELEMENTS:
            return {"data": encode(tensor)}
        stored[key] = storable(tensor).clone()
        return {"stored": key}

    keys = {
        key
        for call in (case, *case.after)
        for one in call.layouts.values()
        for key in one.changes()
    }
    is_new = keys & FORMAT_2_KEYS or case.shared or case.configs or case.sanitizer or say_whose
    document = {"format": FORMAT if is_new else 1, "found": dict(found)}
    document |= _document(op, case, contents)
    if say_whose:
        document["bundled"] = op.bundled
    if case.shared:
        document["shared_inputs"] = True
    if case.repeats > 1:
        document["repeats"] = case.repeats
    return _pretty(document) + "\n", stored


def storable(tensor: torch.Tensor) -> torch.Tensor:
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
