"""Finds out which integer tensors are indices, lengths or offsets, and into which axes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from kernelfuzz._core.case import tensors
from kernelfuzz._ops._inference.probing import Place, Probe


@dataclass(frozen=True)
class Pointer:
    kind: Literal["index", "lengths", "offsets", "unknown"]
    places: Sequence[Place] = ()  # their sizes multiply to its limit


def pointers(probe: Probe) -> dict[str, Pointer]:
    """Tensors whose values are too large for any axis are data, such as packed bits."""
    found = {}
    for name, values in tensors(probe.example.args).items():
        if values.dtype not in (torch.int32, torch.int64) or not values.numel():
            continue
        limits = [(n, places) for n, places in _limits(probe, name) if n >= values.max()]
        if limits and values.min() >= -100:
            found[name] = _pointer(probe, name, sorted(limits, key=lambda one: len(one[1])))
    return found


def _limits(probe: Probe, own: str) -> Iterator[tuple[int, Sequence[Place]]]:
    """The size of each axis, and of neighbouring ones together, as slots count a cache's blocks."""
    for name, tensor in tensors(probe.example.args).items():
        for count in (1, 2):
            for first in range(tensor.ndim - count + 1 if name != own else 0):
                dims = range(first, first + count)
                yield math.prod(tensor.shape[d] for d in dims), [(name, dim) for dim in dims]


def _pointer(probe: Probe, name: str, limits: list[tuple[int, Sequence[Place]]]) -> Pointer:
    args = probe.example.args
    values = args[name]
    rises = values.ndim == 1 and len(values) > 1 and values[0] == 0 and (values.diff() >= 0).all()
    for size, places in limits:
        if rises and values[-1] == size and len(places) == 1:
            return Pointer("offsets", places)

    def with_largest(value: int) -> list[torch.Tensor] | None:
        changed = values.clone()
        changed.view(-1)[values.argmax()] = value
        answer = probe.answer({**args, name: changed})
        own = len(tensors(args)) - list(tensors(args)).index(name)
        return answer and answer[: len(answer) - own] + answer[len(answer) - own + 1 :]

    def same(one: list[torch.Tensor], other: list[torch.Tensor]) -> bool:
        pairs = zip(one, other, strict=False)
        return all(a.shape == b.shape and a.nan_to_num().equal(b.nan_to_num()) for a, b in pairs)

    for size, places in dict(reversed(limits)).items():
        below, at, above = (with_largest(size + step) for step in (-1, 0, 1))
        if below and not at and size > values.max():
            return Pointer("index", places)
        # A length counts up to the size, and past that is refused or changes nothing.
        if below and at and not same(below, at) and (not above or same(at, above)):
            return Pointer("lengths", places) if values.min() >= 0 else Pointer("unknown")
    return Pointer("unknown")
