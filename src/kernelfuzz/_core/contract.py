"""What a target takes and promises, whatever its operation. Operations add their own terms."""

import types
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any, Literal, Self, TypeVar, Union, get_args, get_origin, get_type_hints

import torch

from kernelfuzz._core.case import Args
from kernelfuzz._core.errors import SetupError, unknown
from kernelfuzz._core.layout import KIND_ALIASES, USUAL_KINDS, Kind

T = TypeVar("T")


def term(default: T, common: Callable[[T, T], T]) -> T:
    """A term with its own rule for the value under which two targets both take an input."""
    return field(default=default, metadata={"common": common})


def union(one: Sequence[T], other: Sequence[T]) -> Sequence[T]:
    return [*one, *(item for item in other if item not in one)]


def overlap(what: str) -> Callable[[Sequence[T], Sequence[T]], Sequence[T]]:
    """The rule for lists of what is allowed, where an empty one allows everything."""

    def rule(one: Sequence[T], other: Sequence[T]) -> Sequence[T]:
        short, long = sorted((one, other), key=len)
        if not short:
            return long
        # A range may be all but endless.
        if both := [item for item in short[: 2**20] if item in long]:
            return both
        raise SetupError(f"the targets' contracts have no {what} in common")

    return rule


@dataclass(frozen=True, kw_only=True)
class Contract:
    """By default: inputs that every implementation must take, and no promise but to be right.

    An operation's own terms are the fields of a frozen dataclass that derives from this.
    """

    sizes: Mapping[str, Sequence[int]] = field(default_factory=dict)  # by axis or integer argument
    dtypes: Sequence[torch.dtype] = ()  # of the first argument; () means all
    layouts: Sequence[Kind] = USUAL_KINDS
    required_layouts: Sequence[Kind] = ()  # to refuse one of these is a fault
    devices: Sequence[Literal["cpu", "cuda"]] = ("cpu", "cuda")
    options: Sequence[str] = ()  # the operation's keywords that the target takes
    reads_padding: bool = term(False, max)
    deterministic: bool = False
    batch_invariant: bool = False
    graph_capture: bool = False

    @classmethod
    def declare(cls, terms: Mapping[str, Any]) -> Self:
        """Build one from a user's keywords, refusing misspelt and mistyped ones."""
        annotations = get_type_hints(cls)
        # No dtypes at all stand for the usual ones.
        terms = {name: value for name, value in terms.items() if name != "dtypes" or value}
        for name in terms.keys() & {"layouts", "required_layouts"}:
            if isinstance(terms[name], list | tuple):
                terms[name] = tuple(KIND_ALIASES.get(str(kind), kind) for kind in terms[name])
        for name, value in terms.items():
            if name not in annotations:
                raise unknown("contract term", name, annotations)
            if not _fits(value, annotations[name]):
                wanted = (
                    str(annotations[name]).replace("typing.", "").replace("collections.abc.", "")
                )
                raise SetupError(f"contract term {name}={value!r} should be {wanted}")
        sizes = {}
        for axis, allowed in terms.get("sizes", {}).items():
            if not allowed:
                raise SetupError(f"contract term sizes allows nothing for {axis!r}")
            ascending = isinstance(allowed, range) and allowed.step > 0
            sizes[axis] = allowed if ascending else tuple(sorted(allowed))
        contract = cls(**{**terms, "sizes": sizes})
        return replace(contract, layouts=tuple(union(contract.layouts, contract.required_layouts)))

    def excludes(self, args: Args) -> str | None:
        """Why the operation's own terms spare the target this input, if they do."""
        return None

    def is_batch_invariant(self, args: Args) -> bool:
        """Whether each row of this call has to get the answer that it would get alone."""
        return self.batch_invariant

    def allows(self, axis: str, size: int) -> bool:
        return axis not in self.sizes or size in self.sizes[axis]

    def nearest(self, axis: str, size: int) -> int:
        """The first allowed size from `size` up, or else the largest."""
        allowed = self.sizes.get(axis, (size,))
        return allowed[min(bisect_left(allowed, size), len(allowed) - 1)]


def common(contracts: Sequence[Contract]) -> Contract:
    """One under which only inputs are drawn that all of these take. It is not for judging."""
    first, *others = contracts
    for other in others:
        terms = {}
        for one in fields(first):
            usual = overlap("dtypes") if one.name == "dtypes" else partial(_usual_rule, one.default)
            rule = one.metadata.get("common", usual)
            terms[one.name] = rule(getattr(first, one.name), getattr(other, one.name))
        first = type(first)(**terms)
    return first


def _usual_rule(default: Any, one: Any, other: Any) -> Any:
    """Lists and flags widen the inputs, and any other term that is set narrows them."""
    if isinstance(one, Mapping):
        return {a: overlap(a)(one.get(a, ()), other.get(a, ())) for a in {**one, **other}}
    if isinstance(one, list | tuple):
        return [item for item in one if item in other]
    if isinstance(one, bool):
        return one and other
    return other if one == default else one


def _fits(value: Any, annotation: Any) -> bool:
    origin, inner = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return value in inner
    if origin in (types.UnionType, Union):
        return any(_fits(value, option) for option in inner)
    if origin is Mapping:
        return isinstance(value, Mapping) and all(_fits(v, inner[1]) for v in value.values())
    if origin is Sequence:
        if isinstance(value, range):
            return inner[0] is int
        return isinstance(value, list | tuple) and all(_fits(v, inner[0]) for v in value)
    return isinstance(value, int | float if annotation is float else annotation)
