"""Operators that only move data, which move the value and the radius alike."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernelfuzz._core.bounds.ball import Ball, monotone
from kernelfuzz._core.bounds.calls import Call, rounds, tensors
from kernelfuzz._core.bounds.rounding import STEP, Step, rounded
from kernelfuzz._core.bounds.shadows import Shadows

# The arguments that hold data, by their names in aten's schemas. The others say where it goes.
DATA = frozenset({"self", "input", "tensors", "weight", "src", "source", "values", "value"})
GATHERS = frozenset({"index", "_unsafe_index", "gather", "index_select", "embedding"})
SCATTERS = frozenset({
    "index_put", "_index_put_impl", "_unsafe_index_put", "index_copy", "index_fill", "index_add",
    "scatter", "scatter_add", "scatter_reduce", "masked_scatter", "put",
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


def _reduction(call: Call) -> str | None:
    """How a scatter combines what lands on one element."""
    if call.name in ("index_add", "scatter_add") or call.arguments.get("accumulate"):
        return "sum"
    return call.arguments.get("reduce")


def is_exact(call: Call, shadows: Shadows) -> bool:
    if call.name not in MOVES or (_reduction(call) and rounds(call.inputs[0])):
        return False
    return all(map(shadows.is_exact, call.inputs))


def masks(call: Call) -> list[Tensor]:
    """The boolean indices, on which the number of elements that move depends."""
    places = [each for name, each in call.arguments.items() if name not in DATA]
    return [each for each in tensors(places) if each.dtype == torch.bool]


def moved(step: Step, call: Call, shadows: Shadows) -> Ball | None:
    if is_exact(call, shadows):
        return None

    def repeat(arguments: Arguments) -> Tensor:
        return call.func(**arguments)  # type: ignore[no-any-return]

    def read(_: str, data: Any) -> Any:
        return shadows.read(data, borrow=True) if isinstance(data, Tensor) else data

    def in_doubt(index: Any) -> Any:
        if isinstance(index, list | tuple):
            return [in_doubt(each) for each in index]
        sure = not isinstance(index, Tensor) or index.dtype == torch.bool or shadows.is_exact(index)
        return index if sure else shadows.read(index)

    arguments, reduction = with_data(call.arguments, read), _reduction(call)
    if reduction is None:
        ball = _copied(step, repeat, arguments)
    elif reduction == "sum":
        ball = _scatter_sum(step, repeat, arguments)
    elif reduction in ("amax", "amin"):
        ball = monotone(
            lambda into, source: repeat(arguments | {"self": into, "src": source}),
            arguments["self"],
            arguments["src"],
        )
    else:
        return NotImplemented  # type: ignore[no-any-return]
    places = {name: each for name, each in arguments.items() if name in ("index", "indices")}
    indices = [each for each in tensors(list(places.values())) if each.dtype != torch.bool]
    if all(map(shadows.is_exact, indices)):
        return ball
    doubted = arguments | {name: in_doubt(each) for name, each in places.items()}
    return ball.unknown_at(_misplaced(call.name, repeat, doubted))


def _copied(step: Step, call: Callable[[Arguments], Tensor], arguments: Arguments) -> Ball:
    def part(name: str) -> Arguments:
        def of(_: str, data: Any) -> Any:
            if isinstance(data, Ball):
                return getattr(data, name)
            return getattr(step.ball(data), name).item()  # a filler stays a Python number

        return with_data(arguments, of)

    return Ball(call(part("value")), call(part("spread")))


def _scatter_sum(step: Step, call: Callable[[Arguments], Tensor], arguments: Arguments) -> Ball:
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


def _misplaced(name: str, call: Callable[[Arguments], Tensor], arguments: Arguments) -> Tensor:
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
    if name in ("scatter", "scatter_add", "scatter_reduce"):
        lines = (index.spread != 0).any(dim, keepdim=True)
        shape[dim] = 1
        return lines if list(lines.shape) == shape else doubt
    return doubt
