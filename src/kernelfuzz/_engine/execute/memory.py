"""Places tensors in poisoned buffers, and finds what a call changed there."""

from collections.abc import Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass

import torch

from kernelfuzz._core.case import Args, bits, first_index, wide
from kernelfuzz._core.errors import Failure
from kernelfuzz._core.layout import MOST_DISTANT_ROWS, Fill, extent
from kernelfuzz._core.sharing import Allocation, Member
from kernelfuzz._engine.execute.fences import fenced_bytes, page_size
from kernelfuzz._engine.execute.poison import poison

# Bytes of poison at either end. A stray tile lands here instead of in the process's heap.
MARGIN = 16384
_NARROW_MARGIN = 256  # around each of thousands of distant columns


@dataclass(frozen=True)
class Placed:
    view: torch.Tensor  # the target gets the `members` of it
    members: Mapping[str, Member]
    writable: Collection[str]
    watched: torch.Tensor  # the view and the poison around it, as bits; distant rows each have one
    before: torch.Tensor  # a copy of `watched`, on the device where the case is judged
    lead: int  # elements of `watched` ahead of the view
    fill: Fill

    @property
    def name(self) -> str:
        return " and ".join(self.members)

    def arguments(self) -> dict[str, torch.Tensor]:
        """Fresh aliases, as a target may resize or transpose what it is given."""
        return {name: member.of(self.view).detach() for name, member in self.members.items()}


def place(
    allocation: Allocation,
    writable: Collection[str],
    cleanup: ExitStack,
    device: torch.device,
    tight: bool = False,
) -> Placed:
    """A `tight` tensor fills its own allocation, whose ends compute-sanitizer watches."""
    tensor = allocation.values
    shape, itemsize = tuple(tensor.shape), tensor.itemsize
    layout = allocation.layout.mappable(shape, device.type)
    strides = layout.strides(shape, itemsize)
    rows, *row_shape = layout.outermost_first(shape) or [1]
    row_stride, *inner_strides = layout.outermost_first(strides) or [1]
    crowded = layout.span and rows > MOST_DISTANT_ROWS
    span, margin = extent(shape, strides), (_NARROW_MARGIN if crowded else MARGIN) // itemsize
    lead = layout.offset + (0 if tight or layout.fence == "start" else margin)
    flush = 0 if layout.offset else -span % (16 // itemsize)  # an aligned view stays aligned
    trail = flush if tight or layout.fence == "end" else margin
    total = lead + span + trail

    pieces, pitch = 1, 0
    if layout.span and span and row_stride > extent(row_shape, inner_strides) + lead + trail:
        pieces, pitch = rows, row_stride
    length = total - (pieces - 1) * pitch

    if (tight or layout.fence == "none") and pieces == 1:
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
    placed = Placed(view, allocation.members, writable, watched, before, lead, layout.fill)
    _inside(placed, before).copy_(bits(tensor))
    _upload(placed)
    return placed


def rewrite(placed: Placed, args: Args) -> None:
    """Give the target new values at the same address, as an engine does at each step."""
    for name, member in placed.members.items():
        member.of(_inside(placed, placed.before)).copy_(bits(args[name]))
    _upload(placed)


def _upload(placed: Placed) -> None:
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


def _has_only_margins(placed: Placed) -> bool:
    """Whether the target may write everything from the view's first element to its last."""
    view = placed.view
    is_dense = extent(view.shape, view.stride()) == view.numel() and len(placed.watched) == 1
    return is_dense and all(name in placed.writable for name in placed.members)


def check_untouched(placed: Placed) -> None:
    """The poison must be as it was, and so must the elements of a read-only argument."""
    now = placed.watched.to(placed.before.device).contiguous()
    margins = slice(placed.lead), slice(placed.lead + placed.view.numel(), None)
    if _has_only_margins(placed) and all(_same(now[:, m], placed.before[:, m]) for m in margins):
        return
    was, now_inside = _inside(placed, placed.before), _inside(placed, now)
    for name, member in placed.members.items():
        if name in placed.writable:
            member.of(was).copy_(member.of(now_inside))
    if _same(now, placed.before):
        return
    changed = now != placed.before
    for name, member in placed.members.items():
        if (inside := member.of(_inside(placed, changed))).any():
            index, dtype = first_index(inside), placed.view.dtype
            old, new = (wide(member.of(t)[index].view(dtype)).item() for t in (was, now_inside))
            message = f"{name}{list(index)} became {new}, but should stay {old}"
            cause = f"changes its input {name}"
            raise Failure("memory", cause, f"{message} ({int(inside.sum())} changed)")
    piece, position = first_index(changed)
    distance = piece * placed.watched.stride(0) + position - placed.lead
    raise Failure(
        "memory",
        f"writes outside {placed.name}",
        f"{int(changed.sum())} elements outside {placed.name} were overwritten, the first at "
        f"offset {distance} (shape {list(placed.view.shape)}, strides {placed.view.stride()})",
        stray=(placed.name, distance),
    )
