"""Points at 32-bit offsets, as a case that needs gigabytes of distance looks small in print."""

from kernelfuzz._core.case import Case, tensors
from kernelfuzz._core.operation import Operation, sizes

_WRAP = 2**31  # bytes, which are the first offsets to wrap


def offsets_hint(op: Operation, case: Case) -> str:
    for name, tensor in tensors(case.args).items():
        if (layout := case.layouts.get(name)) is None:
            continue
        if layout.preceded and layout.preceded * _row_bytes(op, case, name) >= _WRAP:
            return _hint(f"{layout.preceded:,} rows come before these", "vast")
        shape, order = tuple(tensor.shape), layout.outermost_first
        if layout.within_reach(shape).reach and tensor.ndim > 1:
            stride = layout.strides(shape, tensor.itemsize)[order][0]
            if (shape[order][0] - 1) * stride * tensor.itemsize >= _WRAP:
                axis, kind = ("column", "far_columns") if layout.transposed else ("row", "far")
                return _hint(f"the {axis} stride of {name} is {stride:,}", kind)
    return ""


def _row_bytes(op: Operation, case: Case, name: str) -> int:
    """Of the input, or of an fp32 output that is as wide as the longest axis."""
    longest = max(size for axis, size in sizes(op, case.args).items() if axis != "seed")
    return max(int(case.args[name][:1].nbytes), 4 * longest)


def _hint(why: str, kind: str) -> str:
    return (
        f"{why}, so offsets pass 2³¹ and 32-bit ones are the likely cause; "
        f'to opt out, leave "{kind}" out of the contract\'s layouts'
    )
