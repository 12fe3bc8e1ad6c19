"""Recognises the few chains of steps whose bound is not the sum of their parts.

A ball's `origin` says how it was made. It is lost in any view but a whole one, and then the plain
rules apply.
"""

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernelfuzz._core.bounds.ball import Ball
from kernelfuzz._core.bounds.calls import Call
from kernelfuzz._core.bounds.rounding import UNIT, Step
from kernelfuzz._core.bounds.softmax import softmax
from kernelfuzz._core.bounds.sums import axes, cancellation

Peek = Callable[[Any], Ball | None]  # the stored ball of a tensor, if that is all of its storage

_LINKS = {"add", "sub", "rsub", "amax", "max", "exp", "sum", "div"}  # the steps of these chains
_VARIANCE_LINKS = _LINKS | {"mean", "mul", "pow"}


def may_correlate(step: Step, call: Call) -> bool:
    links = _VARIANCE_LINKS if step.allowances.one_pass_variance else _LINKS
    return call.name in links and step.dtype.is_floating_point


def correlate(step: Step, call: Call, peek: Peek, result: Ball) -> Ball:
    if result.radius is None:
        return result
    balls = [peek(each) for each in call.args[:2]]
    if step.allowances.one_pass_variance and (found := _variance(call, balls, result)):
        return found
    if found := _softmax(step, call, balls, result):
        return found
    if call.name in ("add", "sub", "rsub") and not call.kwargs:
        return _chain(step, call, balls, result)
    return result


def _made(ball: Ball, *origin: Any) -> Ball:
    return Ball(ball.value, ball.radius, ball.exact_so_far, origin)


def _origin(ball: Ball | None) -> tuple[Any, ...]:
    return ("",) if ball is None else ball.origin


def _reduces(reduced: Tensor, origin: tuple[Any, ...], whole: Ball | None) -> bool:
    """Whether `reduced` was made from `whole`, and lines up with it again."""
    _, source, dims = origin
    if whole is None or source() is not whole:
        return False
    kept = [1 if axis in dims else size for axis, size in enumerate(whole.value.shape)]
    return [1] * (len(kept) - reduced.dim()) + list(reduced.shape) == kept


def _softmax(step: Step, call: Call, balls: list[Ball | None], result: Ball) -> Ball | None:
    """exp(x - max x) / sum(exp(x - max x)), where the errors of x and of its maximum cancel."""
    x, other = balls[0], _origin(balls[-1])
    if x is None or x.value.shape != call.args[0].shape or call.args[0].dtype != step.dtype:
        return None
    form = step.precision
    match call.name, x.origin[0], other[0]:
        case ("amax" | "max", _, _) | ("sum", "weights", _):
            return _made(result, call.name[-3:], weakref.ref(x), axes(x, call.arguments.get("dim")))
        case "sub", _, "max" if not call.kwargs and _reduces(call.args[1], other, x):
            if form.unit:
                x = x.widened(result.magnitude().nan_to_num_(posinf=0.0).mul_(form.unit))
            return _made(result, "shifted", x, other[2])
        case "exp", "shifted", _:
            return _made(result, "weights", *x.origin[1:])
        case "div", "weights", "sum" if not call.kwargs and _reduces(call.args[1], other, x):
            _, scores, dims = x.origin
            if dims != other[2]:
                return None
            # Each weight is rounded, and so is their sum, which is at least 1.
            shares, count = softmax(step, scores, dims), x.value.numel() // call.args[1].numel()
            high = shares.high
            return shares.widened(high * (4 * form.unit + count * form.floor) + form.floor)
    return None


def _variance(call: Call, balls: list[Ball | None], result: Ball) -> Ball | None:
    """mean((x - mean x)²), which the term `one_pass_variance` lets a kernel compute otherwise."""
    first, last = _origin(balls[0]), _origin(balls[-1])
    if call.name == "sub" and last[0] == "mean":
        return _made(result, "centred", balls[-1])
    if call.name in ("pow", "mul") and first[0] == "centred":
        squared = balls[0] is balls[-1] or (
            type(call.args[1]) in (int, float) and call.args[1] == 2
        )
        return _made(result, "squares", first[1]) if squared else None
    if call.name != "mean":
        return None
    rows = result.value.numel()
    if first[0] == "squares" and first[1].value.numel() == rows:
        return cancellation(result, first[1], call.args[0].numel() // rows)
    return _made(result, "mean")


def _chain(step: Step, call: Call, balls: list[Ball | None], result: Ball) -> Ball:
    """a + b + c + ..., written step by step, may be added in any order as a sum may.

    Of n terms whose magnitudes add up to T, each of the n - 2 partial sums is at most T. This step
    adds what the steps before it have not yet been charged of that.
    """
    parts: list[tuple[Any, ...]] = []  # for each operand: what adds up to its T, and its n
    for operand, ball in zip(call.args, balls, strict=False):
        if ball and ball.origin[0] == "terms" and ball.value.shape == operand.shape:
            parts.append(ball.origin[1:])
        elif ball and ball.value.shape == operand.shape:
            parts.append(([ball.value], 1))
        else:
            parts.append(([operand.clone() if isinstance(operand, Tensor) else operand], 1))
    count = parts[0][1] + parts[1][1]
    if count == 2:  # most chains end here, so the magnitudes are left until they are needed
        return _made(result, "terms", parts[0][0] + parts[1][0], count)
    sizes = [(sum(map(_size, terms)), own) for terms, own in parts]
    first, second = (size * (count - max(own, 2)) for size, own in sizes)
    # An infinite term leaves nothing to round.
    owed = torch.nan_to_num((first + second).double(), 0.0, 0.0).mul_(step.precision.unit + UNIT)
    exact_so_far = result.exact_so_far and bool((owed <= 1).all())
    result = dataclasses.replace(result.widened(owed), exact_so_far=exact_so_far)
    return _made(result, "terms", [sizes[0][0] + sizes[1][0]], count)


def _size(term: Tensor | float) -> Any:
    return abs(term.float() if isinstance(term, Tensor) else term)
