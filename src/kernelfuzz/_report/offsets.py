"""Points at 32-bit offsets, as a case that needs gigabytes of distance looks small in print."""

from kernelfuzz._case import MOST_FAR_ROWS, Case, tensors
from kernelfuzz._operation import Operation, sizes

_WRAP = 2**31  # bytes, which are the first offsets to wrap


def offsets_hint(op: Operation, case: Case) -> str:
    for name, tensor in tensors(case.args).items():
        if (layout := case.layouts.get(name)) is None:
            continue
        if layout.preceded and layout.preceded * _row_bytes(op, case, name) >= _WRAP:
            return _hint(f"{layout.preceded:,} rows come before these", "vast")
        if layout.reach and tensor.ndim > 1 and 1 < len(tensor) <= MOST_FAR_ROWS:
            stride = layout.strides(tuple(tensor.shape), tensor.itemsize)[0]
            if (len(tensor) - 1) * stride * tensor.itemsize >= _WRAP:
                return _hint(f"the row stride of {name} is {stride:,}", "far")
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
