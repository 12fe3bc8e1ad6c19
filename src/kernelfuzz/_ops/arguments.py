"""`tensor` and `scalar`, which describe an operation's arguments and outputs."""

import keyword as python_keywords
from collections.abc import Mapping, Sequence
from dataclasses import astuple, replace
from typing import Any

import torch

from kernelfuzz._core import axes as axis_syntax
from kernelfuzz._core.argument import Argument, Role
from kernelfuzz._core.callbacks import Callback
from kernelfuzz._core.errors import SetupError, unknown
from kernelfuzz._core.layout import ALL_LAYOUTS, KIND_ALIASES
from kernelfuzz._core.roles import BlockTable, Lengths, Offsets, Seed

_KINDS = (int, float, bool, str, torch.dtype, tuple, object)
RESERVED = ("call", "device", "inf", "nan", "torch")  # by reproducers


def tensor(
    *axes: str | int,
    dtypes: Sequence[torch.dtype] | str = (),
    other_dtypes: Sequence[torch.dtype] = (),
    overwritten: bool = False,
    updated: bool | Callback = False,
    role: Role | None = None,
    optional: bool = False,
    keyword: bool = False,
    least: float | None = None,
    most: float | None = None,
    fixed: bool = False,
    own_dtype: bool = False,
    buffer: str = "",
    cache: bool = False,
    layouts: Sequence[str] | None = None,
    readable: Callback | None = None,
    decode: Callback | None = None,
    when: str = "",
) -> Argument:
    """Describe a tensor argument or output. docs/adding-an-operation.md explains each keyword.

    An axis is a name, a number, an expression such as "2*D", or "*batch" for any leading axes.
    `dtypes` lists those that it may have, or names the argument whose dtype it shares.
    A target may work in place on an `overwritten` tensor, and has to on an `updated` one.
    """
    labels = tuple(map(axis_syntax.spelling, axes))
    if any(map(axis_syntax.is_leading, labels[1:])):
        raise SetupError(f"leading axes come first, but these are {axes}")
    if not isinstance(dtypes, str | list | tuple) or (
        not isinstance(dtypes, str) and not all(type(dtype) is torch.dtype for dtype in dtypes)
    ):
        raise SetupError(f"dtypes is {dtypes!r}, but should be a list of torch dtypes")
    if not isinstance(role, Role | None):
        raise SetupError(f"role is {role!r}, but should be one of kernelfuzz.roles")
    kinds = None if layouts is None else [KIND_ALIASES.get(kind, kind) for kind in layouts]
    for kind in set(kinds or ()) - {*ALL_LAYOUTS}:
        raise unknown("layout", kind, ALL_LAYOUTS)
    usual = torch.int32 if role else torch.float32
    return Argument(
        axes=labels,
        types=() if isinstance(dtypes, str) else (*(dtypes or [usual]), *other_dtypes),
        values=tuple(dtypes or [usual]) if other_dtypes else (),
        dtype_variable=dtypes if isinstance(dtypes, str) else "." * own_dtype,
        access="updated" if updated else "overwritten" if overwritten else "read",
        written=updated if callable(updated) else None,
        role=role,
        optional=optional,
        keyword=keyword,
        least=least,
        most=most,
        fixed=fixed,
        buffer=buffer,
        cache=cache,
        layouts=kinds,
        readable=readable,
        decode=decode,
        when=when,
    )


def scalar(
    kind: type,
    values: Sequence[Any] = (),
    *,
    role: Seed | None = None,
    optional: bool = False,
    keyword: bool = False,
    least: float | None = None,
    most: float | None = None,
    fixed: bool = False,
) -> Argument:
    """Describe an argument that is an int, float, bool, str, torch.dtype, tuple of ints or object.

    `values` are those to try. For a string or a dtype, they are the only legal ones.
    """
    if kind not in _KINDS:
        raise SetupError(
            f"an argument is {kind!r}, but should be kernelfuzz.tensor(), kernelfuzz.scalar(), "
            "int, float, bool or str"
        )
    if kind is object and len(values) != 1:
        raise SetupError("a case cannot store an object, so give it exactly one value")
    if kind is not object and not all(
        type(value) is kind or (kind, type(value)) == (float, int) for value in values
    ):
        raise SetupError(f"the values {values!r} should all be of the type {kind.__name__}")
    return Argument(
        is_tensor=False,
        types=(kind,),
        values=tuple(float(value) if kind is float else value for value in values),
        role=role,
        optional=optional,
        keyword=keyword,
        least=0 if role and least is None else least,
        most=most,
        fixed=fixed,
    )


