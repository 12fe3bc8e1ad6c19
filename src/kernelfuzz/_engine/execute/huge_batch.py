"""Puts a case's rows at the end of a batch of gigabytes, where 32-bit offsets have wrapped.

Far rows get there with a stride, but many kernels take packed rows only, and no stride reaches an
output. Only the case's own rows are judged.
"""

import time
from collections.abc import Callable
from typing import Any

import torch

from kernelfuzz._core.case import Args, Case
from kernelfuzz._core.operation import Operation, sizes
from kernelfuzz._engine.execute.fences import NoRoom

_PILOT = 32  # a batch this many times smaller tells what the whole one would cost
_MOST_SECONDS = 2
_MOST_OF_FREE_MEMORY = 0.6  # other workers may share the card
_MOST_HOST_BYTES = 2**28
SLOWER = 4  # the time limit is this many times longer, so that a wrong forecast is not a hang


def after_filler(op: Operation, args: Args, filler: int, device: torch.device) -> Args:
    rows = sizes(op, args)[op.rows]
    if rows == 0 or (device.type == "cpu" and filler * _row_bytes(op, args) > _MOST_HOST_BYTES):
        raise NoRoom("a vast batch needs a row to repeat, and a GPU")
    index = (torch.arange(filler + rows, device=device) - filler).clamp(min=0)
    return next(iter(op.cuts[op.rows](Case(args).expand(device), index)))


def _row_bytes(op: Operation, args: Args) -> int:
    """A short row of the input may have a long one of fp32 in the output."""
    lengths = [size for axis, size in sizes(op, args).items() if axis not in (op.rows, "seed")]
    return int(max(args[op.arguments[0].name][:1].nbytes, 4 * max(lengths, default=0)))


def own_rows(op: Operation, args: Args, filler: int, output: Any) -> Any:
    if not isinstance(output, torch.Tensor) or output.ndim == 0:
        return output  # it is for the verdict to say what is wrong with it
    return output[len(output) * filler // (filler + sizes(op, args)[op.rows]) :]


def if_affordable(
    call: Callable[[int], Any], filler: int, device: torch.device, patience: float
) -> Any:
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
            raise NoRoom("a vast batch would take too much memory")
        if seconds > _MOST_SECONDS * max(patience, 1):
            raise NoRoom("a vast batch would take too long")
        output = call(filler)
    except NoRoom:
        torch.cuda.empty_cache()
        raise
    torch.cuda.empty_cache()  # not after a crash, when it would raise
    return output
