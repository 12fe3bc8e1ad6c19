"""The code with which a reproducer lays its tensors out."""

import torch

from kernelfuzz._core.case import Case, bits
from kernelfuzz._core.layout import PACKED, Layout, extent
from kernelfuzz._core.operation import Operation
from kernelfuzz._core.sharing import Allocation, allocations
from kernelfuzz._engine.execute.memory import MARGIN
from kernelfuzz._engine.execute.poison import poison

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

    guards.append(untouched)
    return view
'''

_LAY_OUT_APART = '''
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
def sparse_buffer(name, dtype, shape, strides, offset, size, fill):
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

    guards.append(untouched)
    return view


def lay_out_apart(name, values, shape, *layout):
    """`values` with rows far apart. Only the memory around each row is filled and checked."""
    if values.shape != shape:  # not the case's own tensor
        return values.clone()
    return sparse_buffer(name, values.dtype, shape, *layout).detach().copy_(values)
'''

HUGE_BATCH = '''
def with_filler(values, dim, rows, filler):
    """`values` after so many copies of the first of their `rows`, which lie along `dim`."""
    index = (torch.arange(filler + rows, device=device) - filler).clamp(min=0)
    raw = values.view(getattr(torch, f"int{8 * values.itemsize}")).unflatten(dim, (rows, -1))
    return raw.index_select(dim, index).flatten(dim, dim + 1).view(values.dtype)


def own_rows(values, dim, rows, filler):
    length = values.shape[dim] * rows // (filler + rows)
    return values.narrow(dim, -length, length).clone()
'''
HUGE_CACHE = '''
def past_filler(pointers, block, filler):
    """The cache's first block stays ahead of the filler, and the others come after it."""
    return torch.where(pointers < block, pointers, pointers + filler * block)


def own_blocks(values, dim, rows, filler):
    return torch.cat([values.narrow(dim, 0, 1), values.narrow(dim, filler + 1, rows - 1)], dim)
'''


def placing(one: Allocation, watch: bool) -> list[str]:
    """Statements that put these arguments where they lay in memory."""
    name, *others = one.members
    if not others:
        packed = one.layout == PACKED and not watch
        return [
            f"{name} = "
            + (f"{name}.clone()" if packed else _laid_out(name, one.values, one.layout))
        ]
    whole, outer = "_".join(one.members), list(one.values.shape[:-1])
    parts, views = [], []
    for name, member in one.members.items():
        assert member.columns
        order = [member.order.index(axis) for axis in range(len(member.order))]
        parts.append(f"{name}.permute({order}).reshape({[*outer, -1]})")
        columns = f"{whole}[..., {member.columns.start}:{member.columns.stop}]"
        views.append(f"{name} = {columns}.view({[*outer, *member.inner]}).permute({member.order})")
    joined = f"{whole} = torch.cat([{', '.join(parts)}], -1)"
    return [joined, f"{whole} = {_laid_out(whole, one.values, one.layout)}", *views]


def _laid_out(name: str, tensor: torch.Tensor, layout: Layout) -> str:
    numbers = ", ".join(map(str, (tuple(tensor.shape), *_geometry(tensor, layout))))
    fill = torch.tensor([poison(layout.fill, tensor.dtype)], dtype=bits(tensor).dtype)
    # In full: the shortest decimal for the largest fp32 lies above it, and torch.full refuses that.
    exact = fill.view(tensor.dtype).item()
    start = f"lay_out_apart({name!r}, " if _lie_apart(tensor, layout) else "lay_out("
    return f"{start}{name}, {numbers}, {exact!r})"


def distant_rows(op: Operation, calls: list[Case]) -> list[str]:
    """What `placing` needs for a huge stride, with its price, if these calls have any."""
    sizes = [
        _geometry(one.values, one.layout)[-1] * one.values.itemsize
        for call in calls
        for one in allocations(op, call.args, call.layouts)
        if _lie_apart(one.values, one.layout)
    ]
    price = (
        f"# Rows lie far apart. On a GPU this allocates {sum(sizes) / 2**30:.1f} GiB of memory.\n"
        "# On a CPU it takes only address space, and a few pages for each row."
    )
    return [price + _LAY_OUT_APART] if sizes else []


def _lie_apart(tensor: torch.Tensor, layout: Layout) -> bool:
    """Whether there is room for a margin on both sides of each row."""
    shape, layout = tuple(tensor.shape), layout.mappable(tensor.shape)
    if not (layout.span and tensor.numel()):
        return False
    rows, *row_shape = layout.outermost_first(shape)
    pitch, *inner = layout.outermost_first(layout.strides(shape, tensor.itemsize))
    needed = layout.offset + extent(row_shape, inner) + 2 * MARGIN // tensor.itemsize
    return rows > 1 and pitch > needed


def _geometry(tensor: torch.Tensor, layout: Layout) -> tuple[tuple[int, ...], int, int]:
    """The view's strides and offset, and the size of its buffer."""
    shape = tuple(tensor.shape)
    margin = MARGIN // tensor.itemsize if _lie_apart(tensor, layout) else _MARGIN_ELEMENTS
    strides = layout.mappable(shape).strides(shape, tensor.itemsize)
    offset = margin + layout.offset
    return strides, offset, offset + extent(shape, strides) + margin
