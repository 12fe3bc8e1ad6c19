"""Whether an input is one that an operation allows, and that a target's contract takes."""

import contextlib
import math

import torch

from kernelfuzz._core import axes
from kernelfuzz._core.argument import Argument
from kernelfuzz._core.axes import Sizes
from kernelfuzz._core.callbacks import Callback, blaming, by_name, parameters
from kernelfuzz._core.case import Args, Case, dtype_name, expect_input, tensors, wide
from kernelfuzz._core.contract import Contract
from kernelfuzz._core.errors import SetupError, unknown
from kernelfuzz._core.layout import Layouts, rows_before
from kernelfuzz._core.operation import Operation, as_call, sizes
from kernelfuzz._core.roles import BlockTable, Index, Lengths, Offsets

_MOST_OUTPUT_ELEMENTS = 2**30


def check(op: Operation, args: Args) -> None:
    """Raises SetupError, with the reason, for an input that no target need take."""
    known = sizes(op, args)
    given = [argument for argument in op.arguments if args.get(argument.name) is not None]
    # A table is checked by its lengths, so those come first.
    for argument in sorted(given, key=lambda argument: isinstance(argument.role, BlockTable)):
        _check_value(argument, args[argument.name])
        _check_role(argument, args, known)
    _check_dtypes(given, args)
    for output in op.outputs or ():
        if math.prod(n or 0 for n in axes.shape_of(output.axes, known)) > _MOST_OUTPUT_ELEMENTS:
            raise SetupError("its output would be over the limit of 4 GiB")
    if op.legal and _asks_for_all(op.legal) and len(op.arguments) > 1:
        legal = by_name(op.legal, args) in (None, True)
    elif op.legal:
        positional, keywords = as_call(op.arguments, copied(args))
        with blaming(op.legal):
            legal = bool(op.legal(*positional, **keywords))
    if op.legal and not legal:
        raise SetupError("the operation's `legal` is false for these arguments")


def _asks_for_all(function: Callback) -> bool:
    wanted = parameters(function).get("args")
    return wanted is not None and wanted.kind != wanted.VAR_POSITIONAL


def check_layouts(case: Case) -> None:
    for name, tensor in tensors(case.args).items():
        if name in case.layouts and not case.layouts[name].fits(tensor.ndim):
            raise SetupError(f"the layout of {name} does not fit its {tensor.ndim} axes")


def copied(args: Args) -> Args:
    """For a function that may work in place."""
    return {**args, **{name: tensor.clone() for name, tensor in tensors(args).items()}}


def _check_value(argument: Argument, value: object) -> None:
    name, least, most = argument.name, argument.least, argument.most
    if argument.is_choice and value not in argument.values:
        raise unknown(name, value, map(str, argument.values))
    if least is None and most is None:
        return
    rule = f"at least {least}" if most is None else f"at most {most}"
    rule = rule if least is None or most is None else f"from {least} to {most}"
    low, high = -math.inf if least is None else least, math.inf if most is None else most
    if isinstance(value, torch.Tensor):
        expect_input(name, value, (wide(value) >= low) & (wide(value) <= high), f"should be {rule}")
    elif isinstance(value, int | float) and not low <= value <= high:
        raise SetupError(f"{name} is {value}, but should be {rule}")


