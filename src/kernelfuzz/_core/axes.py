"""Axes such as "T", "2*D", "D/group", "B+1" and 576, and the sizes that tensors give them."""

import functools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from kernelfuzz._core.errors import SetupError

_TERM = r"(?:[^\W\d]\w*(?:\[\d+\])?|\d+)"
_QUOTIENT = rf"(?P<product>{_TERM}(?:\*{_TERM})*)(?:/(?P<divisor>{_TERM}))?"
_AXIS = re.compile(rf"(?P<ceil>ceil\()?{_QUOTIENT}(?(ceil)\))(?P<extra>[+-]\d+)?\??")

Term = str | int
Sizes = Mapping[str, int]


@dataclass(frozen=True)
class Axis:
    """Its size is the product of the factors, over the divisor, plus the extra."""

    factors: tuple[Term, ...]  # outermost first: "2*D" is two halves, and "D*2" is pairs
    divisor: Term = 1
    rounds_up: bool = False
    extra: int = 0

    @functools.cached_property
    def variables(self) -> tuple[str, ...]:
        return tuple(term for term in (*self.factors, self.divisor) if isinstance(term, str))

    def size(self, sizes: Sizes) -> int | None:
        """None if the division leaves a remainder."""
        product = math.prod(value_of(factor, sizes) for factor in self.factors)
        divisor = value_of(self.divisor, sizes)
        if divisor < 1 or (product % divisor and not self.rounds_up):
            return None
        return -(-product // divisor) + self.extra

    def solve(self, variable: str, size: int, sizes: Sizes) -> int | None:
        """The value of its one unknown variable that gives it this size, if there is just one."""
        rest = math.prod(value_of(factor, sizes) for factor in self.factors if factor != variable)
        if variable == self.divisor:
            top, bottom = rest, size - self.extra
        else:
            top, bottom = (size - self.extra) * value_of(self.divisor, sizes), rest
        return None if self.rounds_up or bottom < 1 or top < 0 or top % bottom else top // bottom


def value_of(term: Term, sizes: Sizes) -> int:
    return sizes[term] if isinstance(term, str) else term


def spelling(axis: object) -> str:
    """One spelling for each axis. "*batch" stands for any number of leading axes."""
    text = re.sub(r"\s", "", str(axis)).replace("·", "*").replace("...", "*batch")
    if type(axis) not in (str, int) or not (is_leading(text) or _AXIS.fullmatch(text)):
        raise SetupError(
            f'{axis!r} is no axis; write a name, a number, "*batch", or an expression '
            'such as "2*D", "D/group", "ceil(K/128)" or "B+1"'
        )
    return text


def is_leading(label: str) -> bool:
    return label.startswith("*") and label[1:].isidentifier()


def _may_be_absent(labels: tuple[str, ...]) -> bool:
    """A last axis such as "K?" is one that a tensor need not have."""
    return bool(labels) and labels[-1].endswith("?")


def varies_in_ndim(labels: tuple[str, ...]) -> bool:
    return any(map(is_leading, labels)) or _may_be_absent(labels)


@functools.cache
def parse(label: str) -> Axis:
    match = _AXIS.fullmatch(label)
    assert match, label
    *factors, divisor = (
        int(term) if term.isdigit() else term
        for term in (*match["product"].split("*"), match["divisor"] or "1")
    )
    return Axis(tuple(factors), divisor, bool(match["ceil"]), int(match["extra"] or 0))


def spelled_out(labels: tuple[str, ...], ndim: int) -> tuple[str, ...]:
    """For a tensor of `ndim` axes, with "*batch" as "batch[0]", "batch[1]" and so on."""
    if _may_be_absent(labels) and ndim == len(labels) - 1:
        return labels[:-1]
    if not labels or not is_leading(labels[0]):
        return labels
    return (*(f"{labels[0][1:]}[{n}]" for n in range(ndim - len(labels) + 1)), *labels[1:])


def variables_of(labels: Iterable[str]) -> list[str]:
    """In the order in which they appear. Leading axes count as one."""
    names = ((label[1:],) if is_leading(label) else parse(label).variables for label in labels)
    return list(dict.fromkeys(name for some in names for name in some))


def solve(tensors: Mapping[str, tuple[tuple[str, ...], Sequence[int]]], known: Sizes) -> Sizes:
    """The size of every variable and axis, from each tensor's axes and shape.

    Raises SetupError for the first tensor whose shape does not fit the others.
    """
    found = dict(known)
    open_axes = []
    for labels, shape in tensors.values():
        spelled = spelled_out(labels, len(shape))
        # With the wrong number of axes, there is no telling which is which.
        for label, size in zip(spelled, shape, strict=True) if len(spelled) == len(shape) else ():
            if parse(label).variables == (label,):
                found.setdefault(label, size)
            else:
                open_axes.append((parse(label), size))
    for axis, size in open_axes * len(open_axes):  # each pass settles one more, or none is left
        unknown = [variable for variable in axis.variables if variable not in found]
        if len(unknown) == 1 and (value := axis.solve(unknown[0], size, found)) is not None:
            found[unknown[0]] = value
    leading: dict[str, int] = {}
    for name, (labels, shape) in tensors.items():
        if labels and is_leading(labels[0]):
            count = leading.setdefault(labels[0], len(shape) - len(labels) + 1)
            labels = spelled_out(labels, count + len(labels) - 1)
        elif _may_be_absent(labels):
            labels = spelled_out(labels, len(shape))
        wanted = [_size_if_known(label, found) for label in labels]
        if wanted != list(shape) and not _fits(labels, wanted, shape):
            told = (
                label if size is None or label.isdigit() else f"{label}={size}"
                for label, size in zip(labels, wanted, strict=True)
            )
            raise SetupError(f"{name} has shape {list(shape)}, but should have [{', '.join(told)}]")
        found |= {label: n for label, n in zip(labels, shape, strict=True) if not label.isdigit()}
    return found


def _size_if_known(label: str, sizes: Sizes) -> int | None:
    if label in sizes:
        return sizes[label]
    axis = parse(label)
    return axis.size(sizes) if all(variable in sizes for variable in axis.variables) else None


def _fits(labels: Sequence[str], wanted: Sequence[int | None], shape: Sequence[int]) -> bool:
    """An empty product leaves its other factors open."""
    return len(wanted) == len(shape) and all(
        due == size or (due is None and size == 0 and len(parse(label).variables) > 1)
        for label, due, size in zip(labels, wanted, shape, strict=True)
    )


def shape_of(labels: tuple[str, ...], sizes: Sizes) -> list[int | None]:
    """None stands for a size that these do not settle."""
    if _may_be_absent(labels) and labels[-1] not in sizes:
        labels = labels[:-1]
    if labels and is_leading(labels[0]):
        count = sum(name.startswith(f"{labels[0][1:]}[") for name in sizes)
        labels = spelled_out(labels, count + len(labels) - 1)
    return [_size_if_known(label, sizes) for label in labels]
