"""From a tensor's strides to the layout that has them."""

import torch

from kernelfuzz._core.case import PACKED, Layout

_ALIGNMENT = 256  # bytes; no kernel asks for more


def layout_of(tensor: torch.Tensor) -> Layout | None:
    """The layout that gives it the same strides and alignment, if one does."""
    shape, strides = tuple(tensor.shape), tensor.stride()
    offset = int(tensor.storage_offset()) % (_ALIGNMENT // tensor.itemsize)
    if not tensor.numel():
        return PACKED
    for transposed in (False, True):
        order = slice(None, None, -1 if transposed else 1)
        step = strides[order][-1] if shape[order][-1] > 1 else 1
        row = Layout(step=step).strides(shape[order], tensor.itemsize)[0]
        padding = max(strides[order][0] - row, 0) if len(shape) > 1 else 0
        layout = Layout(offset=offset, padding=padding, step=step, transposed=transposed)
        pairs = zip(shape, strides, layout.strides(shape, tensor.itemsize), strict=True)
        if step and all(size == 1 or one == other for size, one, other in pairs):
            return layout
    return None
