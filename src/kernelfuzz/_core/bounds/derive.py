"""Runs a reference once, and gives the range of right answers for all that it returns or writes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from kernelfuzz._core.bounds.allowances import Allowances
from kernelfuzz._core.bounds.bound import Bound
from kernelfuzz._core.bounds.modes import tracing
from kernelfuzz._core.bounds.tracer import Tracer
from kernelfuzz._core.errors import one_line

__all__ = ["Allowances", "Bound", "Derivation", "ReferenceRaised", "derive"]


class ReferenceRaised(Exception):
    """The reference refused its arguments, as it would untraced. The cause is its exception."""


@dataclass(frozen=True)
class Derivation:
    returned: Any  # what the reference returned, with a Bound for each tensor
    updated: dict[int | str, Bound]  # the arguments that it wrote, by position or keyword
    doubt: str | None = None  # why nothing is judged, if its control flow could go either way


def _for_tensors(change: Callable[[Tensor], Any], tree: Any) -> Any:
    """The usual cases go round torch's pytrees, which take as long as a rule."""
    if type(tree) is tuple:
        return tuple(_for_tensors(change, each) for each in tree)
    return change(tree) if isinstance(tree, Tensor) else tree_map_only(Tensor, change, tree)


@torch.no_grad()
def derive(
    reference: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    allowances: Allowances = Allowances(),  # noqa: B008 (it is frozen)
) -> Derivation:
    """Raises ReferenceRaised if the reference raises, and SetupError if a step has no rule."""
    tracer = Tracer(allowances)
    copies: dict[int, Tensor] = {}

    def copy(tensor: Tensor) -> Tensor:
        if id(tensor) not in copies:
            copies[id(tensor)] = tensor.clone()
            tracer.operands.inspect(copies[id(tensor)])
            tracer.writes.watch(copies[id(tensor)])
        return copies[id(tensor)]

    args = _for_tensors(copy, args)
    kwargs = {name: _for_tensors(copy, each) for name, each in kwargs.items()}
    try:
        with tracing(tracer):
            returned = reference(*args, **kwargs)
    except Exception as error:
        if tracer.failure is None:
            raise ReferenceRaised(one_line(error)) from error
    if tracer.failure is not None:  # even if the reference caught it
        raise tracer.failure
    given: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
    updated = {
        key: tracer.bound(each, written)
        for key, each in given
        if isinstance(each, Tensor) and (written := tracer.writes.of(each)) is not None
    }
    return Derivation(_for_tensors(tracer.bound, returned), updated, tracer.doubt)