def resolved(
    arguments: Mapping[str, Argument | type], outputs: Mapping[str, Argument]
) -> tuple[tuple[Argument, ...], tuple[Argument, ...]]:
    """With their names and dtype variables, once all that they refer to is known to exist."""
    if not arguments:
        raise SetupError("an operation needs an argument")
    for name in outputs.keys() & arguments.keys():
        raise SetupError(f"{name} is an argument and an output; mark the argument as updated")
    named = {name: _named(name, one) for name, one in {**arguments, **outputs}.items()}
    first = next((one for one in named.values() if one.is_tensor), None)
    for name, one in list(named.items()):
        if one.types and (one.dtype_variable or one is first):
            named[name] = replace(one, dtype_variable=f"{name}.dtype")
    for name in [name for name, one in named.items() if not one.types]:
        named |= _sharing_a_dtype(named[name], {n: named[n] for n in arguments})
    given = tuple(named[name] for name in arguments)
    for one in named.values():
        _check_references(one, given)
    return given, tuple(named[name] for name in outputs)


def _named(name: str, one: Argument | type) -> Argument:
    if not isinstance(name, str) or not name.isidentifier() or python_keywords.iskeyword(name):
        raise SetupError(f"an argument's name should be an identifier, not {name!r}")
    if name in RESERVED:
        raise SetupError(f"an argument cannot be called {name}, which reproducers need themselves")
    return replace(one if isinstance(one, Argument) else scalar(one), name=name)


def _sharing_a_dtype(one: Argument, arguments: Mapping[str, Argument]) -> dict[str, Argument]:
    typed = {n: a for n, a in arguments.items() if a.types and (a.is_tensor or a.is_choice)}
    if (source := typed.get(one.dtype_variable)) is None:
        raise unknown(f"argument for the dtype of {one.name}:", one.dtype_variable, typed)
    own = f"{source.name}.dtype" if source.is_tensor else source.name
    variable, types = (
        source.dtype_variable or own,
        source.types if source.is_tensor else source.values,
    )
    return {
        source.name: replace(source, dtype_variable=variable),
        one.name: replace(one, dtype_variable=variable, types=types),
    }


def _check_references(one: Argument, arguments: Sequence[Argument]) -> None:
    names = [argument.name for argument in arguments]
    sized = axis_syntax.variables_of(axis for argument in arguments for axis in argument.axes)
    sized += [argument.name for argument in arguments if argument.types == (int,)]
    role, others = one.role, [one.when.removeprefix("not ")]
    axes: list[object] = (
        []
        if isinstance(role, Seed | None)
        else [*axis_syntax.variables_of([axis_syntax.spelling(astuple(role)[0])])]
    )
    if isinstance(role, BlockTable):
        axes += [role.block] * isinstance(role.block, str)
        others += [role.lengths]
    others += [role.after or ""] if isinstance(role, Offsets) else []
    for axis in axes:
        if axis not in sized:
            raise unknown(f"axis in the role of {one.name}:", axis, sized)
    for name in filter(None, others):
        if name not in names:
            raise unknown(f"argument that {one.name} refers to:", name, names)
    if role and one.is_tensor == isinstance(role, Seed):
        raise SetupError(f"{one.name}: a seed is a scalar, and the other roles are for tensors")
    if isinstance(role, Offsets | Lengths | BlockTable) and not one.axes:
        raise SetupError(f"{one.name} needs an axis for its role")
