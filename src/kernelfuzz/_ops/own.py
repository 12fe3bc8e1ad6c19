"""Makes a full record of the few things that a user says about an operation."""

import keyword
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from hypothesis import strategies as st

from kernelfuzz._core.case import Args
from kernelfuzz._core.contract import Contract
from kernelfuzz._core.errors import SetupError, unknown
from kernelfuzz._core.operation import Argument, Operation, Shape, along, dtypes, sizes
from kernelfuzz._inputs.rows import SEEDS
from kernelfuzz._inputs.sizes import ROWS, TILE_WIDTHS, TINY_WIDTHS, WIDE_WIDTHS, size
from kernelfuzz._ops import formula as _formula
from kernelfuzz._ops.catalogue import find_operation
from kernelfuzz._ops.define import Tensor
from kernelfuzz._ops.formula import Formula

__all__ = ["Formula", "record"]

Family = Callable[..., Mapping[str, Any]]
_WIDTHS = (TINY_WIDTHS, TILE_WIDTHS, TILE_WIDTHS, WIDE_WIDTHS)
_IN_SCRIPTS = ("call", "device", "inf", "nan", "torch")
# By operation. A recipe goes to another process, so it holds its family's number and no function.
_families: dict[str, Sequence[Family]] = {}


@dataclass(frozen=True)
class Recipe:
    op: str
    shape: Shape
    family: int
    seed: int

    def expand(self, device: torch.device) -> Args:
        op, family = find_operation(self.op), _families[self.op][self.family]
        axes = {axis: size for axis, size in self.shape.items() if axis != "dtype"}
        made = _formula.call(family, np.random.default_rng(self.seed), **axes)
        try:
            if not isinstance(made, Mapping) or set(made) != set(op.positional):
                raise SetupError(f"it should return a dict of {', '.join(op.positional)}")
            args = {a.name: self._convert(a, made[a.name]) for a in op.arguments}
            sizes(op, args)
            op.check(args)
        except (SetupError, TypeError, ValueError, RuntimeError) as error:
            raise SetupError(f"{_name(family)}() gives a bad input for {axes}: {error}") from error
        return {n: v.to(device) if isinstance(v, torch.Tensor) else v for n, v in args.items()}

    def _convert(self, argument: Argument, value: Any) -> Any:
        if not argument.axes:
            return argument.types[0](value)
        dtype = self.shape["dtype"] if self.shape["dtype"] in argument.types else argument.types[0]
        value = value if isinstance(value, torch.Tensor) else torch.from_numpy(np.array(value))
        return value.detach().to("cpu", dtype).contiguous()

    def families(self) -> Iterator[str]:
        yield f"inputs: {_name(_families[self.op][self.family])}"


def _name(family: Family) -> str:
    return getattr(family, "__name__", "family")


def _argument(name: str, kind: Tensor | type) -> Argument:
    if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name):
        raise SetupError(f"an argument's name should be an identifier, not {name!r}")
    if name in _IN_SCRIPTS:
        raise SetupError(f"an argument cannot be called {name}, which reproducers need themselves")
    if isinstance(kind, Tensor):
        return Argument(name=name, axes=kind.axes, types=kind.dtypes, overwritten=kind.overwritten)
    if kind not in (int, float, bool):
        raise SetupError(
            f"{name} is {kind!r}, but should be kernelfuzz.tensor(), int, float or bool"
        )
    return Argument(name=name, types=(kind,))


def _in_float32(arguments: Sequence[Argument], args: Args) -> Iterator[Args]:
    """A fault that survives this does not need its dtype."""
    yield {**args, **{a.name: args[a.name].float() for a in arguments if torch.float32 in a.types}}


def _shapes(
    name: str, classes: Mapping[str, Sequence[Sequence[int]]], contract: Contract
) -> st.SearchStrategy[Shape]:
    drawn = {axis: size(contract, axis, *choices) for axis, choices in classes.items()}
    dtype = st.sampled_from(dtypes(find_operation(name), contract))
    return st.fixed_dictionaries({**drawn, "dtype": dtype})


def record(
    name: str,
    declared: Mapping[str, Tensor | type],
    inputs: Sequence[Family],
    listed: Mapping[str, Sequence[int]],
    formula: Formula,
) -> Operation:
    arguments = tuple(_argument(*item) for item in declared.items())
    if not arguments or not arguments[0].axes:
        raise SetupError(f"the first argument of {name} should be a kernelfuzz.tensor()")
    if not isinstance(inputs, list | tuple) or not inputs or not all(map(callable, inputs)):
        raise SetupError(f"the inputs of {name} should be a list of functions")
    axes = list(dict.fromkeys(axis for argument in arguments for axis in argument.axes))
    for axis in listed:
        if axis not in axes:
            raise unknown(f"{name} axis", axis, axes)
    usual = Contract.declare({"sizes": listed}).sizes
    rows = arguments[0].axes[0] if arguments[0].is_matrix else None
    classes = {axis: ROWS if axis == rows else _WIDTHS for axis in axes}
    names, _families[name] = list(declared), tuple(inputs)
    return Operation(
        name=name,
        summary=(formula.reference.__doc__ or "your own").strip().partition("\n")[0],
        arguments=arguments,
        contract=Contract,
        dtypes=arguments[0].types,
        usual_sizes=usual,
        shapes=partial(_shapes, name, classes),
        recipes=lambda shape, contract: st.builds(
            Recipe, st.just(name), st.just(shape), st.integers(0, len(inputs) - 1), SEEDS
        ),
        work=lambda shape: sum(math.prod(shape[x] for x in a.axes) for a in arguments if a.axes),
        check=partial(_formula.check, formula, names),
        judge=partial(_formula.judge, formula, names),
        canonical=partial(_formula.canonical, formula, names),
        cuts={axis: along(arguments, axis) for axis in axes},
        simpler=partial(_in_float32, arguments),
        assertions=partial(_formula.assertions, formula, names),
        picture=partial(_formula.picture, formula, names),
    )
