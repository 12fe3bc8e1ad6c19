"""Puts a case's rows at the end of a batch of gigabytes, where 32-bit offsets have wrapped.

A huge stride gets there too, but many kernels take packed rows only, and no stride reaches an
output. Only the case's own rows are judged.

A cache grows by blocks instead. Its first block stays ahead of the filler, since servers give slot
0 a meaning of its own, and whatever points to a later block moves with it.
"""

import math
import time
from collections.abc import Callable

import torch

from kernelfuzz._core.axes import parse, shape_of, variables_of
from kernelfuzz._core.case import Args, Case, tensors
from kernelfuzz._core.errors import Skip
from kernelfuzz._core.legality import copied
from kernelfuzz._core.operation import Operation, sizes
from kernelfuzz._core.outputs import described
from kernelfuzz._core.roles import BlockTable, Index, Offsets
from kernelfuzz._core.slicing import keep, select, tokens_of
from kernelfuzz._core.verdict import Outputs

_PILOT = 32  # a batch this many times smaller tells what the whole one would cost
_MOST_SECONDS = 2
_MOST_OF_FREE_MEMORY = 0.6  # other workers may share the card
_MOST_HOST_BYTES = 2**28
SLOWER = 4  # the time limit is this many times longer, so that a wrong forecast is not a hang


def after_filler(op: Operation, args: Args, filler: int, device: torch.device) -> Args:
    rows = sizes(op, args)[op.filled_axis]
    if rows == 0 or (device.type == "cpu" and filler * row_bytes(op, args) > _MOST_HOST_BYTES):
        raise Skip("a huge batch needs a row to repeat, and a GPU")
    index = (torch.arange(filler + rows, device=device) - filler).clamp(min=0)
    # The target may overwrite these, and those without the axis would otherwise be the case's own.
    own = copied(Case(args).expand(device))
    moved = {
        name: own[name] + filler * block * (own[name] >= block).to(own[name].dtype)
        for name, block in pointers_to_blocks(op, args).items()
    }
    return {**keep(op, own, op.filled_axis, index), **moved}


def pointers_to_blocks(op: Operation, args: Args) -> dict[str, int]:
    """The arguments that point into a cache which grows, each with the positions of one block."""
    known, blocks = sizes(op, args), op.filled_axis
    return {
        one.name: known[one.role.into] // max(known[blocks], 1)
        for one in op.tensors
        if blocks != op.rows and args.get(one.name) is not None
        if isinstance(one.role, Index | BlockTable) and parse(one.role.into).factors[0] == blocks
    }


def row_bytes(op: Operation, args: Args) -> int:
    """The most that one row of the batch takes in any argument, output or intermediate."""
    known = {
        name: size for name, size in sizes(op, args).items() if parse(name).variables == (name,)
    }
    batched = [
        one
        for one in (*op.tensors, *(op.outputs or ()))
        if args.get(one.name, True) is not None and op.filled_axis in variables_of(one.axes)
    ]
    rows = [
        math.prod(size or 1 for size in shape_of(one.axes, known | {op.filled_axis: 1}))
        * int(args[one.name].itemsize if one.name in args else max(t.itemsize for t in one.types))
        for one in batched
    ]
    if op.long_axis and not any(op.long_axis in variables_of(one.axes) for one in batched):
        rows.append(4 * known[op.long_axis])  # the target makes such rows itself, in fp32
    return max(rows)


def own_rows(op: Operation, batch: Args, filler: int, answer: Outputs) -> Outputs:
    index = torch.arange(filler, sizes(op, batch)[op.filled_axis])
    if op.filled_axis != op.rows:
        index[0] = 0
    return rows_of(op, batch, answer, index, op.filled_axis)


def rows_of(op: Operation, args: Args, answer: Outputs, index: torch.Tensor, axis: str) -> Outputs:
    """Of those outputs that are described. A row that is a sequence has its tokens."""
    known, kept, rows = sizes(op, args), {axis: index}, dict(answer)
    for one in op.tensors:
        if one.is_cumulative and axis in parse(one.axes[-1]).factors and one.name in tensors(args):
            assert isinstance(one.role, Offsets)
            kept[one.role.into] = tokens_of(args[one.name], index)
    for name in answer:
        for label, positions in kept.items():
            if output := described(op, name):
                rows[name] = select(output, rows[name], label, positions, known)
    return rows


def if_affordable(
    call: Callable[[int], Outputs], filler: int, device: torch.device, patience: float
) -> Outputs:
    """`call(filler)`, unless it would take too long or too much memory, as plain torch does."""
    if device.type == "cpu":
        return call(filler)
    try:
        call(filler // _PILOT)  # this one may compile
        torch.cuda.reset_peak_memory_stats()
        held, started = torch.cuda.memory_allocated(), time.monotonic()
        call(filler // _PILOT)
        seconds = _PILOT * (time.monotonic() - started)
        needed = _PILOT * (torch.cuda.max_memory_allocated() - held)
        torch.cuda.empty_cache()
        if needed > _MOST_OF_FREE_MEMORY * torch.cuda.mem_get_info()[0]:
            raise Skip("a huge batch would take too much memory")
        if seconds > _MOST_SECONDS * max(patience, 1):
            raise Skip("a huge batch would take too long")
        output = call(filler)
    except Skip:
        torch.cuda.empty_cache()
        raise
    torch.cuda.empty_cache()  # not after a crash, when it would raise
    return output
