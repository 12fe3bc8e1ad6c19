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
from kernelfuzz._inputs.shapes import EFFORT, sizes_in
from kernelfuzz._ops._inference.example import Example, resized


@dataclass(frozen=True, eq=False)
class FromExample:
    example: Example
    arguments: Sequence[Argument]

    def shapes(self, rng: Generator, shape: Shape, contract: Contract, turn: int | None) -> Shape:
        """The example's own comes first, and each of its sizes comes often: a kernel is tuned for
        them, and may have paths that only they take."""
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
        if turn == 0:
            scalars = {
                a.name: self.example.args[a.name]
                for a in self.arguments
                if a.values and not a.is_tensor
            }
            return shape | scalars | own | {EFFORT: math.inf}
        return shape | {name: size for name, size in own.items() if rng.random() < 1 / 4}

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
