"""The picture of a finding that no operation draws: how the case's input lies in memory."""

import torch

from kernelfuzz._core.case import Case, tensors
from kernelfuzz._core.errors import Fault
from kernelfuzz._core.layout import PACKED, Layout
from kernelfuzz._core.picture import Mark, Picture
from kernelfuzz._core.values import preview

_ROWS, _COLUMNS, _PADDING = 6, 10, 2
_BESIDE = 6  # cells on either side of a stray access


def _ends(length: int, most: int) -> list[int | None]:
    """None stands for the positions that are left out."""
    return [*range(length)] if length <= most else [*range(most - 2), None, length - 1]


def _stray(name: str, tensor: torch.Tensor, layout: Layout, offset: int, verb: str) -> Picture:
    strides = layout.strides(tuple(tensor.shape), tensor.itemsize)

    def cell(rest: int) -> Mark:
        if rest == offset:
            return Mark("bad", verb)
        index = [0] * tensor.ndim
        for axis in sorted(range(tensor.ndim), key=lambda axis: -strides[axis]):
            index[axis] = max(min(rest // strides[axis], tensor.shape[axis] - 1), 0)
            rest -= index[axis] * strides[axis]
        return Mark("plain", str(index)) if tensor.numel() and not rest else Mark("outside")

    offsets = range(offset - _BESIDE, offset + _BESIDE + 1)
    return Picture(
        f"Memory by offset from {name}: shape {list(tensor.shape)}, strides {strides}.",
        {"plain": f"an element of {name}", "outside": "not part of it", "bad": "the stray access"},
        cells=[[cell(place) for place in offsets]],
        columns=[str(place) for place in offsets],
    )


def layout_picture(case: Case, fault: Fault) -> Picture | None:
    given = tensors(case.args)
    if not given:
        return None
    layouts = {name: case.layouts.get(name, PACKED) for name in given}
    if fault.stray and fault.stray[0] in given:
        name, offset = fault.stray
        return _stray(name, given[name], layouts[name], offset, fault.cause.split()[0])
    name = max(given, key=lambda n: (n in fault.cause.split(), bool(layouts[n].kinds())))
    tensor, layout = given[name], layouts[name]
    strides = layout.strides(tuple(tensor.shape), tensor.itemsize)
    matrix = tensor.flatten(1) if tensor.ndim > 1 else tensor.view(1, -1)
    matrix = matrix.T if layout.transposed else matrix
    rows, columns = _ends(len(matrix), _ROWS), _ends(matrix.shape[1], _COLUMNS)
    poison = Mark("outside", layout.fill, f"not part of {name}")
    gap = max(strides) - matrix.shape[1] * layout.step if tensor.ndim > 1 else 0

    def line(row: int | None) -> list[Mark]:
        cells = [poison] * min(layout.offset, _PADDING)
        for column in columns:
            label = "…" if None in (row, column) else preview(matrix[row, column][None])[1:-1]
            failing = fault.row is not None and fault.row == (column if layout.transposed else row)
            cells.append(Mark("bad" if failing and tensor.ndim > 1 else "plain", label, label))
            cells += [poison] * (layout.step > 1)
        return cells + [poison] * min(max(gap, 0), _PADDING)

    how = ", ".join(f"{key}={value}" for key, value in layout.changes().items()) or "packed"
    return Picture(
        f"{name} as it lies in memory: shape {list(tensor.shape)}, strides {strides}, {how}.",
        {"plain": "element", "bad": "in the failing row", "outside": "padding, with its poison"},
        cells=[line(row) for row in rows],
        rows=["…" if row is None else str(row) for row in rows],
    )
