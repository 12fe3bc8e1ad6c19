"""Describes one argument of an example."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from kernelfuzz._core import roles
from kernelfuzz._core.argument import Argument, Role
from kernelfuzz._core.case import bits, tensors
from kernelfuzz._core.errors import SetupError
from kernelfuzz._ops._inference.example import STORABLE, Example
from kernelfuzz._ops._inference.pointers import Pointer
from kernelfuzz._ops._inference.probing import Behaviour
from kernelfuzz._ops.arguments import scalar, tensor
from kernelfuzz.oracles.formats import FLOATS


def role_of(pointer: Pointer, values: torch.Tensor, into: str, behaviour: Behaviour) -> Role | None:
    if pointer.kind == "index":
        live = values[values >= 0]
        # Where two writes meet, a kernel may let either win.
        written = any(name in behaviour.updated for name, _ in pointer.places)
        distinct = (written or behaviour.writes_by_index) and len(set(live.tolist())) == len(live)
        return roles.Index(into, distinct=distinct, skip=min(int(values.min()), 0) or None)
    kinds: dict[str, Role] = {"lengths": roles.Lengths(into), "offsets": roles.Offsets(into)}
    return kinds.get(pointer.kind)


def tensor_like(
    example: Example, name: str, axes: Sequence[str], role: Role | None, updated: bool
) -> Argument:
    values = example.args[name]
    first, leading = next(iter(tensors(example.args).items()))
    dtypes: Any = (
        first if name != first and values.dtype == leading.dtype in FLOATS else [values.dtype]
    )
    others = (
        [d for d in FLOATS if d != values.dtype] if name == first and values.dtype in FLOATS else []
    )
    return tensor(
        *axes,
        dtypes=dtypes,
        other_dtypes=others,
        role=role,
        updated=updated,
        optional=any(call[name] is None for call in example.calls),
        least=1 if isinstance(role, roles.Lengths) and values.min() > 0 else None,
        # A kernel may count on an output that starts at zero.
        fixed=updated and not bits(values).any(),
    )


def with_buffers(arguments: Mapping[str, Argument]) -> dict[str, Argument]:
    """Tensors with the same rows may be views of one buffer, as a fused projection gives them."""
    matrices = [one for one in arguments.values() if len(one.axes) > 1 and not one.role]
    rows = [one.axes[0] for one in matrices]
    shared = {one.name: one.axes[0] for one in matrices if rows.count(one.axes[0]) > 1}
    return {name: replace(one, buffer=shared.get(name, "")) for name, one in arguments.items()}


def scalar_like(name: str, given: Sequence[Any], fixed: bool, is_axis: bool) -> Argument:
    """`given` are the examples' values."""
    if is_axis:
        return scalar(int)
    optional, present = any(v is None for v in given), [v for v in given if v is not None]
    kinds = {type(value) for value in present}
    if not (kinds and kinds <= {*STORABLE} and all(map(_is_finite, present))):
        if given[1:]:
            raise SetupError(f"a case cannot store {name}, so every example needs the same one")
        return scalar(object, given, optional=optional, fixed=True)
    if len(kinds) > 1:
        raise SetupError(f"{name} should have one type in all examples, but is {present}")
    values = present if fixed else [near for value in present for near in values_near(value)]
    return scalar(kinds.pop(), values, optional=optional, fixed=True)


def values_near(value: Any) -> list[Any]:
    """Its own is the likeliest. A smaller float stays within any range that starts at 0."""
    if type(value) is float and value and math.isfinite(value):
        return [value, value, value / 2, value / 8]
    return [value, value, not value] if type(value) is bool else [value]


def _is_finite(value: object) -> bool:
    return not isinstance(value, float) or math.isfinite(value)
