"""Puts together what the reference's answers say of each argument."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from kernelfuzz._core import roles
from kernelfuzz._core.argument import Argument, Role
from kernelfuzz._core.callbacks import Callback
from kernelfuzz._core.case import bits, tensors
from kernelfuzz._core.errors import unknown
from kernelfuzz._ops._inference.example import Example
from kernelfuzz._ops._inference.outputs import batch_axis, output_axes
from kernelfuzz._ops._inference.pointers import Pointer, pointers
from kernelfuzz._ops._inference.probing import Behaviour, Place, Probe
from kernelfuzz._ops._inference.sizes import Variable, variables
from kernelfuzz._ops.arguments import scalar, tensor
from kernelfuzz.oracles.formats import FLOATS, INDICES

ANY_SIZE = 2**31


@dataclass(frozen=True)
class Description:
    arguments: Mapping[str, Argument]
    outputs: Mapping[str, Argument] | None
    batch: str | None
    long_axis: str | None
    sizes: Mapping[str, Sequence[int]]


def infer(reference: Callback, example: Example, fixed: Collection[str]) -> Description:
    """`fixed` names arguments and axes to hold as the example has them."""
    probe = Probe(reference, example)
    behaviour = probe.behaviour()
    found = {name: one for name, one in pointers(probe).items() if name not in fixed}
    probe.limits = {name: one.places for name, one in found.items() if one.places}
    probe.cumulative = {name for name, one in found.items() if one.kind == "offsets"}
    tables = [name for name, values in tensors(example.args).items() if _repeats_a_half(values)]
    held = _held(example, fixed) | {(name, example.args[name].ndim - 1) for name in tables}
    # The values of a fixed index have to stay in range.
    held |= (
        {p for n, one in pointers(probe).items() if n in fixed for p in one.places}
        if fixed
        else set()
    )
    varying = variables(probe, held)
    for name in set(fixed) - {*example.args, *(v.name for v in varying)}:
        if not _place(example, name):
            raise unknown(
                "argument or axis to hold fixed:", name, [*example.args, *(v.name for v in varying)]
            )
    labels = {place: variable.label(place) for variable in varying for place in variable.places}

    def axis(place: Place) -> str:
        return labels.get(place, str(example.args[place[0]].shape[place[1]]))

    arguments: dict[str, Argument] = {}
    for name, value in example.args.items():
        if torch.is_tensor(value):
            pointer = found.get(name)
            role = pointer and _role(pointer, value, "*".join(map(axis, pointer.places)), behaviour)
            own_axes = [axis((name, dim)) for dim in range(value.ndim)]
            one = _tensor(example, name, own_axes, role, name in behaviour.updated)
            one = (
                replace(one, fixed=True)
                if name in (*fixed, *tables) or (pointer and not role)
                else one
            )
        else:
            one = _scalar(value, name in fixed, any(v.name == name for v in varying))
        arguments[name] = replace(one, name=name, by_name=name in example.keywords)
    outputs = _outputs(probe, behaviour, varying)
    moving = [v for v in varying if v.name not in fixed]
    first = next(iter(tensors(example.args)))
    rows, last = (
        next((v for v in moving if (first, dim) in v.places), None)
        for dim in (0, example.args[first].ndim - 1)
    )
    batch = None
    if rows and outputs is not None:
        batch = batch_axis(probe, list(arguments.values()), list(outputs.values()), rows)
    smallest = [int(example.args[n].max()) + 1 for n, one in found.items() if one.kind == "unknown"]
    own = {
        (n, d)
        for n, one in found.items()
        if one.kind == "unknown"
        for d in range(example.args[n].ndim)
    }
    sizes: dict[str, Sequence[int]] = {}
    for variable in varying:
        # An integer of no known role may point into any other axis, so those stay long enough.
        least = 1 if own & set(variable.places) else min(max(smallest, default=1), variable.value)
        sizes[variable.name] = range(least, ANY_SIZE) if variable in moving else [variable.value]
    long_axis = last.name if batch and last and last is not rows else None
    return Description(_with_buffers(arguments), outputs, batch, long_axis, sizes)


def _place(example: Example, text: str) -> Place | None:
    """An axis may be named by a tensor that has it, as in "q[-1]"."""
    match = re.fullmatch(r"(\w+)\[(-?\d+)\]", text)
    values = tensors(example.args).get(match[1]) if match else None
    if match is None or values is None or not -values.ndim <= int(match[2]) < values.ndim:
        return None
    return match[1], int(match[2]) % values.ndim


def _held(example: Example, fixed: Collection[str]) -> set[Place]:
    whole = {name: values for name, values in tensors(example.args).items() if name in fixed}
    places = {(name, dim) for name, values in whole.items() for dim in range(values.ndim)}
    numbers = [example.args[name] for name in fixed if type(example.args.get(name)) is int]
    for name, values in tensors(example.args).items():
        places |= {(name, dim) for dim, size in enumerate(values.shape) if size in numbers}
    return places | {place for text in fixed if (place := _place(example, text))}


def _repeats_a_half(values: torch.Tensor) -> bool:
    """As RoPE's tables do, of which a kernel may read either half."""
    if not values.is_floating_point() or values.ndim == 0 or values.shape[-1] % 2:
        return False
    raw = bits(values)
    halves, pairs = raw.chunk(2, -1), (raw[..., ::2], raw[..., 1::2])
    varies = bool((raw != raw[..., :1]).any())
    return varies and (torch.equal(*halves) or torch.equal(*pairs))


