"""From a parsed JSON document to a case, refusing whatever is mistyped or too large."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any

import torch
from annotated_types import Interval

from kernelfuzz._core.argument import Argument
from kernelfuzz._core.axes import varies_in_ndim
from kernelfuzz._core.case import Case, dtype_name
from kernelfuzz._core.casefile.schema import FORMAT, Call, Document, TensorEntry
from kernelfuzz._core.errors import SetupError, unknown
from kernelfuzz._core.layout import FIELD_ALIASES, PACKED, Layout
from kernelfuzz._core.legality import check, check_layouts
from kernelfuzz._core.numbers import decode
from kernelfuzz._core.operation import Operation
from kernelfuzz._core.typed import build

MAX_BYTES = 4 * 2**30  # that a case's tensors may take, with their padding

Fetch = Callable[[str, list[int], torch.dtype], torch.Tensor]  # from the safetensors file
_SCALARS = {
    int: Annotated[int, Interval(ge=-(2**63), le=2**63 - 1)],
    float: Annotated[float, Interval(gt=-1e38, lt=1e38)],
    tuple: tuple[int, ...],
}


@dataclass(frozen=True)
class _Tensor:
    """One that may not be loaded yet."""

    dtype: torch.dtype
    shape: list[int]
    layout: Layout
    data: torch.Tensor | str


def read_document(parsed: Any) -> Document:
    """The arguments are left as they are, for `read_case`."""
    if not isinstance(parsed, dict):
        raise SetupError("the case should be a JSON object, in braces")
    if type(version := parsed.get("format")) is int and version > FORMAT:
        raise SetupError(f"it has format {version}, newer than {FORMAT}: upgrade kernelfuzz")
    earlier = parsed.get("after")
    outline = _without_args(parsed) | (
        {"found": {}} if isinstance(parsed.get("found"), dict) else {}
    )
    outline |= {"after": [*map(_without_args, earlier)]} if isinstance(earlier, list) else {}
    build(Document, outline | {"note": None}, "case")
    calls = [Call(**call) for call in earlier or ()]
    return replace(Document(**parsed), after=calls)


def _without_args(call: Any) -> Any:
    return (
        {**call, "args": {}}
        if isinstance(call, dict) and isinstance(call.get("args"), dict)
        else call
    )


def read_case(op: Operation, document: Document, fetch: Fetch) -> Case:
    calls = [_entries(op, call.args) for call in (*document.after, Call(document.args))]
    needed = sum(_bytes(e) for call in calls for e in call.values() if isinstance(e, _Tensor))
    if needed > MAX_BYTES:
        limit = f"the limit is {MAX_BYTES // 2**30} GiB"
        raise SetupError(f"it asks for {needed / 2**30:.1f} GiB; {limit}")
    *after, last = (replace(_call(op, c, fetch), sanitizer=document.sanitizer) for c in calls)
    last = replace(last, shared=document.shared_inputs, configs=document.configs)
    return replace(last, after=tuple(after), repeats=document.repeats)


def read_without_operation(document: Document, fetch: Fetch) -> dict[str, Any]:
    """The arguments of a case that kernelfuzz wrote, in which each tensor says what it is."""
    args = dict(document.args)
    for name, value in document.args.items():
        if isinstance(value, dict):
            dtype = _dtype(f"the dtype of {name}", value.get("dtype"), ())
            entry = _tensor(Argument(name=name, axes=("*any",), types=(dtype,)), value)
            if _bytes(entry) > MAX_BYTES:
                raise SetupError(f"{name} is over the limit of {MAX_BYTES // 2**30} GiB")
            args[name] = _loaded(name, entry, fetch)
        elif isinstance(value, str) and isinstance(getattr(torch, value, None), torch.dtype):
            args[name] = getattr(torch, value)
    return args


def _loaded(name: str, entry: _Tensor, fetch: Fetch) -> torch.Tensor:
    shape, data = entry.shape, entry.data
    if isinstance(data, str):
        return fetch(data, shape, entry.dtype)
    if shape != list(data.shape) and (data.numel() or math.prod(shape)):
        raise SetupError(f"{name} says shape {shape}, but its data has {list(data.shape)}")
    return data.reshape(shape)


def _entries(op: Operation, given: Mapping[str, Any]) -> dict[str, Any]:
    names = [argument.name for argument in op.arguments]
    for name in (name for name in given if name not in names):
        raise unknown("key in args:", name, names)
    entries: dict[str, Any] = {}
    for argument in op.arguments:
        if (value := given.get(argument.name)) is not None:
            entries[argument.name] = (_tensor if argument.is_tensor else read_scalar)(
                argument, value
            )
        elif argument.optional and not argument.keyword:
            entries[argument.name] = None
        elif not argument.keyword:
            raise SetupError(f"args lacks {argument.name}")
    return entries


def _dtype(what: str, name: Any, allowed: Collection[torch.dtype]) -> torch.dtype:
    every = (value for value in vars(torch).values() if isinstance(value, torch.dtype))
    known = {dtype_name(dtype): dtype for dtype in allowed or every}
    if (dtype := known.get(str(name).removeprefix("torch."))) is None:
        raise SetupError(f"{what} is {name!r:.40}, but should be {' or '.join(known)}")
    return dtype


def read_scalar(argument: Argument, value: Any) -> Any:
    if argument.types[0] is object:  # a case only names it
        return argument.values[0]
    if (kind := argument.types[0]) is torch.dtype:
        return _dtype(argument.name, value, argument.values)
    return build(_SCALARS.get(kind, kind), value, argument.name)


def _tensor(argument: Argument, value: Any) -> _Tensor:
    name, given = argument.name, dict(value) if isinstance(value, dict) else {"data": value}
    data = given.pop("data", None)
    if isinstance(given.get("layout"), dict):
        given["layout"] = {FIELD_ALIASES.get(key, key): v for key, v in given["layout"].items()}
    entry = build(TensorEntry, given, name)
    dtype = _dtype(f"the dtype of {name}", entry.dtype or argument.types[0], argument.types)
    ndim = None if varies_in_ndim(argument.axes) else len(argument.axes)
    if entry.shape is not None and ndim not in (None, len(entry.shape)):
        raise SetupError(f"the shape of {name} should be a list: [{', '.join(argument.axes)}]")
    if data is not None:
        numbers = decode(name, data, dtype, ndim if entry.shape is None else len(entry.shape))
        shape = list(numbers.shape) if entry.shape is None else entry.shape
        return _Tensor(dtype, shape, entry.layout, numbers)
    if entry.shape is None or entry.stored is None:
        raise SetupError(f"{name} needs data, or else a shape and the name it is stored under")
    return _Tensor(dtype, entry.shape, entry.layout, entry.stored)


def _bytes(tensor: _Tensor) -> int:
    layout, itemsize = tensor.layout, tensor.dtype.itemsize
    gaps = (*layout.gaps, *[0] * len(tensor.shape))
    # An empty tensor can still be absurdly long.
    shape = [max(size, 1) + gap for size, gap in zip(tensor.shape, gaps, strict=False)]
    rows = layout.outermost_first(shape)[0] if shape and layout.fits(len(shape)) else 1
    between = rows * (layout.padding * itemsize + layout.align)
    return int((math.prod(shape) * layout.step + layout.offset) * itemsize + between)


def _call(op: Operation, entries: dict[str, Any], fetch: Fetch) -> Case:
    args, layouts = dict(entries), dict[str, Layout]()
    for name, entry in entries.items():
        if not isinstance(entry, _Tensor):
            continue
        args[name] = _loaded(name, entry, fetch)
        layouts |= {} if entry.layout == PACKED else {name: entry.layout}
    check(op, args)
    check_layouts(case := Case(args, layouts))
    return case
