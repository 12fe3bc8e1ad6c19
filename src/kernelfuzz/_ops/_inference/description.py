"""Puts together what the reference's answers say of each argument."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any

import torch

from kernelfuzz._core import axes
from kernelfuzz._core.argument import Argument
from kernelfuzz._core.callbacks import Callback
from kernelfuzz._core.case import tensors
from kernelfuzz._core.errors import SetupError, unknown
from kernelfuzz._ops._inference.arguments import role_of, scalar_like, tensor_like, with_buffers
from kernelfuzz._ops._inference.example import Example
from kernelfuzz._ops._inference.fixed import held_places, place_of, repeats_a_half
from kernelfuzz._ops._inference.outputs import batch_axis, output_axes
from kernelfuzz._ops._inference.pointers import Pointer, pointers
from kernelfuzz._ops._inference.probing import Behaviour, Place, Probe
from kernelfuzz._ops._inference.sizes import Variable, variables
from kernelfuzz._ops.arguments import tensor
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
    behaviour, every_pointer = probe.behaviour(fixed), pointers(probe)
    found = {name: one for name, one in every_pointer.items() if name not in fixed}
    probe.limits = {name: one.places for name, one in found.items() if one.places}
    probe.cumulative = {name for name, one in found.items() if one.kind == "offsets"}

    tables = [name for name, values in tensors(example.args).items() if repeats_a_half(values)]
    held = held_places(example, fixed) | {(name, example.args[name].ndim - 1) for name in tables}
    for name in every_pointer.keys() - found.keys():  # a fixed index has to stay in range
        held |= set(every_pointer[name].places)
    varying = variables(probe, held)
    names = [*example.args, *(variable.name for variable in varying)]
    for name in (name for name in fixed if name not in names and not place_of(example, name)):
        raise unknown("argument or axis to hold fixed:", name, names)

    arguments = _arguments(example, behaviour, varying, found, [*fixed, *tables])
    _check_left_out(example, arguments)
    outputs = _outputs(probe, behaviour, varying)
    moving = [variable for variable in varying if variable.name not in fixed]
    first, leading = next(iter(tensors(example.args).items()))
    rows, last = (
        next((variable for variable in moving if (first, dim) in variable.places), None)
        for dim in (0, leading.ndim - 1)
    )
    batch = None
    if rows and outputs is not None:
        batch = batch_axis(probe, list(arguments.values()), list(outputs.values()), rows)
    long_axis = last.name if batch and last and last is not rows else None
    sizes = {
        one.name: range(_least(example, one, found), ANY_SIZE) if one in moving else [one.value]
        for one in varying
    }
    return Description(with_buffers(arguments), outputs, batch, long_axis, sizes)


def _arguments(
    example: Example,
    behaviour: Behaviour,
    varying: Sequence[Variable],
    found: Mapping[str, Pointer],
    fixed: Collection[str],
) -> dict[str, Argument]:
    labels = {place: variable.label(place) for variable in varying for place in variable.places}

    def axis(place: Place) -> str:
        return labels.get(place, str(example.args[place[0]].shape[place[1]]))

    arguments = {}
    for name, value in example.args.items():
        if torch.is_tensor(value):
            pointer = found.get(name)
            into = "*".join(map(axis, pointer.places)) if pointer else ""
            role = role_of(pointer, value, into, behaviour) if pointer else None
            labelled = [axis((name, dim)) for dim in range(value.ndim)]
            one = tensor_like(example, name, labelled, role, name in behaviour.updated)
            one = replace(one, fixed=True) if name in fixed or (pointer and not role) else one
        else:
            is_axis = any(variable.name == name for variable in varying)
            one = scalar_like(name, example.values_of(name), name in fixed, is_axis)
        arguments[name] = replace(one, name=name, by_name=name in example.keywords)
    return arguments


def _check_left_out(example: Example, arguments: Mapping[str, Argument]) -> None:
    for call in example.calls[1:]:
        given = [arguments[name] for name in tensors(call)]
        known = axes.variables_of(label for one in given for label in one.axes)
        for one in (one for one in given if one.role):
            assert one.role
            if not set(axes.variables_of([str(astuple(one.role)[0])])) <= {*known, *call}:
                raise SetupError(
                    f"{one.name} points into a tensor that an example leaves out; "
                    "fuzz that example apart from the others"
                )


def _least(example: Example, variable: Variable, found: Mapping[str, Pointer]) -> int:
    """An integer of no known role may point into any other axis, so those stay long enough."""
    others = {name for name, one in found.items() if one.kind == "unknown"}
    others -= {name for name, _ in variable.places}
    return max(
        min(max((int(example.args[n].max()) + 1 for n in others), default=1), variable.value), 1
    )


def _outputs(
    probe: Probe, behaviour: Behaviour, varying: Sequence[Variable]
) -> dict[str, Argument] | None:
    returned = behaviour.returned
    if behaviour.returns_its_updates:
        return {}
    if not behaviour.same_outputs:
        return None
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
