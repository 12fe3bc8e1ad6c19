"""Makes a case's arguments from a shape and a key, the same on every device."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.random import Generator

from kernelfuzz._core import axes
from kernelfuzz._core.argument import Argument
from kernelfuzz._core.callbacks import Callback, blaming, name_of, parameters
from kernelfuzz._core.case import Args, Case, tensors
from kernelfuzz._core.contract import Contract
from kernelfuzz._core.errors import SetupError, Skip
from kernelfuzz._core.legality import check, live_entries
from kernelfuzz._core.operation import Operation, Shape, sizes
from kernelfuzz._core.roles import BlockTable, Offsets, Seed
from kernelfuzz._inputs import dense
from kernelfuzz._inputs.choices import generator, note, pick
from kernelfuzz._inputs.integers import from_role
from kernelfuzz._inputs.shapes import dtype_in, sizes_in

_HOST = torch.device("cpu")
_TRIES = 4  # at values that the operation allows
_ALIKE = 1 / 4  # of the shared cases, if two tensors have the same axes
_UNUSED = 448  # in blocks that no sequence has: it is finite in every format, yet large
_SCALARS = {int: (1, 2, 3, 8), float: (1.0, 0.5, 2.0, 0.1), bool: (False, True)}


def make(
    op: Operation, contract: Contract, shape: Shape, key: str, shared: bool, device: torch.device
) -> Args:
    """With `shared`, some of the tensors get the values of the shared families."""
    rng = generator(key)
    given: Args = {}
    family = pick(rng, op.inputs) if op.inputs else None
    if family:
        note("inputs", name_of(family))
        given = _ask(op, family, rng, shape, contract, _HOST if shared else device)
    if op.bundled and family and not shared:  # the tests show that its inputs are legal
        return Case(_completed(op, given, shape, rng)).expand(device)
    try:
        args = _completed(op, given, shape, rng)
        if family:
            check(op, args)
    except (SetupError, TypeError, ValueError, RuntimeError) as error:
        maker = f"{name_of(family)}()" if family else f"the description of {op.name}"
        raise SetupError(f"{maker} gives a bad input for {sizes_in(shape)}: {error}") from error
    refusal = ""
    for _ in range(_TRIES if shared else 0):
        hostile = _alike(op, _hostile(op, args, rng) if family else args, args, rng)
        try:
            check(op, hostile)
        except SetupError as error:
            refusal, args = str(error), args if family else _completed(op, {}, shape, rng)
        else:
            return Case(hostile).expand(device)
    if not family:
        raise Skip(refusal)
    return Case(args).expand(device)


def _ask(
    op: Operation,
    family: Callback,
    rng: Generator,
    shape: Shape,
    contract: Contract,
    device: torch.device,
) -> Mapping[str, Any]:
    """It gets every axis, and whatever else it names without a default."""
    wanted = parameters(family)
    takes_all = any(one.kind is one.VAR_KEYWORD for one in wanted.values())
    known = {name: shape[name] for name in op.variables if name in shape}
    for name in (name for name in op.variables if f"{name}[0]" in shape):
        known[name] = tuple(axes.shape_of((f"*{name}",), shape))
    others = {"shape": shape, "contract": contract, "device": device}
    others |= {"dtype": dtype_in(op, op.tensors[0], shape)} if op.tensors else {}
    named = {
        name: value
        for name, value in (others | shape).items()
        if name in list(wanted)[1:] and wanted[name].default is wanted[name].empty
    }
    with blaming(family):
        given = family(rng, **named | {n: v for n, v in known.items() if takes_all or n in wanted})
    names = [argument.name for argument in op.arguments]
    if not isinstance(given, Mapping) or not set(given) <= set(names):
        raise SetupError(f"{name_of(family)}() should return a dict of {', '.join(names)}")
    return given


def _completed(op: Operation, given: Mapping[str, Any], shape: Shape, rng: Generator) -> Args:
    """In their dtypes, and with the arguments that the family left to the description."""
    args: dict[str, Any] = {}
    present = [argument for argument in op.arguments if shape.get(argument.name, True) is not None]
    for argument in present:
        if argument.name in given or not argument.is_tensor:
            args[argument.name] = _converted(op, argument, given, shape, rng)
    missing = [argument for argument in present if argument.name not in args]
    known = {**sizes_in(shape), **sizes(op, args)} if missing else {}
    known |= {label: axes.shape_of((label,), known)[0] or 0 for label in op.pointed_into if missing}
    lead = pick(rng, missing[:1] * 2 + missing) if missing else None
    for argument in sorted(missing, key=_depends_on_another):
        size = [n or 0 for n in axes.shape_of(argument.axes, known)]
        dtype = dtype_in(op, argument, shape)
        if isinstance(role := argument.role, BlockTable) and role.lengths not in given:
            room = size[-1] * axes.value_of(role.block, known) * bool(known[role.into])
            args[role.lengths] = args[role.lengths].clamp(max=room)
        if role:
            made = _limited(argument, torch.from_numpy(from_role(rng, argument, size, known, args)))
        else:
            hostile = argument is lead or rng.random() < 1 / 4
            made = _limited(argument, dense.values(rng, argument.name, size, dtype, hostile))
        args[argument.name] = made.to(dtype)
    _poison_unused_blocks(op, args, [argument for argument in missing if not argument.role])
    kept = (a.name for a in op.arguments if args.get(a.name) is not None or not a.keyword)
    return {name: args.get(name) for name in kept}


def _depends_on_another(argument: Argument) -> bool:
    role = argument.role
    return isinstance(role, BlockTable) or (isinstance(role, Offsets) and bool(role.after))


def _converted(
    op: Operation, argument: Argument, given: Mapping[str, Any], shape: Shape, rng: Generator
) -> Any:
    name, kind = argument.name, argument.types[0]
    if name not in given:
        if isinstance(argument.role, Seed):
            return int(rng.integers(2**30))
        return shape[name] if name in shape else pick(rng, _SCALARS[kind])
    if (value := given[name]) is None and (argument.optional or argument.keyword):
        return None
    if not argument.is_tensor:
        return value if kind in (torch.dtype, object) else kind(value)
    value = value if isinstance(value, torch.Tensor) else torch.from_numpy(np.array(value))
    return value.detach().to(dtype_in(op, argument, shape)).contiguous()


def _limited(argument: Argument, made: torch.Tensor) -> torch.Tensor:
    if argument.least is not None and argument.least >= 0:
        made = made.abs()
    unlimited = argument.least is None and argument.most is None
    return made if unlimited else made.clamp(argument.least, argument.most)


def _poison_unused_blocks(op: Operation, args: dict[str, Any], made: list[Argument]) -> None:
    tables = [a for a in op.tensors if isinstance(a.role, BlockTable) and a.name in args]
    for argument in made if len(tables) == 1 else ():
        role, table, tensor = tables[0].role, args[tables[0].name], args[argument.name]
        assert isinstance(role, BlockTable)
        if argument.axes[:1] == (role.into,) and tensor.is_floating_point():
            unused = torch.ones(len(tensor), dtype=torch.bool)
            unused[table[live_entries(role, table, args, sizes(op, args))].long()] = False
            poisoned = tensor.double().index_fill(0, unused.nonzero().flatten(), _UNUSED)
            limited = _limited(argument, poisoned.clamp(max=torch.finfo(tensor.dtype).max))
            args[argument.name] = limited.to(tensor.dtype)


def _free_floats(op: Operation, args: Args) -> list[Argument]:
    floats = [a for a in op.tensors if a.name in tensors(args) and args[a.name].is_floating_point()]
    return [argument for argument in floats if not argument.fixed]


def _hostile(op: Operation, args: Args, rng: Generator) -> Args:
    """New values for one float tensor or more, within what the old ones suggest."""
    floats = _free_floats(op, args)
    changed, lead = dict(args), pick(rng, floats[:1] * 2 + floats) if floats else None
    for argument in floats:
        old, chance = args[argument.name], rng.random()
        if argument is lead or chance < 0.7:
            hostile = argument is lead or chance < 0.2
            made = dense.values(rng, argument.name, list(old.shape), old.dtype, hostile)
            changed[argument.name] = _limited(argument, dense.within_domain(made, old)).to(
                old.dtype
            )
    return changed


def _alike(op: Operation, args: Args, usual: Args, rng: Generator) -> Args:
    """Now and then, tensors with the same axes get related values. Otherwise an ordinary summand
    would drown a tiny one, and no two would cancel or tie."""
    floats = _free_floats(op, args)
    pairs = [
        (one, other)
        for one, other in itertools.combinations(floats, 2)
        if one.axes == other.axes and args[one.name].dtype == args[other.name].dtype
    ]
    if not pairs or rng.random() >= _ALIKE:
        return args
    source, changed = pick(rng, pairs)[0], dict(args)
    for other in (other for one, other in pairs if one is source):
        old = usual[other.name]
        made = dense.within_domain(dense.related(rng, other.name, args[source.name]), old)
        changed[other.name] = _limited(other, made).to(old.dtype)
    return changed
