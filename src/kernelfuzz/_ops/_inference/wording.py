"""An inferred description, in a few lines or as code to edit."""

from dataclasses import fields

import torch

from kernelfuzz._core import roles
from kernelfuzz._core.argument import Argument
from kernelfuzz._core.callbacks import name_of
from kernelfuzz._core.case import dtype_name
from kernelfuzz._core.operation import Operation


def in_brief(op: Operation) -> dict[str, str]:
    lines = {argument.name: _brief(argument) for argument in op.arguments}
    if op.outputs:
        lines["returns"] = ", ".join(f"[{', '.join(output.axes)}]" for output in op.outputs)
    held = [
        f"{axis} is held at {sizes[0]}" for axis, sizes in op.usual_sizes.items() if len(sizes) == 1
    ]
    long = [
        f"{axis} is at least {sizes[0]}"
        for axis, sizes in op.usual_sizes.items()
        if sizes[1:] and sizes[0] > 1
    ]
    batch = [f"the rows along {op.batch} are independent"] * bool(op.batch)
    return lines | ({"axes": "; ".join(batch + held + long)} if batch or held or long else {})


def _brief(one: Argument) -> str:
    if not one.is_tensor:
        values = dict.fromkeys(map(repr, [*one.values, *[None] * one.optional]))
        return " or ".join(values) or f"the size of the axis {one.name}"
    words = [f"{dtype_name(one.types[0])}[{', '.join(one.axes)}]", *remarks(one)]
    return ", ".join(words + ["with the example's values"] * one.fixed)


def remarks(one: Argument) -> list[str]:
    """What there is to say of an argument beside its type."""
    words = []
    match one.role:
        case roles.Index(into, distinct=distinct, skip=skip):
            words += [f"{'distinct ' * distinct}indices into {into}"]
            words += [f"or {skip}"] * (skip is not None)
        case roles.Lengths(within):
            words += [f"lengths up to {within}"]
        case roles.Offsets(into):
            words += [f"offsets into {into}"]
    words += ["updated in place"] * (one.access == "updated")
    return words + ["or None"] * one.optional


def as_code(op: Operation, example: str) -> str:
    """`example` is an expression for the example."""
    assert op.reference
    outputs = ["outputs={", *_entries(op.outputs), "},"] if op.outputs else []
    outputs += ["outputs={},"] * (op.outputs == ())
    batch = [f"{key}={getattr(op, key)!r}," for key in ("batch", "long_axis") if getattr(op, key)]
    sizes = ", ".join(f"{axis!r}: {sizes!r}" for axis, sizes in op.usual_sizes.items())
    lines = [
        f"{op.name!r},",
        f"reference={name_of(op.reference)},",
        f"like={example},",
        *("arguments={", *_entries(op.arguments), "},"),
        *outputs,
        *batch,
        f"sizes={{{sizes.replace(str(2**31), '2**31')}}},",
    ]
    return "kernelfuzz.operation(\n" + "".join(f"    {line}\n" for line in lines) + ")"


def _entries(described: tuple[Argument, ...]) -> list[str]:
    return [f"    {one.name!r}: {_code(one)}," for one in described]


def _code(one: Argument) -> str:
    flags = [f"{flag}=True" for flag in ("optional", "fixed") if getattr(one, flag)]
    if not one.is_tensor:
        kind = "torch.dtype" if one.types[0] is torch.dtype else one.types[0].__name__
        values = [repr(list(one.values))] * bool(one.values)
        return f"kernelfuzz.scalar({', '.join([kind, *values, *flags])})"
    words = [axis if axis.isdigit() else repr(axis) for axis in one.axes]
    if (source := one.dtype_variable.removesuffix(".dtype")) not in ("", one.name):
        words.append(f"dtypes={source!r}")
    else:
        words.append(f"dtypes={list(one.values or one.types)}")
        others = [dtype for dtype in one.types if one.values and dtype not in one.values]
        words += [f"other_dtypes={others}"] * bool(others)
    words += ["updated=True"] * (one.access == "updated")
    if role := one.role:
        first, *rest = (one.name for one in fields(role))
        given = [repr(getattr(role, first))]
        given += [f"{key}={getattr(role, key)!r}" for key in rest if getattr(role, key)]
        words.append(f"role=kernelfuzz.roles.{type(role).__name__}({', '.join(given)})")
    words += [f"{key}={getattr(one, key)!r}" for key in ("least", "buffer") if getattr(one, key)]
    return f"kernelfuzz.tensor({', '.join([*words, *flags])})"
