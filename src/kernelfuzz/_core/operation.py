"""The record through which the engine knows an operation."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from hypothesis.strategies import SearchStrategy

from kernelfuzz._core.case import PACKED, Args, Layouts, bits, dtype_name, tensors
from kernelfuzz._core.contract import Contract
from kernelfuzz._core.errors import Fault, SetupError
from kernelfuzz._core.picture import Picture

# Whatever a compiler may specialise on: sizes by axis, dtypes, which arguments are given.
Shape = Mapping[str, Any]
Cut = Callable[[Args, torch.Tensor], Iterable[Args]]


@dataclass(frozen=True, kw_only=True)
class Argument:
    name: str
    axes: tuple[str, ...] = ()  # none for a scalar; one label means one size
    types: tuple[Any, ...]  # a tensor's dtypes, the usual one first, or a scalar's type
    optional: bool = False  # may be None
    keyword: bool = False  # passed by name, to targets whose contract lists it
    overwritten: bool = False  # the target may work in place
    layouts: Sequence[str] | None = None  # the kinds that make sense for it, if not all
    vast: bool = False  # it is the first, and more rows may come before its own

    @property
    def is_matrix(self) -> bool:
        return sum(axis != "1" for axis in self.axes) > 1


class Recipe(Protocol):
    """A few drawn choices that expand into arguments, the same on every device."""

    def expand(self, device: torch.device) -> Args: ...

    def families(self) -> Iterable[str]:
        """The kinds of input that it holds, each as "group: name"."""


@dataclass(frozen=True)
class Corner:
    """Costly shapes that chance would bring too seldom, so that they have their own turns.

    Each turn is one packed draft.
    """

    turns: range  # the numbers of the groups that it takes
    shapes: SearchStrategy[Shape]
    effort: float = math.inf  # or as much as the device allows
    preceded: Callable[[Shape], int] = lambda shape: 0  # for the first argument's layout


@dataclass(frozen=True)
class Power:
    """What a statistical pass could have seen."""

    draws: int
    bias: float  # the smallest shift of probability that was likely to be caught


class Trial(Protocol):
    """One case's access to the target, for verdicts that need many calls."""

    contract: Any
    alpha: float  # the chance with which this case may accuse a correct target
    effort: float  # what it may spend; 1 is a few tenths of a second
    spent: float  # counted in elements and calls, never by a clock

    def call(self, args: Args) -> Any: ...

    def takes(self, args: Args) -> bool:
        """Whether these arguments are inside the target's contract."""


@dataclass(frozen=True, kw_only=True)
class Operation:
    name: str
    summary: str
    arguments: tuple[Argument, ...]
    contract: type[Contract]
    dtypes: tuple[torch.dtype, ...] = (torch.float32,)  # of the first argument, for a bare function

    # Inputs. `check` raises SetupError for what no target need take, and `excludes` says why this
    # contract's target need not. `work` is about the number of elements read.
    # Sizes to keep to in generating and shrinking, on the axes that the contract leaves open.
    usual_sizes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    shapes: Callable[[Any], SearchStrategy[Shape]]
    recipes: Callable[[Shape, Any], SearchStrategy[Recipe]]
    corners: Callable[[Any], Iterable[Corner]] = lambda contract: ()
    work: Callable[[Shape], int]
    check: Callable[[Args], None]
    excludes: Callable[[Args, Any], str | None] = lambda args, contract: None

    # Verdicts raise Failure. `judge` sees one output; `study` makes calls of its own, and
    # `reseed` gives it fresh randomness.
    judge: Callable[[Args, Any, Any], None]
    study: Callable[[Args, Trial], Power | None] | None = None
    reseed: Callable[[Args, int], Args] = lambda args, number: args
    # The arguments of a study's call, from its copies and seed.
    restage: Callable[[Args, int, int], Args] = lambda args, copies, seed: args
    # Masks of the elements that may be read, for the arguments that have a window.
    readable: Callable[[Args], Mapping[str, torch.Tensor]] = lambda args: {}
    # The output without what is unspecified in it, to compare two runs bit for bit.
    canonical: Callable[[Args, Any, Any], Any] = lambda args, output, contract: output
    # Whether each row's answer follows from that row alone, so that it can be tried alone.
    separable: Callable[[Args], bool] = lambda args: True

    # Shrinking. Each cut keeps the given positions of its axis, in one or more ways; the first is
    # the rows. `standouts` orders an axis by interest, and `simpler` proposes anything else.
    cuts: Mapping[str, Cut] = field(default_factory=dict)
    standouts: Callable[[Args, str, Fault], Iterable[torch.Tensor]] = lambda args, axis, fault: ()
    simpler: Callable[[Args], Iterable[Args]] = lambda args: ()

    # Lines of plain torch that assert that `out` is right. `call(**changes)` gives another output.
    assertions: Callable[[Args, Any], str]
    # A fault's picture, from the contract and the outputs of the first call and of a study's.
    picture: Callable[[Args, Sequence[Any], Any, Fault], Picture | None] = lambda *unused: None
    # How two right answers can differ, and how these two canonical ones do, if it can tell.
    leeway: str = "rounding"
    difference: Callable[[Args, Any, Any], str | None] = lambda args, one, other: None

    @property
    def rows(self) -> str:
        """The batch axis, or "" if the first argument is no tensor."""
        return next(iter(self.arguments[0].axes), "")

    @property
    def positional(self) -> list[str]:
        return [argument.name for argument in self.arguments if not argument.keyword]

    @property
    def signature(self) -> str:
        return f"({', '.join(self.positional)})"