def _role(pointer: Pointer, values: torch.Tensor, into: str, behaviour: Behaviour) -> Role | None:
    if pointer.kind == "index":
        live = values[values >= 0]
        # Where two writes meet, a kernel may let either win.
        distinct = behaviour.writes_by_index and len(live.unique()) == len(live)
        return roles.Index(into, distinct=distinct, skip=min(int(values.min()), 0) or None)
    kinds = {"lengths": roles.Lengths(into), "offsets": roles.Offsets(into)}
    return kinds.get(pointer.kind)


def _tensor(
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
        least=1 if isinstance(role, roles.Lengths) and values.min() > 0 else None,
        # A kernel may count on an output that starts at zero.
        fixed=updated and not bits(values).any(),
    )


def _with_buffers(arguments: Mapping[str, Argument]) -> dict[str, Argument]:
    """Tensors with the same rows may be views of one buffer, as a fused projection gives them."""
    matrices = [one for one in arguments.values() if len(one.axes) > 1 and not one.role]
    rows = [one.axes[0] for one in matrices]
    shared = {one.name: one.axes[0] for one in matrices if rows.count(one.axes[0]) > 1}
    return {name: replace(one, buffer=shared.get(name, "")) for name, one in arguments.items()}


def _scalar(value: object, fixed: bool, is_axis: bool) -> Argument:
    """A smaller float keeps its sign, and stays within any range that starts at 0."""
    if is_axis:
        return scalar(int)
    if type(value) not in (int, float, bool, str, torch.dtype):
        return scalar(object, [value], optional=value is None, fixed=True)
    if isinstance(value, float) and not math.isfinite(value):
        return scalar(object, [value], fixed=True)
    values = [value]
    if not fixed and isinstance(value, float) and value:
        values += [value, value / 2, value / 8]
    if not fixed and isinstance(value, bool):
        values += [value, not value]
    return scalar(type(value), values, fixed=True)


def _outputs(
    probe: Probe, behaviour: Behaviour, varying: Sequence[Variable]
) -> dict[str, Argument] | None:
    returned = behaviour.returned
    if behaviour.returns_its_updates:
        return {}
    parts = returned if isinstance(returned, tuple | list) and len(returned) > 1 else [returned]
    if not all(torch.is_tensor(part) and not part.is_complex() for part in parts):
        return None
    if (found := output_axes(probe, varying, len(parts))) is None:
        return None
    stem = "result" if any(name.startswith("out") for name in probe.example.args) else "out"
    names = [f"{stem}{number}" for number in range(len(parts))] if parts[1:] else [stem]
    first, leading = next(iter(tensors(probe.example.args).items()))

    def dtypes(part: torch.Tensor) -> Any:
        if part.dtype == torch.float64 and leading.dtype in FLOATS:
            return first
        alike = next((kinds for kinds in (FLOATS, INDICES) if part.dtype in kinds), ())
        return list(
            dict.fromkeys(
                [torch.float32 if part.dtype == torch.float64 else part.dtype, *alike, part.dtype]
            )
        )

    return {
        name: replace(tensor(*labels, dtypes=dtypes(part)), name=name)
        for name, labels, part in zip(names, found, parts, strict=True)
    }
