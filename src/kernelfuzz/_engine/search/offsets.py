"""Points at 32-bit offsets, as a case that needs gigabytes of distance looks small in print."""

from kernelfuzz._core.case import Case, tensors
from kernelfuzz._core.operation import Operation
from kernelfuzz._engine.execute.huge_batch import row_bytes

_WRAP = 2**31  # bytes, which are the first offsets to wrap
_AMONG_BLOCKS = "more blocks lie after the cache's first"


def offsets_hint(op: Operation, case: Case) -> str:
    for name, tensor in tensors(case.args).items():
        if (layout := case.layouts.get(name)) is None:
            continue
        grown = op.as_grown(case.layouts)
        if layout.rows_before and layout.rows_before * row_bytes(grown, case.args) >= _WRAP:
            where = "rows come before these" if grown.filled_axis == op.rows else _AMONG_BLOCKS
            return _hint(f"{layout.rows_before:,} {where}", "huge_batch")
        if layout.mappable(tensor.shape).span:
            rows, *_ = layout.outermost_first(tensor.shape)
            stride, *_ = layout.outermost_first(layout.strides(tensor.shape, tensor.itemsize))
            if (rows - 1) * stride * tensor.itemsize >= _WRAP:
                axis = "column" if layout.transposed else "row"
                kind = "huge_column_stride" if layout.transposed else "huge_stride"
                return _hint(f"the {axis} stride of {name} is {stride:,}", kind)
    return ""


def _hint(why: str, kind: str) -> str:
    return (
        f"{why}, so offsets pass 2³¹ and 32-bit ones are the likely cause; "
        f'to opt out, leave "{kind}" out of the contract\'s layouts'
    )
