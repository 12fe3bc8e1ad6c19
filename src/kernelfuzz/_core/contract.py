"""What a target takes and promises, whatever its operation. Operations add their own terms."""

import types
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, Self, get_args, get_origin

import torch

from kernelfuzz._core.errors import SetupError, unknown

UsualKind = Literal["offset", "padded", "strided", "transposed", "far", "vast", "fenced"]
LayoutKind = Literal[UsualKind, "strided_vectors", "far_columns"]
ALL_LAYOUTS = get_args(LayoutKind)


@dataclass(frozen=True, kw_only=True)
class Contract:
    """By default: inputs that every implementation must take, and no promise but to be right."""

    sizes: Mapping[str, Sequence[int]] = field(default_factory=dict)  # by axis or integer argument
    dtypes: Sequence[torch.dtype] = ()  # of the first argument; () means the operation's usual ones
    layouts: Sequence[LayoutKind] = get_args(UsualKind)
    devices: Sequence[Literal["cpu", "cuda"]] = ("cpu", "cuda")
    options: Sequence[str] = ()  # the operation's keywords that the target takes
    reads_padding: bool = False
    deterministic: bool = False
    batch_invariant: bool = False
    graph_capture: bool = False

    @classmethod
    def declare(cls, terms: Mapping[str, Any]) -> Self:
        """Build one from a user's keywords, refusing misspelt and mistyped ones."""
        annotations = {f.name: f.type for f in fields(cls)}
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
        return cls(**{**terms, "sizes": sizes})

    def allows(self, axis: str, size: int) -> bool:
        return axis not in self.sizes or size in self.sizes[axis]

    def nearest(self, axis: str, size: int) -> int:
        """The first allowed size from `size` up, or else the largest."""
        allowed = self.sizes.get(axis, (size,))
        return allowed[min(bisect_left(allowed, size), len(allowed) - 1)]


def common(contracts: Sequence[Contract]) -> Contract:
    """One under which only inputs are drawn that all of these take. It is not for judging."""
    first, *others = contracts
    default = type(first)()
    for other in others:
        terms = {
            name: _narrower(name, value, getattr(other, name), getattr(default, name))
            for name, value in vars(first).items()
        }
        first = type(first)(**terms)
    return first


def _narrower(name: str, one: Any, other: Any, default: Any) -> Any:
    if name == "sizes":
        both = {axis: _overlap(axis, one[axis], other[axis]) for axis in one.keys() & other.keys()}
        return {**one, **other, **both}
    if name == "dtypes":  # none stands for the usual ones
        return _overlap(name, one, other) if one and other else ()
    if isinstance(one, list | tuple):
        return [item for item in one if item in other]
    if isinstance(one, bool):  # each widens the inputs or is a promise, but for this one
        return one or other if name == "reads_padding" else one and other
    return other if one == default else one


def _overlap(what: str, one: Sequence[Any], other: Sequence[Any]) -> Sequence[Any]:
    short, long = sorted((one, other), key=len)
    # A range may be all but endless.
    if both := [item for item in short[: 2**20] if item in long]:
        return both
    raise SetupError(f"the targets' contracts have no {what} in common")


def _fits(value: Any, annotation: Any) -> bool:
    origin, inner = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return value in inner
    if origin is types.UnionType:
        return any(_fits(value, option) for option in inner)
    if origin is Mapping:
        return isinstance(value, Mapping) and all(_fits(v, inner[1]) for v in value.values())
    if origin is Sequence:
        if isinstance(value, range):
            return inner[0] is int
        return isinstance(value, list | tuple) and all(_fits(v, inner[0]) for v in value)
    return isinstance(value, int | float if annotation is float else annotation)
