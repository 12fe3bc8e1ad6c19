"""Operators that only move data, which move the value and the radius alike."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernelfuzz._core.bounds.ball import Ball
from kernelfuzz._core.bounds.rounding import STEP, Step, rounded

# The arguments that hold data, by their names in aten's schemas. The others say where it goes.
DATA = frozenset({"self", "input", "tensors", "weight", "src", "source", "values", "value"})
GATHERS = frozenset({"index", "_unsafe_index", "gather", "index_select", "embedding"})
SCATTERS = frozenset({
    "index_put", "_index_put_impl", "_unsafe_index_put", "index_copy", "index_fill", "index_add",
    "scatter", "scatter_add", "masked_scatter", "put",
})  # fmt: skip
MOVES = GATHERS | SCATTERS | {
    "cat", "stack", "repeat", "flip", "roll", "tril", "triu", "constant_pad_nd", "im2col",
    "reflection_pad1d", "replication_pad1d", "masked_select", "take", "diag_embed",
    "slice_scatter", "select_scatter", "diagonal_scatter", "pixel_shuffle", "pixel_unshuffle",
}  # fmt: skip

Arguments = dict[str, Any]


def with_data(arguments: Arguments, change: Callable[[str, Any], Any]) -> Arguments:
    def changed(name: str, data: Any) -> Any:
        if isinstance(data, list | tuple):
            return [change(name, each) for each in data]
        return change(name, data)

    return {name: changed(name, each) if name in DATA else each for name, each in arguments.items()}


def adds(name: str, arguments: Arguments) -> bool:
    return name in ("index_add", "scatter_add") or bool(arguments.get("accumulate"))


def move(step: Step, call: Callable[[Arguments], Tensor], arguments: Arguments) -> Ball:
    """`arguments` has a Ball for each tensor of data. A Python number, such as a filler, stays."""

    def part(name: str) -> Arguments:
        def of(_: str, data: Any) -> Any:
            return getattr(data if isinstance(data, Ball) else step.ball(data), name)

        def as_given(key: str, data: Any) -> Any:
            return of(key, data) if isinstance(data, Ball) else of(key, data).item()

        return with_data(arguments, as_given)

    return Ball(call(part("value")), call(part("spread")))


def scatter_sum(step: Step, call: Callable[[Arguments], Tensor], arguments: Arguments) -> Ball:
    """Terms arrive in any order, and atomics round each partial sum to the tensor's dtype."""

    def summed(part: Callable[[Ball], Tensor], alpha: Callable[[float], float] = abs) -> Tensor:
        scale = {"alpha": alpha(arguments["alpha"])} if "alpha" in arguments else {}
        return call(with_data(arguments, lambda _, ball: part(ball)) | scale)

    value, radius = summed(lambda ball: ball.value, float), summed(lambda ball: ball.spread)
    if not step.dtype.is_floating_point:
        return rounded(step, Ball(value, radius))
    additions = summed(lambda ball: torch.ones_like(ball.value), lambda _: 1) - 1
    form, size = step.precision, summed(Ball.magnitude)
    error = (size * (form.unit + STEP) + size.clamp(max=form.floor)).mul_(additions)
    if arguments.get("alpha", 1) != 1:
        error *= 3  # the factor and each product are rounded too
    error.masked_fill_(~(size + error < form.limit), math.nan)
    return Ball(value, radius + error.where(additions > 0, 0))


def misplaced(name: str, call: Callable[[Arguments], Tensor], arguments: Arguments) -> Tensor:
    """Which elements of the result depend on an index that is in doubt, given as a Ball."""
    key = "indices" if "indices" in arguments else "index"
    index = arguments[key]
    if name == "embedding":
        return torch.unsqueeze(index.spread != 0, -1)
    if name == "gather":
        return index.spread != 0  # type: ignore[no-any-return]
    shape, dim = list(arguments["self"].value.shape), arguments.get("dim", 0)
    if name == "index_select":
        shape = [1] * len(shape)
        shape[dim] = -1
        return (index.spread != 0).reshape(shape)  # type: ignore[no-any-return]
    if name in GATHERS:
        # Index a tensor of positions with 0, then with 1 where in doubt, and see what differs.
        places = torch.arange(math.prod(shape), device=arguments["self"].value.device).view(shape)

        if 1 in (shape[axis] for axis, each in enumerate(index) if isinstance(each, Ball)):
            return torch.ones((), dtype=torch.bool, device=places.device)

        def end(each: Any) -> Any:
            return (each.spread != 0).long() if isinstance(each, Ball) else each

        def start(each: Any) -> Any:
            return torch.zeros_like(each.value).long() if isinstance(each, Ball) else each

        first, second = (
            call({"self": places, key: [pick(each) for each in index]}) for pick in (start, end)
        )
        return first != second
    doubt = torch.ones((), dtype=torch.bool, device=arguments["self"].value.device)
    if name in ("scatter", "scatter_add"):
        lines = (index.spread != 0).any(dim, keepdim=True)
        shape[dim] = 1
        return lines if list(lines.shape) == shape else doubt
    return doubt
