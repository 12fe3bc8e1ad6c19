"""Draws how each tensor lies in memory."""

from collections.abc import Mapping, Sequence
from typing import Any, get_args

from numpy.random import Generator

from kernelfuzz._core.argument import Argument
from kernelfuzz._core.axes import shape_of
from kernelfuzz._core.contract import Contract
from kernelfuzz._core.layout import MOST_DISTANT_ROWS, Fill, Layout, Layouts
from kernelfuzz._core.legality import layout_kinds
from kernelfuzz._core.operation import Operation, Shape
from kernelfuzz._inputs.choices import pick, some
from kernelfuzz._inputs.shapes import sizes_in

_FIELDS: dict[str, Sequence[dict[str, Any]]] = {
    "offset": [{"offset": n} for n in (1, 1, 2, 3, 4, 8, 16)],
    "padded": [{"padding": n} for n in (1, 3, 4, 10, 16, 64, 256)]
    + [{"padding": 1, "align": n} for n in (16, 256, 1024)],
    "strided": [{"step": 2}, {"step": 3}],
    "transposed": [{"transposed": True}],
    "heads_first": [{"heads_first": True}],
    # Beyond signed and unsigned 32-bit offsets, counted in elements and so in bytes too.
    "huge_stride": [{"span": 2**31, "align": 256}, {"span": 2**32, "align": 256}],
    # Further, so that an early tile's start wraps too.
    "huge_column_stride": [{"transposed": True, "span": 2**33, "align": 256}],
    "fenced": [{"fence": "start"}, {"fence": "end"}, {"fence": "end"}],
}
_MIXES = (
    *(("padded",), ("huge_stride",), ("huge_column_stride",)) * 3,
    *(("transposed",), ("fenced",), ("inner_padded",), ("permuted",)) * 2,
    *(("offset",), ("offset", "padded"), ("strided",), ("strided", "padded")),
    *(("shared",), ("shared",), ("shared",), ("shared", "padded")),
    ("fenced", "offset", "padded"),
)
# What servers do to a KV cache, and to its keys and values alike.
_CACHE_MIXES = (
    *(("heads_first",), ("shared",), ("heads_first", "shared")) * 2,
    *(("huge_stride",),) * 3,
    *(("huge_stride", "heads_first"), ("huge_stride", "shared"), ("padded",), ("inner_padded",)),
)


def _kinds(op: Operation, argument: Argument, shape: Shape, contract: Contract) -> set[str]:
    kinds, sizes = layout_kinds(op, argument, contract), shape_of(argument.axes, sizes_in(shape))
    if len(sizes) < 2 or not (sizes[0] is None or 1 < sizes[0] <= MOST_DISTANT_ROWS):
        kinds -= {"huge_stride"}
    if len(sizes) < 3:  # a matrix has these already, as `padded` and `transposed`
        kinds -= {"inner_padded", "permuted"}
    return kinds if "transposed" in kinds else kinds - {"huge_column_stride"}


def _fields(rng: Generator, kind: str, ndim: int) -> dict[str, Any]:
    if kind == "inner_padded":
        axis, gap = int(rng.integers(2, ndim)), pick(rng, (1, 3, 8, 16, 64))
        return {"gaps": tuple(gap * (one == axis) for one in range(ndim))}
    if kind == "permuted":
        # Mostly the last axis stays innermost, as in a cache that has its heads first.
        moved = ndim - (rng.random() < 3 / 4)
        order = (*rng.permutation(moved).tolist(), *range(moved, ndim))
        return {"order": order if order != tuple(range(ndim)) else (1, 0, *range(2, ndim))}
    return dict(pick(rng, _FIELDS[kind]))


def _oddity(
    rng: Generator, tensors: list[Argument], allowed: Mapping[str, set[str]]
) -> tuple[list[Argument], Sequence[str]]:
    """The tensors that are not packed, and their kinds of layout.

    Some draws are all packed, and some give every tensor the same oddity. In the rest only one
    or two are odd, so that a target which refuses one tensor's layout still meets the others'."""
    matrices = [argument for argument in tensors if argument.is_matrix]
    few = [pick(rng, 3 * matrices + tensors) for _ in some(rng, 2)]
    odd = pick(rng, ([], [], few, few, tensors))
    # A mix that none of these tensors can take would make one more packed draw.
    possible = {kind for argument in odd for kind in allowed[argument.name]}
    mixes = [m for m in _MIXES if possible & {*m} and ("shared" in possible or "shared" not in m)]
    mix = pick(rng, mixes or [()])
    if "fenced" in mix:  # no target refuses a vector for that, and little else shows its overrun
        odd = [*odd, *(argument for argument in tensors if not argument.is_matrix)]
    if "shared" in mix:
        odd = [argument for argument in tensors if "shared" in allowed[argument.name]]
    return odd, mix


def _tensors(op: Operation, contract: Contract) -> list[Argument]:
    return [one for one in op.tensors if not one.added_later or one.name in contract.options]


def huge_strides(op: Operation, shape: Shape, contract: Contract) -> Layouts:
    """For every tensor that can have one at this shape."""
    kinds = {one.name: _kinds(op, one, shape, contract) for one in _tensors(op, contract)}
    return {
        name: Layout(span=2**32, align=256 * ("padded" in allowed))
        for name, allowed in kinds.items()
        if "huge_stride" in allowed
    }


def draw_layouts(op: Operation, shape: Shape, contract: Contract, rng: Generator) -> Layouts:
    tensors = _tensors(op, contract)
    if not tensors:
        return {}
    allowed = {argument.name: _kinds(op, argument, shape, contract) for argument in tensors}
    caches = [argument for argument in tensors if argument.cache]
    usual = [m for m in _CACHE_MIXES if caches and all({*m} <= allowed[a.name] for a in caches)]
    as_served = bool(usual) and len({len(a.axes) for a in caches}) == 1 and rng.random() < 1 / 3
    odd, mix = (caches, pick(rng, usual)) if as_served else _oddity(rng, tensors, allowed)
    drawn, depth = {}, pick(rng, (1, 1, 1, 2, 3))
    if "inner_padded" not in contract.layouts:  # to share an inner axis is to pad it
        depth = 1
    for argument in tensors:
        fields: dict[str, Any] = {"fill": pick(rng, ("nan", "high", "high", *get_args(Fill)))}
        ndim = len(shape_of(argument.axes, sizes_in(shape)))
        for kind in (k for k in mix if argument in odd and k in allowed[argument.name]):
            if kind == "shared":
                fields["shared_axes"] = max(min(depth, ndim - 1), 1)
            else:
                fields |= _fields(rng, kind, ndim)
        if "padded" not in allowed[argument.name]:  # to align distant rows is to pad them
            fields.pop("align", None)
        drawn[argument.name] = Layout(**fields)
    return drawn | {argument.name: drawn[caches[0].name] for argument in caches if as_served}
