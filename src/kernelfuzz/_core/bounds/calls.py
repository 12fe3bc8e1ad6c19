"""One call of an aten operator, and what its schema says about it."""

import functools
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_METADATA = ("_unsafe_view", "lift_fresh", "is_same_size", "resize_", "set_", "record_stream")
_DTYPES = {each for each in vars(torch).values() if isinstance(each, torch.dtype)}
COMPLEX = {each for each in _DTYPES if each.is_complex}
INTEGERS = {each for each in _DTYPES - COMPLEX if not each.is_floating_point}  # and bool


@dataclass(frozen=True)
class Schema:
    name: str  # of its functional form: "add" for add_ and add.out too
    composite: bool  # torch defines it by other operators
    in_python: bool  # it is a custom operator, whose body can be traced like the reference's own
    passive: bool  # it makes a view, or leaves all data alone in another way
    arguments: tuple[str, ...]
    written: tuple[str, ...]
    random: bool
    pointwise: bool
    dynamic_shape: bool  # the shape of its result depends on the data


def _is_in_python(func: Any) -> bool:
    """vLLM wraps the references of its norms and of RoPE in such operators."""
    prefix = f"{func.namespace}/{func.name().partition('::')[2]}/"
    backends = ("CPU", "CUDA", "CompositeExplicitAutograd")
    registered = any(prefix + backend in torch.library._impls for backend in backends)
    return registered and func.namespace not in ("aten", "prims")


@functools.cache
def schema_of(func: Any) -> Schema:
    name, arguments = func.overloadpacket.__name__, func._schema.arguments
    passive = func.is_view or torch.Tag.inplace_view in func.tags or name in _METADATA
    written = [each.name for each in arguments if each.alias_info and each.alias_info.is_write]
    if written:
        name = name.replace("__i", "__") if name.endswith("__") else name.removesuffix("_")
    return Schema(
        name=name if func.namespace == "aten" else str(func),
        composite=func._can_decompose(),
        in_python=_is_in_python(func),
        passive=passive or func.namespace == "profiler",
        arguments=tuple(each.name for each in arguments),
        written=tuple(written),
        random=torch.Tag.nondeterministic_seeded in func.tags,
        pointwise=torch.Tag.pointwise in func.tags,
        dynamic_shape=torch.Tag.dynamic_output_shape in func.tags,
    )


class Call:
    def __init__(
        self, func: Any, schema: Schema, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.func, self.schema, self.name = func, schema, schema.name
        self.args, self.kwargs = args, kwargs
        self.inputs = tensors((*args, *kwargs.values()))

    @functools.cached_property
    def arguments(self) -> dict[str, Any]:
        return dict(zip(self.schema.arguments, self.args, strict=False)) | self.kwargs


def tensors(values: Any) -> list[Tensor]:
    found = []
    for each in values if isinstance(values, (list, tuple)) else [values]:
        if isinstance(each, Tensor):
            found.append(each)
        elif isinstance(each, (list, tuple)):
            found += tensors(each)
    return found


def rounds(tensor: Tensor) -> bool:
    return tensor.dtype not in INTEGERS


def current_line() -> str:
    """The innermost line that belongs to the reference."""
    ours = (str(Path(__file__).parent), str(Path(torch.__file__).parent))
    frame = next(f for f in reversed(traceback.extract_stack()) if not f.filename.startswith(ours))
    return f"{frame.filename}:{frame.lineno}" + (f" ({frame.line})" if frame.line else "")
