"""Places tensors in poisoned buffers, and finds what a call changed there."""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from kernelfuzz._core.case import MOST_FAR_ROWS, Fill, Layout, bits, first_index
from kernelfuzz._core.errors import Failure
from kernelfuzz._engine.execute.fences import fenced_bytes, page_size

# Bytes of poison at either end. A stray tile lands here instead of in the process's heap.
MARGIN = 16384
_NARROW_MARGIN = 256  # around each of thousands of far columns


@dataclass(frozen=True)
class Placed:
    name: str
    view: torch.Tensor  # what the target gets
    writable: bool
    watched: torch.Tensor  # the view and the poison around it, as bits; far rows each have a row
    before: torch.Tensor  # a copy of `watched`, on the device where the case is judged
    lead: int  # elements of `watched` ahead of the view
    fill: Fill


@functools.cache
def poison(fill: Fill, dtype: torch.dtype) -> int:
    """The bits that a fill has in `dtype`."""
    if dtype.is_floating_point:
        limits = torch.finfo(dtype)
        values = {"nan": math.nan, "high": limits.max, "low": limits.min, "zero": 0}
    else:  # 255 is NaN in FP8 and e8m0 alike; -1 would pass for padding
        top = torch.iinfo(dtype).max
        values = {"nan": top, "high": top // 2 - 1, "low": 1, "zero": 0}
    return int(bits(torch.tensor([values[fill]], dtype=dtype)))


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Elements from the first to the last."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def place(
    name: str,
    tensor: torch.Tensor,
    layout: Layout,
    writable: bool,
    cleanup: ExitStack,
    device: torch.device | None = None,
) -> Placed:
    """On `device`, if that is not the tensor's own."""
    shape, itemsize, device = tuple(tensor.shape), tensor.itemsize, device or tensor.device
    layout = layout.within_reach(shape, device.type)
    strides = layout.strides(shape, itemsize)
    rows, *row_shape = shape[layout.outermost_first]
    row_stride, *inner_strides = strides[layout.outermost_first]
    crowded = layout.reach and rows > MOST_FAR_ROWS
    span, margin = extent(shape, strides), (_NARROW_MARGIN if crowded else MARGIN) // itemsize
    lead = layout.offset + (0 if layout.fence == "start" else margin)
    # Flush with the fence, but an aligned view stays aligned.
    trail = margin if layout.fence != "end" else 0 if layout.offset else -span % (16 // itemsize)
    total = lead + span + trail

    pieces, pitch = 1, 0
    far = layout.reach and span and len(shape) > 1
    if far and row_stride > extent(row_shape, inner_strides) + lead + trail:
        pieces, pitch = rows, row_stride
    length = total - (pieces - 1) * pitch

    if layout.fence == "none" and pieces == 1:
        start, buffer = 0, torch.empty(total, dtype=tensor.dtype, device=device)
    else:
        page = page_size(device)
        size = max(-(-total * itemsize // page), 1) * page
        start = size // itemsize - total if layout.fence == "end" else 0
        firsts = (start + piece * pitch for piece in range(pieces))
        used = [range(first * itemsize, (first + length) * itemsize) for first in firsts]
        buffer = fenced_bytes(size, used, device, cleanup).view(tensor.dtype)

    watched = bits(buffer).as_strided((pieces, length), (pitch, 1), start)
    fill = poison(layout.fill, tensor.dtype)
    before = torch.full((pieces, length), fill, dtype=watched.dtype, device=tensor.device)
    view = buffer.as_strided(shape, strides, start + lead)
    placed = Placed(name, view, writable, watched, before, lead, layout.fill)
    rewrite(placed, tensor)
    return placed


def rewrite(placed: Placed, values: torch.Tensor) -> None:
    """Give the target new values at the same address, as an engine does at each step."""
    _inside(placed, placed.before).copy_(bits(values))
    # Workers that share a GPU lose their turn at each wait. The driver stages pageable memory.
    placed.watched.copy_(placed.before, non_blocking=placed.watched.is_cuda)


def _inside(placed: Placed, copy: torch.Tensor) -> torch.Tensor:
    """The view's elements in a packed copy of the watched memory."""
    strides = placed.view.stride()
    if len(copy) > 1:
        strides = tuple(copy.stride(0) if s == max(strides) else s for s in strides)
    return copy.as_strided(placed.view.shape, strides, copy.storage_offset() + placed.lead)


def _same(one: torch.Tensor, other: torch.Tensor) -> bool:
    if one.device.type == "cpu":  # numpy compares many times faster there
        return bool((one.numpy() == other.numpy()).all())
    return torch.equal(one, other)


def check_untouched(placed: Placed) -> None:
    """The poison must be as it was, and so must the elements of a read-only argument."""
    now = placed.watched.to(placed.before.device).contiguous()
    if placed.writable:
        _inside(placed, placed.before).copy_(_inside(placed, now))
    if _same(now, placed.before):
        return
    changed = now != placed.before
    inside = _inside(placed, changed)
    if inside.any():
        index = first_index(inside)
        was = _inside(placed, placed.before).view(placed.view.dtype)[index].item()
        raise Failure(
            "memory",
            f"changes its input {placed.name}",
            f"{placed.name}{list(index)} became {placed.view[index].item()}, but should stay {was}"
            f" ({int(inside.sum())} changed)",
        )
    piece, position = first_index(changed)
    distance = piece * placed.watched.stride(0) + position - placed.lead
    raise Failure(
        "memory",
        f"writes outside {placed.name}",
        f"{int(changed.sum())} elements outside {placed.name} were overwritten, the first at "
        f"offset {distance} (shape {list(placed.view.shape)}, strides {placed.view.stride()})",
        stray=(placed.name, distance),
    )


class DirtyAllocations(TorchFunctionMode):
    """Poisons whatever `torch.empty` and its kin return, so that an unwritten output shows.

    NaN loses every comparison, so `high` gives bytes that win one, as an integer or as fp32.
    """

    _ALLOCATORS = (
        torch.empty,
        torch.empty_like,
        torch.empty_strided,
        torch.Tensor.new_empty,
        torch.Tensor.new_empty_strided,
    )

    def __init__(self, high: bool = False) -> None:
        super().__init__()
        self._high = high

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        allocates = func in self._ALLOCATORS and not torch.compiler.is_compiling()
        if allocates and result.dtype in _POISONABLE and result.layout == torch.strided:
            high = int.from_bytes(b"\x7f" * result.itemsize)
            bits(result.detach()).fill_(high if self._high else poison("nan", result.dtype))
        return result


_POISONABLE = {
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16),
    *(torch.float8_e4m3fn, torch.float8_e4m3fnuz),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8),
}
