"""Lays several arguments side by side in one tensor, as a fused QKV projection does."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from kernelfuzz._core.case import Args, bits, tensors
from kernelfuzz._core.layout import PACKED, Layout, Layouts
from kernelfuzz._core.operation import Operation


@dataclass(frozen=True)
class Member:
    """Where an argument lies in the tensor that is laid out. By default it is all of that."""

    columns: slice | None = None
    inner: tuple[int, ...] = ()  # its sizes past the shared axes, in the order of memory
    order: tuple[int, ...] = ()  # puts its axes back from the order of memory

    def of(self, whole: torch.Tensor) -> torch.Tensor:
        if self.columns is None:
            return whole
        return whole[..., self.columns].view(*whole.shape[:-1], *self.inner).permute(self.order)


@dataclass(frozen=True)
class Allocation:
    """One tensor to lay out, and the arguments that are views of it."""

    values: torch.Tensor
    layout: Layout
    members: Mapping[str, Member]


def allocations(op: Operation, args: Args, layouts: Layouts) -> list[Allocation]:
    """Tensors that can no longer share a buffer, as after shrinking, each get their own."""
    groups: dict[object, dict[str, torch.Tensor]] = {}
    for argument in op.tensors:
        name, key = argument.name, object()
        if (tensor := tensors(args).get(name)) is None:
            continue
        layout = layouts.get(name, PACKED)
        if argument.buffer and layout.shared_axes and tensor.numel():
            outer = layout.outermost_first(tensor.shape)[: layout.shared_axes]
            key = (argument.buffer, tensor.dtype, *outer)
        groups.setdefault(key, {})[name] = tensor
    return [_joined(group, layouts) for group in groups.values()]


def _joined(group: Mapping[str, torch.Tensor], layouts: Layouts) -> Allocation:
    first = next(iter(group))
    layout = layouts.get(first, PACKED)
    if len(group) == 1:
        return Allocation(group[first], layout, {first: Member()})
    parts, members, start = [], {}, 0
    for name, tensor in group.items():
        order = layouts[name].memory_order(tensor.ndim)
        shape = layouts[name].outermost_first(tensor.shape)
        outer, inner = shape[: layout.shared_axes], shape[layout.shared_axes :]
        back = tuple(order.index(axis) for axis in range(tensor.ndim))
        members[name] = Member(slice(start, start := start + math.prod(inner)), tuple(inner), back)
        parts.append(bits(tensor).permute(order).reshape(*outer, -1))
    whole = replace(layout, order=(), gaps=(), transposed=False, shared_axes=0, heads_first=False)
    return Allocation(torch.cat(parts, -1).view(group[first].dtype), whole, members)
