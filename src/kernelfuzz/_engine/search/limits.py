"""How far each size of an operation can be taken, if it is set and not drawn."""

import contextlib
import functools
import math
from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from kernelfuzz._core.contract import Contract
from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.operation import Operation, as_call
from kernelfuzz._inputs.choices import generator
from kernelfuzz._inputs.making import make
from kernelfuzz._inputs.shapes import EFFORT, PROGRAMS, draw_with, sizes_in

_SAMPLE = 128  # shapes, from which the usual sizes are taken
_FEW = 4  # an axis with no more sizes than these is a choice among them
# An axis that is never drawn this long is short by nature, as a head size or a count of experts is.
_OPEN_FROM, _LONGEST = 2048, 2**20
# What a reference may do for one case: elements of results, where each call counts as this many.
_MOST_WORK, _CALL = 2**26, 2**12


@dataclass(frozen=True)
class Limit:
    sizes: tuple[int, ...]  # that a sample has, each once and in order
    is_open: bool  # a longer one is as likely to be meant

    @property
    def usual(self) -> int:
        return self.sizes[-1]

    @property
    def step(self) -> int:
        return math.gcd(*self.sizes)


@dataclass(frozen=True, eq=False)
class Limits:
    op: Operation
    contract: Contract
    _measured: dict[str, int] = field(default_factory=dict)

    @functools.cached_property
    def of(self) -> dict[str, Limit]:
        drawn = defaultdict[str, set[int]](set)
        for number in range(_SAMPLE):
            with contextlib.suppress(SetupError):  # the run's own draws will tell of it
                shape = draw_with(self.op, self.contract, generator(f"limits/{number}"), {})
                for axis, size in sizes_in(shape).items():
                    drawn[axis].add(size)
        return {
            axis: Limit(tuple(sorted(sizes)), self._is_open(axis, max(sizes)))
            for axis, sizes in drawn.items()
            if axis not in (EFFORT, PROGRAMS) and len(sizes) > 1
        }

    @functools.cached_property
    def drawn(self) -> list[str]:
        """The other sizes follow from these."""
        return [axis for axis in self.of if self.op.sizes.get(axis, ()) is not None]

    def _is_open(self, axis: str, usual: int) -> bool:
        if any(argument.name == axis for argument in self.op.arguments):
            return False
        return usual >= _OPEN_FROM or self.is_a_guess(axis)

    def is_a_guess(self, axis: str) -> bool:
        """Whether the description leaves it unsaid how long this axis gets."""
        return not self.op.bundled and axis.partition("[")[0] not in self.op.sizes

    def fitted(self, axis: str, size: int, upwards: bool) -> int | None:
        """The nearest size in that direction that can be tried, or None."""
        limit, allowed = self.of[axis], self.contract.sizes.get(axis.partition("[")[0])
        allowed = limit.sizes if len(limit.sizes) <= _FEW else allowed
        size = size + -size % limit.step if upwards else size - size % limit.step
        if allowed and size not in allowed:
            place = bisect_right(allowed, size) - (not upwards)
            size = allowed[place] if 0 <= place < len(allowed) else 0
        fits = size <= limit.usual or (limit.is_open and size <= self._longest(axis))
        return size if size > 0 and fits else None

    def _longest(self, axis: str) -> int:
        if axis not in self._measured:
            self._measured[axis] = self._measure(axis)
        return self._measured[axis]

    def _measure(self, axis: str) -> int:
        """A reference may be quadratic in an axis, or loop over it. Only `cost` would say so."""
        if self.op.cost or self.op.bundled:
            return _LONGEST
        try:
            sizes, works = zip(*(self._work_at(axis, n) for n in (32, 64, 96)), strict=True)
        except Exception:  # it has no reference, or one that takes no such input
            return 0
        if len(set(sizes)) < len(sizes):
            return 0
        work = np.polynomial.Polynomial.fit(sizes, works, 2)
        lengths = (_LONGEST >> halvings for halvings in range(12))
        return next((length for length in lengths if abs(work(length)) <= _MOST_WORK), 0)

    def _work_at(self, axis: str, size: int) -> tuple[int, int]:
        op, contract = self.op, self.contract
        assert op.reference
        given = {name: contract.nearest(name, max(one.step, 2)) for name, one in self.of.items()}
        given[axis] = contract.nearest(axis, size * self.of[axis].step)
        shape = draw_with(op, contract, generator("work"), given)
        args = make(op, contract, shape, "work", not op.inputs, torch.device("cpu"))
        positional, keywords = as_call(op.arguments, args)
        with _Counting() as counted:
            op.reference(*positional, **keywords)
        return shape[axis], counted.elements + _CALL * counted.calls


class _Counting(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls = self.elements = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.calls, self.elements = self.calls + 1, self.elements + result.numel()
        if func is torch.nn.functional.scaled_dot_product_attention:  # which hides its scores
            self.elements += args[0][..., 0].numel() * args[1].shape[-2]
        return result
