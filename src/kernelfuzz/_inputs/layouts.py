"""Draws how each tensor lies in memory."""

from collections.abc import Sequence
from typing import Any, get_args

from hypothesis import strategies as st

from kernelfuzz._core.case import MOST_FAR_ROWS, Fill, Layout, Layouts
from kernelfuzz._core.contract import Contract
from kernelfuzz._core.operation import Argument, Shape, layout_kinds

_FIELDS: dict[str, Sequence[dict[str, Any]]] = {
    "offset": [{"offset": n} for n in (1, 1, 2, 3, 4, 8, 16)],
    "padded": [{"padding": n} for n in (1, 3, 4, 10, 16, 64, 256)]
    + [{"padding": 1, "align": n} for n in (16, 256, 1024)],
    "strided": [{"step": 2}, {"step": 3}],
    "transposed": [{"transposed": True}],
    # Beyond signed and unsigned 32-bit offsets, counted in elements and so in bytes too.
    "far": [{"reach": 2**31, "align": 256}, {"reach": 2**32, "align": 256}],
    # Further, so that an early tile's start wraps too.
    "far_columns": [{"transposed": True, "reach": 2**33, "align": 256}],
    "fenced": [{"fence": "start"}, {"fence": "end"}, {"fence": "end"}],
}
_MIXES = (
    *(("padded",), ("far",)) * 3,
    *(("transposed",), ("fenced",)) * 2,
    *(("offset",), ("offset", "padded"), ("strided",), ("strided", "padded")),
    ("fenced", "offset", "padded"),
)


def _kinds(argument: Argument, shape: Shape, contract: Contract) -> set[str]:
    kinds = set(layout_kinds(argument, contract))
    if not 1 < shape.get(argument.axes[0], MOST_FAR_ROWS) <= MOST_FAR_ROWS:
        kinds -= {"far"}
    return kinds if "transposed" in kinds else kinds - {"far_columns"}


@st.composite
def layouts(
    draw: st.DrawFn, arguments: Sequence[Argument], shape: Shape, contract: Contract
) -> Layouts:
    """Some draws are all packed, and some give every tensor the same oddity. In the rest only one
    or two are odd, so that a target which refuses one tensor's layout still meets the others'."""
    tensors = [argument for argument in arguments if argument.axes]
    if not tensors:
        return {}
    matrices = [argument for argument in tensors if argument.is_matrix]
    few = st.lists(st.sampled_from(3 * matrices + tensors), min_size=1, max_size=2)
    odd = draw(draw(st.sampled_from((st.just([]), st.just([]), few, few, st.just(tensors)))))
    rare = [("far_columns",)] * 3 * ("far_columns" in contract.layouts)
    # A mix that none of these tensors can take would make one more packed draw.
    possible = {kind for argument in odd for kind in _kinds(argument, shape, contract)}
    mix = draw(st.sampled_from([m for m in (*_MIXES, *rare) if possible & {*m}] or [()]))
    if "fenced" in mix:  # no target refuses a vector for that, and little else shows its overrun
        odd = [*odd, *(argument for argument in tensors if not argument.is_matrix)]
    drawn = {}
    for argument in tensors:
        fields = {"fill": draw(st.sampled_from(("nan", "high", "high", *get_args(Fill))))}
        allowed = _kinds(argument, shape, contract)
        for kind in mix if argument in odd else ():
            fields |= draw(st.sampled_from(_FIELDS[kind])) if kind in allowed else {}
        if "padded" not in allowed:  # to align far rows is to pad them
            fields.pop("align", None)
        drawn[argument.name] = Layout(**fields)
    return drawn
