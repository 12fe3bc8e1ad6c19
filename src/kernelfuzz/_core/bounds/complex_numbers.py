"""Rules for complex tensors, which RoPE uses. Each part has a radius of its own."""

import torch

from kernelfuzz._core.bounds.arithmetic import add, mul, sub
from kernelfuzz._core.bounds.ball import Ball
from kernelfuzz._core.bounds.functions import cos, sin
from kernelfuzz._core.bounds.rounding import Step
from kernelfuzz._core.bounds.rules import Rule


def _parts(step: Step, z: Ball | complex) -> tuple[Ball, Ball]:
    if not isinstance(z, Ball):
        return step.ball(z.real), step.ball(z.imag)
    if not z.value.is_complex():
        return z, step.ball(0.0)
    return z.moved(torch.real), z.moved(torch.imag)


def _join(step: Step, real: Ball, imaginary: Ball) -> Ball:
    return Ball(
        torch.complex(real.value, imaginary.value), torch.complex(real.spread, imaginary.spread)
    )


def _mul(step: Step, left: Ball, right: Ball) -> Ball:
    (a, b), (c, d) = _parts(step, left), _parts(step, right)
    real = sub(step, mul(step, a, c), mul(step, b, d))
    return _join(step, real, add(step, mul(step, a, d), mul(step, b, c)))


def _add(step: Step, left: Ball, right: Ball, alpha: float = 1) -> Ball:
    (a, b), (c, d) = _parts(step, left), _parts(step, right)
    return _join(step, add(step, a, c, alpha), add(step, b, d, alpha))


def _sub(step: Step, left: Ball, right: Ball, alpha: float = 1) -> Ball:
    return _add(step, left, right, -alpha)


def _polar(step: Step, length: Ball, angle: Ball) -> Ball:
    return _join(step, mul(step, length, cos(step, angle)), mul(step, length, sin(step, angle)))


COMPLEX_RULES: dict[str, Rule] = {
    "complex": Rule(_join),
    "mul": Rule(_mul),
    "add": Rule(_add),
    "sub": Rule(_sub),
    "polar": Rule(_polar),
}
