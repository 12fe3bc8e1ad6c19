"""The record through which the engine knows an operation, whoever described it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

from kernelfuzz._core import axes
from kernelfuzz._core.argument import Argument
from kernelfuzz._core.axes import Sizes
from kernelfuzz._core.callbacks import Callback
from kernelfuzz._core.case import Args
from kernelfuzz._core.contract import Contract
from kernelfuzz._core.layout import Layouts, rows_before
from kernelfuzz._core.roles import Index, Seed
from kernelfuzz._core.verdict import Verdict

# Whatever a compiler may specialise on: sizes by axis, dtypes, scalars, and for each argument that
# may be left out, whether it is (None).
Shape = dict[str, Any]
Classes = Sequence[Sequence[int]]  # of sizes; each class is as likely as the next


@dataclass(frozen=True, kw_only=True, eq=False)
class Operation:
    """`kernelfuzz.operation` makes it, and says what the fields mean."""

    name: str
    summary: str
    arguments: tuple[Argument, ...]
    outputs: tuple[Argument, ...] | None  # None if only the reference tells them
    batch: str | None
    long_axis: str | None
    also_long: tuple[str, str] | None = None  # a cache's first axis, and the argument with its ids
    contract: type[Contract]
    legal: Callback | None
    reference: Callback | None  # from which the verdict follows
    verdict: Verdict

    sizes: Mapping[str, Classes | None]
    usual_sizes: Mapping[str, Sequence[int]]  # to keep to, on the axes that a contract leaves open
    shapes: Callback | None
    inputs: tuple[Callback, ...]
    shared_inputs: bool
    cost: Callback | None

    shrink: Mapping[str, Callback | None]
    priorities: Callback | None
    simpler: Callback | None

    bundled: bool = False
    inferred_from: Args | None = None  # an example, so it is only a guess at what a target takes

    @cached_property
    def tensors(self) -> list[Argument]:
        return [argument for argument in self.arguments if argument.is_tensor]

    @cached_property
    def updated(self) -> list[Argument]:
        return [argument for argument in self.arguments if argument.access == "updated"]

    @cached_property
    def variables(self) -> list[str]:
        """The names in the arguments' axes."""
        return axes.variables_of(label for argument in self.tensors for label in argument.axes)

    @cached_property
    def pointed_into(self) -> list[str]:
        """What roles refer to, which may be a product of axes, as a cache's slots are."""
        return [str(astuple(one.role)[0]) for one in self.tensors if one.role]

    @cached_property
    def rows(self) -> str:
        """The batch axis, or else the first one, or "" if there is none."""
        name = self.batch or next(iter(self.variables), "")
        leading = any(argument.axes[:1] == (f"*{name}",) for argument in self.tensors)
        return f"{name}[0]" if leading else name

    @cached_property
    def filled_axis(self) -> str:
        """The axis on which a huge batch has its filler: the rows, or else a cache's blocks."""
        caches = [argument for argument in self.tensors if argument.cache]
        return next((one.axes[0] for one in caches if one.axes[0] == self.long_axis), self.rows)

    @cached_property
    def takes_many_calls(self) -> bool:
        """Whether its verdict does. One that carries a state from call to call takes just a few."""
        return self.verdict.repeated is not None and not self.updated

    @cached_property
    def grown_otherwise(self) -> "Operation":
        """The same operation, for the huge batches that have their filler on `also_long`."""
        assert self.also_long
        axis, ids = self.also_long
        role = Index(axis, skip=-1)
        arguments = (replace(one, role=role) if one.name == ids else one for one in self.arguments)
        return replace(self, long_axis=axis, also_long=None, arguments=tuple(arguments))

    def as_grown(self, layouts: Layouts) -> "Operation":
        """The layout of the first tensor holds the usual filler, and that of a cache the other."""
        if not self.also_long:
            return self
        others = {name: one for name, one in layouts.items() if name != self.tensors[0].name}
        return self.grown_otherwise if rows_before(others) else self

    @property
    def positional(self) -> list[str]:
        return [
            argument.name
            for argument in self.arguments
            if not (argument.keyword or argument.by_name)
        ]

    @property
    def signature(self) -> str:
        return f"({', '.join(self.positional)})"

    def work(self, shape: Shape) -> int:
        """About the number of elements that a call of this shape reads or writes."""
        if self.cost:
            return int(self.cost(shape))
        given = [a for a in self.tensors if shape.get(a.name, True) is not None]
        return max(1, *(_elements(side, shape) for side in (given, self.outputs or ())))


def _elements(tensors: Sequence[Argument], shape: Shape) -> int:
    known = {name: size for name, size in shape.items() if type(size) is int}
    shapes = (axes.shape_of(tensor.axes, known) for tensor in tensors)
    return sum(math.prod(1 if size is None else size for size in one) for one in shapes)


def sizes(op: Operation, args: Args) -> Sizes:
    """The size of each axis and the value of each integer argument. Disagreement is an error."""
    integers = {
        argument.name: args[argument.name]
        for argument in op.arguments
        if type(args.get(argument.name)) is int and not isinstance(argument.role, Seed)
    }
    shapes = (None if args.get(a.name) is None else args[a.name].shape for a in op.tensors)
    return dict(_solved(op, tuple(shapes), tuple(integers.items())))


@lru_cache(maxsize=64)  # each case asks several times
def _solved(
    op: Operation, shapes: tuple[Sequence[int] | None, ...], integers: tuple[tuple[str, int], ...]
) -> Sizes:
    pairs = zip(op.tensors, shapes, strict=True)
    given = {one.name: (one.axes, shape) for one, shape in pairs if shape is not None}
    found = dict(axes.solve(given, dict(integers)))
    for label in op.pointed_into:
        if label not in found and (size := axes.shape_of((label,), found)[0]) is not None:
            found[label] = size
    return found


def as_call(arguments: Sequence[Argument], args: Args) -> tuple[list[Any], dict[str, Any]]:
    """The positional and the keyword arguments with which a target is called."""
    named = [one.name for one in arguments if one.keyword or one.by_name]
    positional = [args[one.name] for one in arguments if one.name not in named]
    return positional, {name: args[name] for name in named if name in args}
