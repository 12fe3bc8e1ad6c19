"""Draws what a kernel may be compiled for: sizes, dtypes, scalars, and which options are passed."""

import math
from dataclasses import replace
from typing import Any

import torch
from numpy.random import Generator

from kernelfuzz._core import axes
from kernelfuzz._core.argument import Argument
from kernelfuzz._core.callbacks import by_name
from kernelfuzz._core.contract import Contract
from kernelfuzz._core.layout import MOST_BLOCKS, MOST_ROWS
from kernelfuzz._core.operation import Classes, Operation, Shape
from kernelfuzz._core.roles import Index
from kernelfuzz._inputs import sizes
from kernelfuzz._inputs.choices import pick
from kernelfuzz._inputs.sizes import size

# Keys of a shape that has its own turn, and is then given one packed case.
EFFORT, ROWS_BEFORE = "effort", "rows before"
# A key of a huge batch along `also_long`: the cache whose layout gets the filler.
GROWN = "grown"
# A key of a shape that takes the interpreter as long as so many rows would, whatever its own rows.
PROGRAMS = "programs"

_AFFORDABLE = 2**24  # elements; axes that the operation leaves open stay within this together
# Elements before a huge batch's own rows: past an unsigned offset, past one in bytes of fp32 for a
# target that cannot afford that, and past a signed one.
_HUGE = (2**32, 2**30, 2**32, 2**31)
_ALSO_HUGE = {8: 2**31, 23: 2**32}  # by turn, along `also_long`
_MOST_ALSO = 768  # positions of filler there; kernels may count that axis in one block of threads
_HUGE_EVERY, _TALL_EVERY = 307, 89  # shapes
_LONG = (131072, 151936, 163840)


def draw_shape(op: Operation, contract: Contract, rng: Generator, turn: int) -> Shape:
    """Costly shapes would come too seldom by chance, so they have fixed turns."""
    has_long_rows = op.long_axis not in (None, op.filled_axis)
    place, rest = divmod(turn % _HUGE_EVERY - 11, 3)
    if op.long_axis and "huge_batch" in contract.layouts and not rest and 0 <= place < len(_HUGE):
        grow = _huge_batch if has_long_rows else _huge_along_long_axis
        if shape := grow(op, contract, rng, _HUGE[place]):
            return shape
    elif op.also_long and "huge_batch" in contract.layouts and turn % _HUGE_EVERY in _ALSO_HUGE:
        cache = next(one for one in op.tensors if one.cache and one.axes[0] == op.also_long[0])
        elements, start = _ALSO_HUGE[turn % _HUGE_EVERY], {GROWN: cache.name}
        shape = _huge_along_long_axis(op.grown_otherwise, contract, rng, elements, start)
        if shape and shape[ROWS_BEFORE] <= _MOST_ALSO:
            return shape
    elif op.batch and not has_long_rows and turn % _TALL_EVERY == _TALL_EVERY // 2:
        # A CPU takes large shapes only now and then, so many rows would come with few columns only.
        tall = _fixed(contract, {op.batch: contract.nearest(op.batch, 2**16 + 1)})
        return _draw(op, tall, rng, None) | {EFFORT: math.inf}
    return _draw(op, contract, rng, turn)


def draw_with(op: Operation, contract: Contract, rng: Generator, given: Shape) -> Shape:
    """A shape with these entries, as far as the operation's own rules leave them."""
    return _draw(op, _fixed(contract, sizes_in(given)), rng, None, given=given)


def _fixed(contract: Contract, fixed: dict[str, int]) -> Contract:
    return replace(contract, sizes={**contract.sizes, **{a: (n,) for a, n in fixed.items()}})


