"""The code with which a reproducer lays its tensors out."""

import torch

from kernelfuzz._core.case import Case, Layout, bits, tensors
from kernelfuzz._engine.execute.memory import MARGIN, extent, poison

_MARGIN_ELEMENTS = 256

LAY_OUT = '''
def lay_out(values, shape, strides, offset, size, fill):
    """`values` as a view into a larger buffer, and a check that the rest stays as it was."""
    if values.shape != shape:  # not the case's own tensor
        return values.clone()
    buffer = torch.full((size,), fill, dtype=values.dtype, device=device)
    view = buffer.as_strided(values.shape, strides, offset).copy_(values)

    def untouched():
        view.fill_(fill)
        raw = buffer.view(torch.uint8).view(size, -1)
        return bool((raw == raw[-1]).all())

    checks.append(untouched)
    return view
'''

_LAY_OUT_FAR = '''
import ctypes
import faulthandler
import functools
import mmap

faulthandler.enable()  # on a CPU, an offset that wraps ends in a segmentation fault


def reserve(size, dtype, starts, length):
    """Address space, of which only `length` elements from each of the `starts` can be used."""
    lead, no_reserve, itemsize = 2**31 * dtype.itemsize, 0x4000, dtype.itemsize
    memory = mmap.mmap(-1, lead + size * itemsize, mmap.MAP_PRIVATE | no_reserve)
    buffer = torch.frombuffer(memory, dtype=torch.uint8, offset=lead).view(dtype)

    def allow(address, count, access):
        into = address % mmap.PAGESIZE
        pages = ctypes.c_void_p(address - into), ctypes.c_size_t(count + into)
        if ctypes.CDLL(None).mprotect(*pages, access):
            raise OSError("mprotect failed")

    allow(buffer.data_ptr() - lead, len(memory), 0)
    for start in starts:
        allow(buffer[start:].data_ptr(), length * itemsize, mmap.PROT_READ | mmap.PROT_WRITE)
    return buffer


@functools.cache  # all calls share an argument's gigabytes
def far_buffer(name, dtype, shape, strides, offset, size, fill):
    pitch, count = max(zip(strides, shape))
    starts = range(0, count * pitch, pitch)
    length = size - starts[-1]
    if device == "cpu":
        buffer = reserve(size, dtype, starts, length)
    else:
        buffer = torch.empty(size, dtype=dtype, device=device)
    pieces = [buffer[start : start + length].fill_(fill) for start in starts]
    view = buffer.as_strided(shape, strides, offset)

    def untouched():
        view.fill_(fill)
        raw = torch.cat([piece.view(torch.uint8) for piece in pieces]).view(-1, dtype.itemsize)
        return bool((raw == raw[-1]).all())

    checks.append(untouched)
    return view


def lay_out_far(name, values, shape, *layout):
    """`values` with rows far apart. Only the memory around each row is filled and checked."""
    if values.shape != shape:  # not the case's own tensor
        return values.clone()
    return far_buffer(name, values.dtype, shape, *layout).detach().copy_(values)
'''

PRECEDE = '''
def preceded(values, rows, filler):
    """`values` after so many copies of the first of their `rows`."""
    index = (torch.arange(filler + rows, device=device) - filler).clamp(min=0)
    raw = values.contiguous().view(rows, -1).view(torch.uint8)
    return raw[index].view(values.dtype).view(-1, *values.shape[1:])
'''


def laid_out(name: str, tensor: torch.Tensor, layout: Layout) -> str:
    """An expression for the argument `name`, as it lay in memory."""
    numbers = ", ".join(map(str, (tuple(tensor.shape), *_geometry(tensor, layout))))
    fill = torch.tensor([poison(layout.fill, tensor.dtype)], dtype=bits(tensor).dtype)
    # In full: the shortest decimal for the largest fp32 lies above it, and torch.full refuses that.
    exact = fill.view(tensor.dtype).item()
    start = f"lay_out_far({name!r}, " if _is_far(tensor, layout) else "lay_out("
    return f"{start}{name}, {numbers}, {exact!r})"


def far_rows(calls: list[Case]) -> list[str]:
    """What `laid_out` needs for far rows, with its price, if these calls have any."""
    sizes = [
        _geometry(tensor, call.layouts[name])[-1] * tensor.itemsize
        for call in calls
        for name, tensor in tensors(call.args).items()
        if name in call.layouts and _is_far(tensor, call.layouts[name])
    ]
    price = (
        f"# Rows lie far apart. On a GPU this allocates {sum(sizes) / 2**30:.1f} GiB of memory.\n"
        "# On a CPU it takes only address space, and a few pages for each row."
    )
    return [price + _LAY_OUT_FAR] if sizes else []


def _is_far(tensor: torch.Tensor, layout: Layout) -> bool:
    """Whether there is room for a margin on both sides of each row."""
    shape, order = tuple(tensor.shape), layout.outermost_first
    layout, (rows, *row_shape) = layout.within_reach(shape), shape[order]
    if not (layout.reach and tensor.numel() and row_shape and rows > 1):
        return False
    pitch, *inner = layout.strides(shape, tensor.itemsize)[order]
    return pitch > layout.offset + extent(row_shape, inner) + 2 * MARGIN // tensor.itemsize


def _geometry(tensor: torch.Tensor, layout: Layout) -> tuple[tuple[int, ...], int, int]:
    """The view's strides and offset, and the size of its buffer."""
    shape = tuple(tensor.shape)
    margin = MARGIN // tensor.itemsize if _is_far(tensor, layout) else _MARGIN_ELEMENTS
    strides = layout.within_reach(shape).strides(shape, tensor.itemsize)
    offset = margin + layout.offset
    return strides, offset, offset + extent(shape, strides) + margin
