"""Asks a reference which calls it takes, and what it does to them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kernelfuzz._core.callbacks import Callback, name_of
from kernelfuzz._core.case import Args, bits, tensors, wide
from kernelfuzz._core.errors import SetupError, one_line
from kernelfuzz._ops._inference.example import Example, resized

Place = tuple[str, int]  # a tensor and one of its axes
_WRITE_BY_INDEX = ("scatter", "index_put", "index_copy", "aten.copy_")  # the last, in a loop


class _Operators(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.names: set[str] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # as for the bounds: importing torch._dynamo would take seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.add(str(func))
        return func(*args, **(kwargs or {}))


@dataclass(frozen=True)
class Behaviour:
    """Of the reference on the example."""

    returned: Any
    updated: list[str]
    returns_its_updates: bool  # and nothing else
    writes_by_index: bool
    same_outputs: bool = True  # in number, shape and dtype, whatever its options


def _form(behaviour: Behaviour) -> list[object]:
    parts = tree_leaves(behaviour.returned)
    forms = [part if part is None else (part.shape, part.dtype) for part in parts]
    return [behaviour.returns_its_updates, *forms]


@dataclass(eq=False)
class Probe:
    reference: Callback
    example: Example
    # The integer tensors that point into axes, with the places whose sizes multiply to their limit.
    limits: dict[str, Sequence[Place]] = field(default_factory=dict)
    cumulative: set[str] = field(default_factory=set)

    def behaviour(self, fixed: Collection[str]) -> Behaviour:
        """Over all examples, each also with a flag negated, as one may make it work in place."""
        calls = self.example.calls
        flipped = [
            {**call, name: not value}
            for call in calls
            for name, value in call.items()
            if type(value) is bool and name not in fixed
        ]
        first, *others = map(self._behaviour, calls + [c for c in flipped if self.answer(c)])
        updated = {name for one in (first, *others) for name in one.updated}
        return Behaviour(
            first.returned,
            [name for name in self.example.args if name in updated],
            all(one.returns_its_updates for one in (first, *others)),
            any(one.writes_by_index for one in (first, *others)),
            all(_form(one) == _form(first) for one in others),
        )

    def _behaviour(self, before: Args) -> Behaviour:
        try:
            with _Operators() as operators:
                returned, after = self.example.call(self.reference, before)
        except Exception as error:
            message = f"{name_of(self.reference)}() raises {one_line(error)} on the example"
            raise SetupError(message) from error
        updated = [name for name, now in tensors(after).items() if _was_written(before[name], now)]
        parts = [leaf for leaf in tree_leaves(returned) if leaf is not None]
        if not (parts or updated) or not all(map(torch.is_tensor, parts)):
            raise SetupError(f"{name_of(self.reference)}() should return tensors, or update some")
        aliases = all(any(part is after[name] for name in updated) for part in parts)
        by_index = any(word in name for name in operators.names for word in _WRITE_BY_INDEX)
        return Behaviour(returned, updated, aliases, by_index)

    def answer(self, args: Args) -> list[torch.Tensor] | None:
        """All that it returns, and then its tensors afterwards; or None if it refuses the call."""
        if self.example.device.type != "cpu" and not self._is_safe(args):
            return None
        try:
            returned, after = self.example.call(self.reference, args)
        except Exception:
            return None
        parts = [leaf for leaf in tree_leaves(returned) if torch.is_tensor(leaf)]
        return [wide(part.cpu()) for part in (*parts, *tensors(after).values())]

    def _is_safe(self, args: Args) -> bool:
        """A GPU does not survive an index out of range, so the CPU gets the first try."""
        try:
            replace(self.example, device=torch.device("cpu")).call(self.reference, args)
        except Exception as error:
            return "device" in str(error) and not self.limits
        return True

    def in_sizes(self, sizes: Mapping[Place, int], integers: Mapping[str, int]) -> Args:
        """The example with other sizes in some places, and its indices still in range."""
        args = {**self.example.args, **integers}
        for name, tensor in tensors(self.example.args).items():
            shape = [sizes.get((name, dim), size) for dim, size in enumerate(tensor.shape)]
            args[name] = resized(tensor, shape)
        for name, places in self.limits.items():
            limit = int(torch.tensor([args[tensor].shape[dim] for tensor, dim in places]).prod())
            if name in self.cumulative:
                args[name] = torch.linspace(0, limit, len(args[name])).round().to(args[name].dtype)
            else:
                args[name] = args[name].clamp(max=limit - 1)
        return args


def _was_written(before: torch.Tensor, now: torch.Tensor) -> bool:
    """A write may leave the values as they were, and one through `.data` leaves the version."""
    return bool(now._version) or not bits(now).cpu().equal(bits(before))


def agree(one: Sequence[torch.Tensor], other: Sequence[torch.Tensor]) -> bool:
    """But for rounding."""
    return len(one) == len(other) and all(
        a.shape == b.shape and torch.allclose(a.double(), b.double(), 2e-2, 1e-3, equal_nan=True)
        for a, b in zip(one, other, strict=True)
    )