def _huge_batch(op: Operation, contract: Contract, rng: Generator, elements: int) -> Shape | None:
    assert op.batch
    assert op.long_axis
    # Unless the operation lists sizes for it, a row is as short as it can be: many kernels hold one
    # in a single block.
    unit = _group_size(op, op.long_axis)
    wanted = pick(rng, _LONG) if op.long_axis in op.sizes else (elements // 2**16 + 1024) // unit
    few, length = contract.nearest(op.batch, 3), contract.nearest(op.long_axis, wanted)
    filler = contract.nearest(op.batch, elements // max(length * unit, 1) + 1 + few) - few
    fixed = {op.batch: few, op.long_axis: length}
    shape = _draw(op, _fixed(contract, fixed), rng, None, {ROWS_BEFORE: filler, EFFORT: math.inf})
    fits = elements <= filler * length * unit and filler + few <= MOST_ROWS
    return shape if fits and fixed.items() <= shape.items() else None


def _huge_along_long_axis(
    op: Operation, contract: Contract, rng: Generator, elements: int, start: Shape | None = None
) -> Shape | None:
    """A row has several axes, which the operation's `shapes` has to make wide enough together."""
    axis = op.filled_axis
    fixed = {name: contract.nearest(name, 3) for name in (op.rows, axis)}
    start = {**(start or {}), ROWS_BEFORE: 1, EFFORT: math.inf}
    shape = _draw(op, _fixed(contract, fixed), rng, None, start)
    grown = next(argument for argument in op.tensors if argument.axes[:1] == (axis,))
    row = math.prod(size or 1 for size in axes.shape_of(grown.axes[1:], sizes_in(shape)))
    filler = contract.nearest(axis, elements // row + 1 + shape[axis]) - shape[axis]
    most = MOST_ROWS if axis == op.rows else MOST_BLOCKS
    fits = elements <= filler * row and filler + shape[axis] <= most
    return shape | {ROWS_BEFORE: filler} if fits else None


def _draw(
    op: Operation,
    contract: Contract,
    rng: Generator,
    turn: int | None,
    start: Shape | None = None,
    given: Shape | None = None,
) -> Shape:
    shape = dict(start or {})
    for argument in op.arguments:
        _draw_argument(op, argument, contract, rng, shape)
    open_axes = []
    for name in op.variables:
        if name in shape or op.sizes.get(name, ()) is None:
            continue
        leading = any(argument.axes[:1] == (f"*{name}",) for argument in op.tensors)
        labels = [f"{name}[{n}]" for n in range(pick(rng, (1, 1, 2, 2, 3)))] if leading else [name]
        for label in labels:
            shape[label] = size(rng, contract, name, *_classes(op, name, label))
        endless = len(contract.sizes.get(name, range(_AFFORDABLE))) >= _AFFORDABLE
        open_axes += labels if name not in op.sizes and endless else []
    shape |= {name: one for name, one in (given or {}).items() if name in shape}
    for _ in range(4 * len(open_axes)):
        if op.work(shape) > _AFFORDABLE:
            name = pick(rng, open_axes)
            shape[name] = contract.nearest(name, pick(rng, sizes.TINY_WIDTHS))
    _fit(op, contract, shape)
    if op.shapes:
        shape = by_name(op.shapes, {}, rng=rng, shape=shape, contract=contract, turn=turn)
    return shape


def _draw_argument(
    op: Operation, argument: Argument, contract: Contract, rng: Generator, shape: Shape
) -> None:
    name = argument.name
    if argument.added_later and name not in contract.options:
        shape[name] = None
        return
    if argument.dtype_variable and argument.is_tensor and argument.dtype_variable not in shape:
        usual = contract.dtypes if argument is op.tensors[0] else ()
        shape[argument.dtype_variable] = pick(rng, usual or argument.values or argument.types)
    # An option is passed in half of the calls, and an optional argument in two of three.
    chance = 1 / 2 * (name in contract.options) if argument.keyword else 1 - argument.optional / 3
    # A huge batch is too rare to spend on a call that leaves its work out, as with neither k nor p.
    needed = ROWS_BEFORE in shape and not argument.keyword
    if rng.random() >= chance and not needed:
        shape[name] = None
    elif argument.is_tensor:
        shape |= {name: True} if argument.keyword or argument.optional else {}
    elif (
        argument.types[0] is int
        and not argument.fixed
        and (classes := op.sizes.get(name) or [argument.values])[0]
    ):
        shape[name] = size(rng, contract, name, *classes)
    elif argument.values:
        shape[name] = pick(rng, argument.values)


def _classes(op: Operation, name: str, label: str) -> Classes:
    if classes := op.sizes.get(name):
        return classes
    if any(one.divisor == name for one in _axes(op)):
        return (sizes.GROUPS,)
    if label == op.rows and op.tensors[0].is_matrix:
        return sizes.ROWS if label == name else sizes.ROWS[:3]
    innermost = [axes.variables_of(a.axes[-1:]) for a in op.tensors]
    if len(op.variables) > 2 and not any(name in names for names in innermost):
        return sizes.COUNTS
    if label != name:
        return sizes.COUNTS
    # An axis of groups is as long as any other, in elements.
    factor = _group_size(op, name)
    factor = factor if factor > 3 else 1
    return [[-(-width // factor) for width in widths] for widths in sizes.COLUMNS]


def _group_size(op: Operation, name: str) -> int:
    """The 128 of "N*128"."""
    having = (one.factors for one in _axes(op) if name in one.factors)
    return max(
        (math.prod(f for f in factors if isinstance(f, int)) for factors in having), default=1
    )


def _axes(op: Operation) -> list[axes.Axis]:
    labels = (label for one in (*op.tensors, *(op.outputs or ())) for label in one.axes)
    return [axes.parse(label) for label in labels if not axes.is_leading(label)]


def _fit(op: Operation, contract: Contract, shape: Shape) -> None:
    """Round sizes up, so that divisions come out whole and distinct indices have room."""
    for argument in op.tensors:
        role = argument.role
        if isinstance(role, Index) and role.distinct and role.skip is None and role.into in shape:
            count = math.prod(n or 0 for n in axes.shape_of(argument.axes, sizes_in(shape)))
            shape[role.into] = contract.nearest(role.into, max(shape[role.into], count))
    for axis in _axes(op):
        known = all(type(shape.get(name)) is int for name in axis.variables)
        divided = [factor for factor in axis.factors if isinstance(factor, str)]
        if known and divided and axis.size(shape) is None:
            name, divisor = divided[0], max(axes.value_of(axis.divisor, shape), 1)
            fitting = [n for n in contract.sizes.get(name, ())[:4096] if n % divisor == 0]
            wanted = shape[name] + -shape[name] % divisor
            shape[name] = min(fitting or [wanted], key=lambda n: abs(n - wanted))


def sizes_in(shape: Shape) -> dict[str, int]:
    return {name: value for name, value in shape.items() if type(value) is int}


def dtype_in(op: Operation, argument: Argument, shape: Shape) -> torch.dtype:
    """A tensor with no dtype variable follows the first argument, if it lists that one's dtype."""
    dtype: Any = shape.get(argument.dtype_variable or op.tensors[0].dtype_variable)
    chosen: torch.dtype = dtype if dtype in argument.types else argument.types[0]
    return chosen
