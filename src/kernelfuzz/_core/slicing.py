"""Keeps some positions of one axis in all of a call's tensors, and keeps their roles true."""

import math
from collections.abc import Iterator
from dataclasses import astuple

import torch

from kernelfuzz._core import axes
from kernelfuzz._core.argument import Argument
from kernelfuzz._core.axes import Sizes
from kernelfuzz._core.callbacks import by_name
from kernelfuzz._core.case import Args, bits
from kernelfuzz._core.contract import Contract
from kernelfuzz._core.operation import Operation, sizes
from kernelfuzz._core.roles import BlockTable, Index, Lengths, Offsets


def lengths(op: Operation, args: Args) -> dict[str, int]:
    """The axes that can be shortened, the rows first, with the number of positions of each."""
    known, labels = sizes(op, args), _labels(op, args)
    # An axis that others are divided by is a group's size, which no choice of positions keeps.
    divisors = {axes.parse(label).divisor for label in labels}
    names = [name for name in axes.variables_of(labels) if name in known and name not in divisors]
    return {
        name: -(-known[name] // unit(op, args, name))
        for name in sorted(names, key=lambda name: name != op.rows)
        if op.shrink.get(name, True)
    }


def unit(op: Operation, args: Args, axis: str) -> int:
    """The elements in one position: an axis that is divided into groups loses whole groups."""
    divided = [one for one in map(axes.parse, _labels(op, args)) if axis in one.factors]
    known = sizes(op, args) if any(isinstance(one.divisor, str) for one in divided) else {}
    return max(math.lcm(*(axes.value_of(one.divisor, known) for one in divided)), 1)


def nearest_length(op: Operation, contract: Contract, args: Args, axis: str, length: int) -> int:
    step = unit(op, args, axis)
    return -(-contract.nearest(axis.partition("[")[0], length * step) // step)


def _labels(op: Operation, args: Args) -> list[str]:
    given = (a for a in op.tensors if args.get(a.name) is not None)
    return [label for a in given for label in axes.spelled_out(a.axes, args[a.name].ndim)]


def variants(op: Operation, args: Args, axis: str, index: torch.Tensor) -> Iterator[Args]:
    """The calls that keep these positions, in as many ways as the operation knows."""
    if (propose := op.shrink.get(axis)) is None:
        yield keep(op, args, axis, index)
    else:
        yield from by_name(propose, args, index=index, keep=lambda a, i: keep(op, a, axis, i))


def keep(op: Operation, args: Args, axis: str, index: torch.Tensor) -> Args:
    """`index` may repeat and reorder positions, unless some argument points into the axis."""
    known, step = sizes(op, args), unit(op, args, axis)
    given = [argument for argument in op.tensors if args.get(argument.name) is not None]
    kept = dict(args)
    for argument in given:
        kept[argument.name] = select(argument, args[argument.name], axis, index, known, step)
    positions = _elements(index, step, known[axis])
    if type(args.get(axis)) is int:
        kept[axis] = len(positions)
    for argument in given:
        kept |= _follow(op, argument, args, kept, axis, positions, known)
    for argument in given:
        if argument.is_cumulative and axis in axes.parse(argument.axes[-1]).factors:
            kept |= _keep_sequences(op, argument, args[argument.name], kept, index)
    return kept


def select(
    described: Argument,
    tensor: torch.Tensor,
    axis: str,
    index: torch.Tensor,
    known: Sizes,
    step: int = 1,
) -> torch.Tensor:
    """From one argument or output. Each position of `index` holds `step` elements."""
    index, dtype = index.to(tensor.device), tensor.dtype
    for dim, label in enumerate(axes.spelled_out(described.axes, tensor.ndim)):
        parsed = axes.parse(label)
        if axis not in parsed.factors:
            continue
        body = tensor.shape[dim] - parsed.extra
        shape = [axes.value_of(factor, known) for factor in parsed.factors]
        at, divisor = parsed.factors.index(axis), axes.value_of(parsed.divisor, known)
        shape[at] = -(-shape[at] // divisor)
        grid = torch.arange(body, device=tensor.device).view(shape)
        chosen = grid.index_select(at, _elements(index, step // divisor, shape[at])).flatten()
        extra = torch.arange(body, body + parsed.extra, device=tensor.device)
        tensor = bits(tensor).index_select(dim, torch.cat([chosen, extra])).view(dtype)
    return tensor


def _elements(index: torch.Tensor, step: int, size: int) -> torch.Tensor:
    if step == 1:
        return index
    every = (index[:, None] * step + torch.arange(step, device=index.device)).flatten()
    return every[every < size]  # the last group may be a partial one


def _follow(
    op: Operation,
    argument: Argument,
    args: Args,
    kept: Args,
    axis: str,
    positions: torch.Tensor,
    known: Sizes,
) -> Args:
    """The arguments that have to change, for this one's role to stay true."""
    name, value = argument.name, kept[argument.name]

    if argument.role and axis in (into := axes.parse(str(astuple(argument.role)[0]))).factors:
        shape = [axes.value_of(factor, known) for factor in into.factors]
        grid = torch.arange(math.prod(shape), device=positions.device).view(shape)
        positions = grid.index_select(into.factors.index(axis), positions).flatten()
        points_into_it = True
    else:
        points_into_it = False

    def renumbered(values: torch.Tensor) -> torch.Tensor:
        found = torch.searchsorted(positions.to(value.device), values.long().contiguous())
        return found.to(value.dtype)

    match argument.role:
        case Index() | BlockTable() if points_into_it:
            # Each follows its position, or else moves to the next one that is left.
            moved = renumbered(value).clamp(max=max(len(positions) - 1, 0))
            skip = getattr(argument.role, "skip", None)
            if isinstance(argument.role, Index) and argument.role.distinct and skip is not None:
                moved[~torch.isin(value, positions.to(value.device))] = skip
            return {name: moved if skip is None else torch.where(value == skip, value, moved)}
        case Offsets(after=str(start)) if points_into_it:
            early = renumbered(args[start]) + value - args[start]
            return {name: torch.where(value < args[start], early, renumbered(value))}
        case Offsets() | Lengths() if points_into_it:
            return {name: renumbered(value)}
        case BlockTable(lengths=counts, block=block) if argument.axes[-1] == axis:
            size = axes.value_of(block, known)

            def shortened(tokens: torch.Tensor) -> torch.Tensor:
                left = (tokens[..., None] - positions.to(tokens.device) * size).clamp(0, size)
                return left.sum(-1).to(tokens.dtype)

            roles = [one.role for one in op.arguments if one.name == counts]
            limits = [r.within for r in roles if isinstance(r, Lengths) and r.within in args]
            longest = {limit: int(shortened(torch.tensor(args[limit]))) for limit in limits}
            return {counts: shortened(args[counts]), **longest}
    return {}


def tokens_of(starts: torch.Tensor, sequences: torch.Tensor) -> torch.Tensor:
    ends = starts.tolist()
    spans = (torch.arange(ends[one], ends[one + 1]) for one in sequences.tolist())
    return torch.cat([torch.arange(0), *spans])


def _keep_sequences(
    op: Operation, argument: Argument, starts: torch.Tensor, kept: Args, index: torch.Tensor
) -> Args:
    """The tokens of the sequences that are left."""
    assert isinstance(argument.role, Offsets)
    tokens = tokens_of(starts, index)
    counts = torch.cat([starts.new_zeros(1), starts.diff()[index]])
    fewer = (
        keep(op, {**kept, argument.name: None}, argument.role.into, tokens)
        if argument.role.into in op.variables
        else kept
    )
    return {**fewer, argument.name: counts.cumsum(0).to(starts.dtype)}
