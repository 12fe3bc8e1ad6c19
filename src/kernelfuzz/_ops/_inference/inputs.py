"""The shapes and values that an example adds to the shared ones."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from numpy.random import Generator

from kernelfuzz._core import axes
from kernelfuzz._core.argument import Argument
from kernelfuzz._core.case import Args
from kernelfuzz._core.contract import Contract
from kernelfuzz._core.operation import Shape
from kernelfuzz._core.roles import Index
from kernelfuzz._inputs.choices import pick
from kernelfuzz._inputs.shapes import EFFORT, sizes_in
from kernelfuzz._ops._inference.arguments import values_near
from kernelfuzz._ops._inference.example import Example, resized

_LONG = (32769, 40000, 50257, 65537, 70001)
_LONG_EVERY = 16  # shapes
_MOST_ELEMENTS = 2**20


@dataclass(frozen=True, eq=False)
class FromExample:
    example: Example
    arguments: Sequence[Argument]

    def shapes(self, rng: Generator, shape: Shape, contract: Contract, turn: int | None) -> Shape:
        """The examples' own come first, and each of their sizes comes often: a kernel is tuned for
        them, and may have paths that only they take."""
        calls = self.example.calls
        if self.example.others:  # a kernel need not take a mix of two examples' options
            shape = shape | self._options(pick(rng, calls), rng)
        if turn is None:
            return shape
        given = {
            a.name: (a.axes, self.example.args[a.name].shape) for a in self.arguments if a.is_tensor
        }
        own = {
            n: size
            for n, size in axes.solve(given, {}).items()
            if n in shape and contract.allows(n, size)
        }
        if turn < len(calls):
            return shape | self._options(calls[turn]) | own | {EFFORT: math.inf}
        long = self._long(own, contract, rng) if turn % _LONG_EVERY == _LONG_EVERY // 2 else None
        mixed = shape | (long or {name: size for name, size in own.items() if rng.random() < 1 / 4})
        return next(filter(self._has_room, (mixed, shape)), shape | own)

    def _has_room(self, shape: Shape) -> bool:
        """Whether indices that have to be distinct can be."""
        for one in self.arguments:
            if isinstance(role := one.role, Index) and role.distinct and role.skip is None:
                room, *counts = axes.shape_of((role.into, *one.axes), sizes_in(shape))
                if math.prod(count or 0 for count in counts) > (room or 0):
                    return False
        return True

    def _long(self, own: Shape, contract: Contract, rng: Generator) -> Shape | None:
        """A few rows of a matrix, each too long for the largest block that kernels use."""
        given = [argument for argument in self.arguments if argument.is_tensor]
        columns = axes.variables_of(given[0].axes[1:])
        if len(given[0].axes) != 2 or len(columns) != 1:
            return None
        few = {name: contract.nearest(name, min(size, 2)) for name, size in own.items()}
        unit = axes.shape_of(given[0].axes, {columns[0]: 1})[1] or 1
        few[columns[0]] = contract.nearest(columns[0], -(-pick(rng, _LONG) // unit))
        sizes = (axes.shape_of(one.axes, few) for one in given)
        counts = [math.prod(size or math.inf for size in one) for one in sizes]
        return few if sum(counts) <= _MOST_ELEMENTS else None

    def _options(self, call: Args, rng: Generator | None = None) -> Shape:
        """Its scalars, or with `rng` some like them, and which optional tensors it passes."""
        options: Shape = {}
        for one in self.arguments:
            value = call[one.name]
            if one.is_tensor and one.optional:
                options[one.name] = None if value is None else True
            elif one.values and not one.is_tensor:
                near = [v for v in values_near(value) if v is value or v in one.values]
                options[one.name] = pick(rng, near) if rng else value
        return options

    def the_example(self, rng: Generator, shape: Shape) -> Args:
        """Its values in this shape. Indices are made from their roles, once a size differs."""
        seed, known = int(rng.integers(2**30)), sizes_in(shape)
        wanted = {a.name: axes.shape_of(a.axes, known) for a in self.arguments if a.is_tensor}
        if all(list(self.example.args[name].shape) == size for name, size in wanted.items()):
            return {name: self.example.args[name] for name in wanted}
        return {
            a.name: resized(self.example.args[a.name], [n or 0 for n in wanted[a.name]], seed)
            for a in self.arguments
            if a.is_tensor and not a.role
        }
