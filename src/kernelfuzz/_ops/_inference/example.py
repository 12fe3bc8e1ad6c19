"""An example call, and calls like it in other sizes."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from kernelfuzz._core.callbacks import Callback, name_of, parameters
from kernelfuzz._core.case import Args, bits, dtype_name, tensors
from kernelfuzz._core.errors import SetupError
from kernelfuzz._ops.arguments import RESERVED

# A verdict asks for these by name, as it does for an argument.
_TAKEN = (*RESERVED, "args", "contract", "outputs", "shared_input")
STORABLE = (int, float, bool, str, torch.dtype)  # in a case file


@dataclass(frozen=True, eq=False)
class Example:
    args: Args  # by name; tensors are packed copies, on the CPU
    keywords: frozenset[str]  # the arguments that are passed by name
    device: torch.device  # where the reference is known to work
    # Of each further example: its scalars, and None for the tensors that it leaves out.
    others: Sequence[Args] = ()

    @property
    def calls(self) -> list[Args]:
        """The first example, and then the same tensors with the options of each other one."""
        return [self.args, *({**self.args, **other} for other in self.others)]

    def values_of(self, name: str) -> list[Any]:
        """The different ones that the examples give an argument."""
        values: list[Any] = []
        for value in (call[name] for call in self.calls):
            values += [value] * (not any(value is one or _same(value, one) for one in values))
        return values

    def call(self, function: Callback, args: Args) -> tuple[Any, Args]:
        """What it returns, and its arguments afterwards."""
        own = {**args, **{n: t.to(self.device, copy=True) for n, t in tensors(args).items()}}
        positional = [value for name, value in own.items() if name not in self.keywords]
        with torch.no_grad(), self.device:
            return function(*positional, **{name: own[name] for name in self.keywords}), own


def _same(one: object, other: object) -> bool:
    return type(one) is type(other) and type(one) in STORABLE and one == other


@contextmanager
def plain_torch() -> Iterator[None]:
    """Tests of kernels often set a default device, or run in inference mode."""
    with torch.inference_mode(False), torch.device("cpu"):
        yield


def example_of(reference: Callback, like: object) -> Example:
    """`like` is one call, or a list of calls that differ in their options."""
    first, *others = (_one(reference, call) for call in _calls_in(like))
    return replace(first, others=[_options(first, other) for other in others])


def _calls_in(like: object) -> Sequence[object]:
    """No single call looks like several, as none of its arguments may be a tuple of tensors."""
    if isinstance(like, list) and like and all(isinstance(call, tuple) for call in like):
        return like
    return [like]


def _options(first: Example, other: Example) -> Args:
    if list(other.args) != list(first.args) or other.keywords != first.keywords:
        raise SetupError(f"every example should pass {', '.join(first.args)}, in the same way")
    leading = next(iter(tensors(first.args)))
    for name, value in other.args.items():
        own = first.args[name]
        if value is None and name == leading:
            raise SetupError(f"no example may leave out the first tensor, {name}")
        if value is None and (torch.is_tensor(own) or own is None or type(own) in STORABLE):
            continue
        if torch.is_tensor(value) or torch.is_tensor(own):
            if _kind(value) != _kind(own):
                raise SetupError(
                    f"the first example should have every tensor, and the others the same one or "
                    f"None; but {name} is {_kind(own)} and then {_kind(value)}"
                )
        elif type(value) not in STORABLE and (value is not own and repr(value) != repr(own)):
            raise SetupError(f"a case cannot store {name}, so every example needs the same one")
    return {
        name: value
        for name, value in other.args.items()
        if value is None or type(value) in STORABLE
    }


def _kind(value: Any) -> str:
    return (
        f"{dtype_name(value.dtype)}{list(value.shape)}" if torch.is_tensor(value) else repr(value)
    )


def _one(reference: Callback, like: object) -> Example:
    positional, keywords = _as_call(like)
    names = _names(reference, len(positional))
    try:
        if parameters(reference):
            inspect.signature(reference).bind(*positional, **keywords)
    except TypeError as error:
        raise SetupError(f"the example does not fit {name_of(reference)}(): {error}") from error
    for name in (name for name in keywords if name in _TAKEN):
        raise SetupError(f"kernelfuzz uses the name {name} itself; pass that argument by position")
    given = dict(zip(names, positional, strict=True)) | dict(keywords)
    for name, value in given.items():
        if not torch.is_tensor(value) and any(map(torch.is_tensor, tree_leaves(value))):
            raise SetupError(f"{name} holds tensors; pass each as an argument of its own")
        if torch.is_tensor(value) and (value.is_complex() or value.layout != torch.strided):
            raise SetupError(f"{name} should be a dense, real tensor; try torch.view_as_real")
    if not tensors(given):
        raise SetupError("the example needs a tensor among its arguments")
    copies = {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors(given).items()
    }
    numbers = {name: value.item() for name, value in given.items() if isinstance(value, np.generic)}
    device = max((tensor.device for tensor in tensors(given).values()), key=lambda d: d.type)
    return Example(given | copies | numbers, frozenset(keywords), device)


def _as_call(like: object) -> tuple[Sequence[Any], Mapping[str, Any]]:
    match like:
        case torch.Tensor():
            return [like], {}
        case {"args": list() | tuple() as positional, **rest} if set(rest) <= {"kwargs"}:
            return positional, cast(Mapping[str, Any], rest.get("kwargs") or {})
        case Mapping():
            return [], like
        case [list() | tuple() as positional, Mapping() as keywords]:
            return positional, keywords
        case [*positional, Mapping() as keywords]:
            return positional, keywords
        case list() | tuple():
            return like, {}
    raise SetupError(f"like is {like!r:.40}, but should be the arguments of one call, as a tuple")


def _names(reference: Callback, count: int) -> list[str]:
    kinds = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    own = [name for name, one in parameters(reference).items() if one.kind in kinds]
    names = [*own, *(f"arg{number}" for number in range(len(own), count))][:count]
    return [f"{name}_" if name in _TAKEN else name for name in names]


def resized(tensor: torch.Tensor, shape: Sequence[int], seed: int = 0) -> torch.Tensor:
    """Its own values in another shape. Axes of one size change alike in all tensors, so that what
    belongs together stays so, such as the rows of a cos and a sin table."""
    if not tensor.numel():
        return torch.zeros(list(shape), dtype=tensor.dtype)
    raw = bits(tensor)
    for dim, (old, new) in enumerate(zip(tensor.shape, shape, strict=True)):
        if old != new:
            index = np.random.default_rng([seed, old, new]).integers(old, size=new)
            raw = raw.index_select(dim, torch.from_numpy(index))
    made = raw.view(tensor.dtype)
    if made.shape[-1:] != tensor.shape[-1:] and _sums_to_one(tensor):
        made = (made.double() / made.double().sum(-1, keepdim=True)).nan_to_num(0).to(made.dtype)
    return made


def _sums_to_one(tensor: torch.Tensor) -> bool:
    values = tensor.double()
    near = ((values.sum(-1) - 1).abs() < 1e-2).all()
    return tensor.is_floating_point() and bool(near and (values >= 0).all())
