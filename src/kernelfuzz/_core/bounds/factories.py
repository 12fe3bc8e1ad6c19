"""The balls of new tensors."""

import math

import torch
from torch import Tensor

from kernelfuzz._core.bounds.ball import Ball
from kernelfuzz._core.bounds.calls import Call
from kernelfuzz._core.bounds.casts import cast
from kernelfuzz._core.bounds.rounding import STEP, Step, rounded
from kernelfuzz._core.bounds.shadows import exact

_EMPTY = {
    "empty",
    "empty_like",
    "empty_strided",
    "empty_permuted",
    "new_empty",
    "new_empty_strided",
}
_EXACT = {"zeros", "zeros_like", "new_zeros", "zero", "ones", "ones_like", "new_ones", "eye"}
_FILLED = {"full", "full_like", "new_full", "scalar_tensor", "fill"}
FACTORIES = _EMPTY | _EXACT | _FILLED | {"arange"}


def made(step: Step, call: Call, tensor: Tensor) -> Ball | None:
    if call.name in _EMPTY:
        # Zeroed, so that the reference does the same on every run.
        value = exact(tensor.zero_()).value
        radius = torch.full_like(value, math.nan)
        return Ball(value, radius * (1 + 1j) if tensor.is_complex() else radius)
    if call.name in _EXACT or not tensor.is_floating_point():
        return None
    if call.name in _FILLED:
        return step.ball(call.args[-1])
    ball = Ball(call.func(*call.args, **call.kwargs | {"dtype": torch.float64}))
    if ball.integers:
        return cast(step, ball)
    return rounded(step, ball, slack=ball.value.abs().max() * STEP)  # start + i·step may cancel
