"""From a tensor's strides to the layout that has them."""

import itertools
from dataclasses import replace

import torch

from kernelfuzz._core.layout import PACKED, Layout

_ALIGNMENT = 256  # bytes; no kernel asks for more


def layout_of(tensor: torch.Tensor) -> Layout | None:
    """The layout that gives it the same strides and alignment, if one does."""
    shape, strides = tuple(tensor.shape), tensor.stride()
    offset = int(tensor.storage_offset()) % (_ALIGNMENT // tensor.itemsize)
    if not tensor.numel():
        return PACKED
    ndim = len(shape)
    by_stride = tuple(sorted(range(ndim), key=lambda axis: -strides[axis]))
    for plain in (Layout(), Layout(transposed=True), Layout(order=by_stride)):
        order, gaps = plain.memory_order(ndim), [0] * ndim
        step = strides[order[-1]] if ndim and shape[order[-1]] > 1 else 1
        # An inner axis ends in a gap if the next one out has a longer stride than it needs.
        for outer, inner in itertools.pairwise(order[1:]):
            unit = step if inner == order[-1] else strides[inner]
            if shape[outer] > 1 and unit:
                gaps[inner] = max(strides[outer] // unit - shape[inner], 0)
        layout = replace(plain, offset=offset, step=step, gaps=tuple(gaps) if any(gaps) else ())
        if ndim > 1 and shape[order[0]] > 1:
            row = layout.strides(shape, tensor.itemsize)[order[0]]
            layout = replace(layout, padding=max(strides[order[0]] - row, 0))
        pairs = zip(shape, strides, layout.strides(shape, tensor.itemsize), strict=True)
        if step and all(size == 1 or one == other for size, one, other in pairs):
            return layout
    return None
