"""Draws how each tensor lies in memory."""

from collections.abc import Sequence
from typing import Any, get_args

from hypothesis import strategies as st

from kernelfuzz._case import Fill, Layout, Layouts
from kernelfuzz._contract import Contract
from kernelfuzz._operation import Argument, layout_kinds

_FIELDS: dict[str, Sequence[dict[str, Any]]] = {
    "offset": [{"offset": n} for n in (1, 1, 2, 3, 4, 8, 16)],
    "padded": [{"padding": n} for n in (1, 3, 4, 10, 16, 64, 256)]
    + [{"padding": 1, "align": n} for n in (16, 256, 1024)],
    "strided": [{"step": 2}, {"step": 3}],
    "transposed": [{"transposed": True}],
    # Beyond signed and unsigned 32-bit offsets, counted in elements and so in bytes too.
    "far": [{"reach": 2**31, "align": 256}, {"reach": 2**32, "align": 256}],
    "fenced": [{"fence": "start"}, {"fence": "end"}, {"fence": "end"}],
}
_MIXES = (
    *(("padded",),) * 3,
    *(("offset",), ("offset", "padded"), ("strided",), ("strided", "padded"), ("transposed",)),
    *(("far",), ("far",), ("fenced",), ("fenced",), ("fenced", "offset", "padded")),
)


@st.composite
def layouts(draw: st.DrawFn, arguments: Sequence[Argument], contract: Contract) -> Layouts:
    """Half of the draws are all packed. In the others, few tensors are odd at once, so that a
    target which refuses one layout still meets the rest."""
    tensors = [argument for argument in arguments if argument.axes]
    odd = []
    if draw(st.booleans()):
        matrices = [argument for argument in tensors if argument.is_matrix]
        odd = draw(st.lists(st.sampled_from(3 * matrices + tensors), min_size=1, max_size=2))
    drawn = {}
    for argument in tensors:
        fields = {"fill": draw(st.sampled_from(("nan", "high", "high", *get_args(Fill))))}
        allowed = layout_kinds(argument, contract)
        mixes = [mix for mix in _MIXES if allowed.issuperset(mix)]
        if argument in odd and mixes:
            for kind in draw(st.sampled_from(mixes)):
                fields |= draw(st.sampled_from(_FIELDS[kind]))
        drawn[argument.name] = Layout(**fields)
    return drawn