def _check_role(argument: Argument, args: Args, known: Sizes) -> None:
    name, value = argument.name, args[argument.name]

    def expect(legal: torch.Tensor, rule: str) -> None:
        expect_input(name, value, legal, rule)

    match argument.role:
        case Index(into, distinct=distinct, skip=skip):
            live = torch.ones_like(value, dtype=torch.bool) if skip is None else value != skip
            expect(~live | ((value >= 0) & (value < known[into])), f"{into} is {known[into]}")
            if distinct and len(value[live].unique()) < live.sum():
                raise SetupError(f"{name} holds a position twice")
        case Lengths(within):
            expect((value >= 0) & (value <= known[within]), f"should be from 0 to {within}")
        case Offsets(into, after=after):
            expect(value <= known[into], f"should be at most {known[into]}")
            expect((value >= 0) | bool(after), f"should be from 0 to {known[into]}")
            if argument.is_cumulative and (
                value[0] != 0 or value[-1] != known[into] or (value.diff() < 0).any()
            ):
                raise SetupError(f"{name} should rise from 0 to {into}={known[into]}")
        case BlockTable(into, lengths=lengths, block=block) as table:
            room = value.shape[-1] * axes.value_of(block, known)
            expect_input(lengths, args[lengths], args[lengths] <= room, f"{name} holds {room}")
            exists = (value >= 0) & (value < known[into])
            expect(exists | ~live_entries(table, value, args, known), f"{into} is {known[into]}")


def live_entries(role: BlockTable, table: torch.Tensor, args: Args, known: Sizes) -> torch.Tensor:
    starts = torch.arange(table.shape[-1], device=table.device) * axes.value_of(role.block, known)
    return torch.lt(starts, args[role.lengths][..., None])


def _check_dtypes(given: list[Argument], args: Args) -> None:
    first: dict[str, tuple[str, torch.dtype]] = {}
    for argument in given:
        if argument.dtype_variable:
            value = args[argument.name]
            dtype = value.dtype if argument.is_tensor else value
            name, due = first.setdefault(argument.dtype_variable, (argument.name, dtype))
            if dtype != due:
                raise SetupError(f"{name} and {argument.name} should have the same dtype")


def outside(op: Operation, contract: Contract, args: Args, layouts: Layouts) -> str | None:
    """Why a legal input is not one that the target has to take, if it is not."""
    known = sizes(op, args)
    for axis, size in known.items():
        if not contract.allows(axis.partition("[")[0], size):
            return f"the contract narrows {axis}"
    filler, filled = rows_before(layouts), op.as_grown(layouts).filled_axis
    if filled != op.filled_axis and any(one.keyword and one.name in args for one in op.tensors):
        return f"a huge batch along {filled} takes no tensor as an option"
    if filler and not contract.allows(filled, filler + known[filled]):
        return f"the contract narrows {filled}"
    first = args[op.tensors[0].name] if op.tensors else None
    if first is not None and contract.dtypes and first.dtype not in contract.dtypes:
        return f"the contract does not take {dtype_name(first.dtype)}"
    for argument in op.arguments:
        if argument.keyword and argument.name in args and argument.name not in contract.options:
            return f"the contract does not list the option {argument.name}"
        if argument.name in layouts and argument.name in tensors(args):
            allowed = layout_kinds(op, argument, contract)
            for kind in sorted(layouts[argument.name].kinds() - allowed):
                return f"the contract does not take the layout {kind} for {argument.name}"
    return contract.excludes(args)


def layout_kinds(op: Operation, argument: Argument, contract: Contract) -> set[str]:
    kinds: set[str] = set(contract.layouts)
    if contract.reads_padding:
        kinds -= {"fenced"}
    if not argument.is_matrix:
        # Hardly any kernel takes a stride for its vectors, so a contract has to ask for them.
        kinds &= {"offset", "fenced"}
        kinds |= {"strided"} if "strided_vectors" in contract.layouts else set()
    if argument.layouts is not None:
        kinds &= {*argument.layouts, "huge_batch"}
    if not argument.buffer:
        kinds -= {"shared"}
    if not (argument.cache and len(argument.axes) == 4):
        kinds -= {"heads_first"}
    also_long = op.also_long and argument.cache and argument.axes[0] == op.also_long[0]
    grows = (op.long_axis and argument is op.tensors[0]) or also_long
    return kinds if grows else kinds - {"huge_batch"}


def is_legal(op: Operation, contract: Contract, case: Case) -> bool:
    """Whether the operation allows it, and the contract takes it."""
    with contextlib.suppress(SetupError):
        check(op, case.args)
        check_layouts(case)
        return outside(op, contract, case.args, case.layouts) is None
    return False