def sizes(op: Operation, args: Args) -> dict[str, int]:
    """The size of each axis and the value of each integer argument. Disagreement is an error."""
    found = {"1": 1}
    for argument in op.arguments:
        value = args.get(argument.name)
        if type(value) is int:
            found[argument.name] = value
        elif isinstance(value, torch.Tensor):
            fits = value.ndim == len(argument.axes) and all(
                found.setdefault(axis, size) == size
                for axis, size in zip(argument.axes, value.shape, strict=True)
            )
            if not fits:
                known = [f"{a}={found[a]}" if a in found and a != "1" else a for a in argument.axes]
                raise SetupError(
                    f"{argument.name} has shape {list(value.shape)}, "
                    f"but should have [{', '.join(known)}]"
                )
    del found["1"]
    return found


def take(arguments: Iterable[Argument], args: Args, axis: str, index: torch.Tensor) -> Args:
    """Keep the positions `index` of `axis` in every tensor that has it."""
    taken = dict(args)
    for argument in arguments:
        if axis in argument.axes and (tensor := args.get(argument.name)) is not None:
            dim = argument.axes.index(axis)
            selected = bits(tensor).index_select(dim, index.to(tensor.device))
            taken[argument.name] = selected.view(tensor.dtype)
    return taken


def along(arguments: Sequence[Argument], axis: str) -> Cut:
    """The cut for an axis on which no other argument depends."""
    return lambda args, index: [take(arguments, args, axis, index)]


def dtypes(op: Operation, contract: Contract) -> Sequence[torch.dtype]:
    """Those of the first argument that a target takes."""
    return contract.dtypes or op.dtypes


def outside(op: Operation, contract: Contract, args: Args, layouts: Layouts) -> str | None:
    """Why a legal input is not one that the target has to take, if it is not."""
    for axis, size in sizes(op, args).items():
        if not contract.allows(axis, size):
            return f"the contract narrows {axis}"
    first = args[op.arguments[0].name]
    filler = layouts.get(op.arguments[0].name, PACKED).preceded
    if filler and not contract.allows(op.rows, filler + len(first)):
        return f"the contract narrows {op.rows}"
    if op.rows and first.dtype not in dtypes(op, contract):
        return f"the contract does not take {dtype_name(first.dtype)}"
    for argument in op.arguments:
        if argument.keyword and argument.name in args and argument.name not in contract.options:
            return f"the contract does not list the option {argument.name}"
        if argument.name in layouts and argument.name in tensors(args):
            for kind in sorted(layouts[argument.name].kinds() - layout_kinds(argument, contract)):
                return f"the contract does not take a {kind} {argument.name}"
    return op.excludes(args, contract)


def layout_kinds(argument: Argument, contract: Contract) -> set[str]:
    kinds: set[str] = set(contract.layouts)
    if contract.reads_padding:
        kinds -= {"fenced"}
    if not argument.is_matrix:
        # Hardly any kernel takes a stride for its vectors, so a contract has to ask for them.
        kinds &= {"offset", "fenced"}
        kinds |= {"strided"} if "strided_vectors" in contract.layouts else set()
    kinds &= kinds if argument.layouts is None else {*argument.layouts, "vast"}
    return kinds if argument.vast else kinds - {"vast"}
