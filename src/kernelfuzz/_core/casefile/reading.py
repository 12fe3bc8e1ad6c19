"""From a parsed JSON document to a case, refusing whatever is mistyped or too large."""

import math
from collections.abc import Callable, Collection
from dataclasses import fields
from typing import Any, get_args

import torch

from kernelfuzz._core.case import MOST_ROWS, Case, Layout, dtype_name
from kernelfuzz._core.errors import SetupError, unknown
from kernelfuzz._core.numbers import decode
from kernelfuzz._core.operation import Argument, Operation, sizes

# What one call's tensors may take with their padding, and the addresses that far rows may span.
MAX_BYTES = 4 * 2**30
MAX_REACH = 2**34
MAX_REPEATS, MAX_EARLIER_CALLS = 10_000, 1000

Fetch = Callable[[str, list[int], torch.dtype], torch.Tensor]  # from the safetensors file


def expect_keys(what: str, value: Any, known: Collection[str]) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise SetupError(f"{what} should be a JSON object, in braces")
    for key in value:
        if key not in known:
            raise unknown(f"key in {what}:", key, known)
    return value


def _count(what: str, value: Any, low: int, high: int) -> int:
    if type(value) is not int or not low <= value <= high:
        raise SetupError(
            f"{what} is {value!r:.40}, but should be a whole number from {low} to {high}"
        )
    return value


def read_case(op: Operation, document: dict[str, Any], fetch: Fetch) -> Case:
    earlier = document.get("after", [])
    if not isinstance(earlier, list) or len(earlier) > MAX_EARLIER_CALLS:
        raise SetupError(f"after should be a list of at most {MAX_EARLIER_CALLS} calls")
    calls = [expect_keys("an entry of after", call, ["args"]) for call in earlier] + [document]
    entries = [_entries(op, call.get("args")) for call in calls]
    needed = sum(_bytes(entry) for call in entries for entry in call.values())
    if needed > MAX_BYTES:
        raise SetupError(
            f"it asks for {needed / 2**30:.1f} GiB; the limit is {MAX_BYTES // 2**30} GiB"
        )
    *after, last = (_call(op, call, fetch) for call in entries)
    repeats = _count("repeats", document.get("repeats", 1), 1, MAX_REPEATS)
    return Case(last.args, last.layouts, tuple(after), repeats)


def _entries(op: Operation, given: Any) -> dict[str, Any]:
    """Each argument's scalar, or its tensor's description with the defaults filled in."""
    given = expect_keys("args", given, [argument.name for argument in op.arguments])
    entries: dict[str, Any] = {}
    for argument in op.arguments:
        value = given.get(argument.name)
        if value is not None:
            entries[argument.name] = (_describe if argument.axes else read_scalar)(argument, value)
        elif argument.optional and not argument.keyword:
            entries[argument.name] = None
        elif not argument.keyword:
            raise SetupError(f"args lacks {argument.name}")
    return entries


def _dtype(what: str, name: Any, allowed: Collection[torch.dtype]) -> torch.dtype:
    known = {dtype_name(dtype): dtype for dtype in allowed}
    if (dtype := known.get(str(name).removeprefix("torch."))) is None:
        raise SetupError(f"{what} is {name!r:.40}, but should be {' or '.join(known)}")
    return dtype


def read_scalar(argument: Argument, value: Any) -> Any:
    kind = argument.types[0]
    if isinstance(kind, torch.dtype):
        return _dtype(argument.name, value, argument.types)
    if kind is float and type(value) in (int, float) and abs(value) < 1e38:
        return float(value)
    if kind is int:
        return _count(argument.name, value, 0, 2**63 - 1)
    if type(value) is not kind or kind is float:
        raise SetupError(
            f"{argument.name} is {value!r:.40}, but should be a finite {kind.__name__}"
        )
    return value


def _describe(argument: Argument, value: Any) -> dict[str, Any]:
    name = argument.name
    entry = value if isinstance(value, dict) else {"data": value}
    entry = dict(expect_keys(name, entry, ["dtype", "shape", "layout", "data", "stored"]))
    entry["dtype"] = _dtype(
        f"the dtype of {name}", entry.get("dtype", argument.types[0]), argument.types
    )
    entry["layout"] = _layout(name, entry.get("layout", {}))
    if "shape" in entry:
        if not isinstance(entry["shape"], list) or len(entry["shape"]) != len(argument.axes):
            raise SetupError(f"the shape of {name} should be a list: [{', '.join(argument.axes)}]")
        for size in entry["shape"]:
            _count(f"a size of {name}", size, 0, 2**40)
    if "data" in entry:
        data = entry["data"] = decode(name, entry["data"], entry["dtype"], len(argument.axes))
        shape = entry.setdefault("shape", list(data.shape))
        if shape != list(data.shape) and (data.numel() or math.prod(shape)):
            entry["mismatch"] = f"{name} says shape {shape}, but its data has {list(data.shape)}"
    elif "shape" not in entry or not isinstance(entry.get("stored"), str):
        raise SetupError(f"{name} needs data, or else a shape and the name it is stored under")
    return entry


def _layout(name: str, value: Any) -> Layout:
    known = {f.name: f for f in fields(Layout)}
    for key, item in expect_keys(f"the layout of {name}", value, known).items():
        what, kind = f"the {key} of {name}", known[key].type
        if kind is int:
            most = {"reach": MAX_REACH, "preceded": MOST_ROWS}.get(key, 2**40)
            _count(what, item, 1 if key == "step" else 0, most)
        elif item not in (choices := get_args(kind) or (True, False)):
            raise SetupError(f"{what} is {item!r:.40}, but should be one of {choices}")
    return Layout(**value)


def _bytes(entry: Any) -> int:
    if not isinstance(entry, dict):
        return 0
    layout, itemsize = entry["layout"], entry["dtype"].itemsize
    shape = [max(size, 1) for size in entry["shape"]]  # an empty tensor can still be absurdly long
    rows = shape[-1] if layout.transposed else shape[0]
    gaps = rows * (layout.padding * itemsize + layout.align)
    return int((math.prod(shape) * layout.step + layout.offset) * itemsize + gaps)


def _call(op: Operation, entries: dict[str, Any], fetch: Fetch) -> Case:
    args, layouts = dict(entries), {}
    for name, entry in entries.items():
        if isinstance(entry, dict):
            if "mismatch" in entry:
                raise SetupError(entry["mismatch"])
            shape = entry["shape"]
            if entry["layout"].changes():
                layouts[name] = entry["layout"]
            inline = "data" in entry
            args[name] = (
                entry["data"].reshape(shape)
                if inline
                else fetch(entry["stored"], shape, entry["dtype"])
            )
    sizes(op, args)
    op.check(args)
    return Case(args, layouts)
