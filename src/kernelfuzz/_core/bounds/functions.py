"""Rules for exp, log, roots, sines and activations.

The errors are those that the CUDA C Programming Guide gives for the fast intrinsics, rounded up
to whole steps of 2 ulps. Triton's functions compile to the same instructions, or to better ones.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from kernelfuzz._core.bounds.arithmetic import Operand, add, div, mul, neg, square
from kernelfuzz._core.bounds.ball import Ball, image_of
from kernelfuzz._core.bounds.casts import narrowed
from kernelfuzz._core.bounds.fusion import fused
from kernelfuzz._core.bounds.rounding import STEP, Step, certain_infinity, rounded
from kernelfuzz._core.bounds.rules import rule


def _with_absolute_error(image: Ball, error: float) -> Ball:
    radius = torch.full_like(image.value, error) if image.radius is None else image.radius + error
    return Ball(image.value, radius)


def _exponent_error(x: Ball, image: Ball) -> Tensor:
    """exp(x) is computed as exp2(x·log2 e), and the product's error is relative in the result.

    Beyond 200 the result has overflowed or underflowed, so the cap only keeps infinities out.
    """
    return x.magnitude().clamp_(max=200).mul_(image.high).mul_(STEP)


@rule("exp", elementwise=True)
@fused
def exp(step: Step, x: Ball) -> Ball:
    image = image_of(torch.exp, x)
    slack = _exponent_error(x, image)
    return rounded(step, image, 2 * STEP, slack=slack, infinite=lambda: certain_infinity(x))


@rule("exp2", elementwise=True)
def exp2(step: Step, x: Ball) -> Ball:
    """Exact for whole numbers, from which the scales of MX formats are made."""
    x = x.settled()
    image = image_of(torch.exp2, x)
    whole = (x.spread == 0) & (x.value.frac() == 0)
    inexact = rounded(step, image, 2 * STEP, slack=_exponent_error(x, image))
    exact = rounded(step, image, exact=True)
    if whole.all():
        return exact.trimmed()
    return Ball(image.value, torch.where(whole, exact.spread, inexact.spread))


@rule("expm1", elementwise=True)
def expm1(step: Step, x: Ball) -> Ball:
    return add(step, exp(step.inner, x), -1.0)


def _hyperbolic(sign: int, step: Step, x: Ball) -> Ball:
    inner = step.inner
    return narrowed(
        step, mul(inner, add(inner, exp(inner, x), exp(inner, neg(inner, x)), sign), 0.5)
    )


rule("sinh", elementwise=True)(partial(_hyperbolic, -1))
rule("cosh", elementwise=True)(partial(_hyperbolic, 1))


@fused
def _logarithm(function: Callable[[Tensor], Tensor], step: Step, x: Ball) -> Ball:
    """Near 1 the fast logarithm's error is absolute, 2^-21.4. That also covers log(1 + x)."""
    image = _with_absolute_error(image_of(function, x), 2 * STEP)
    return rounded(step, image, 2 * STEP, infinite=lambda: x.spread == 0)


log = partial(_logarithm, torch.log)
for _name in ("log", "log2", "log10", "log1p"):
    rule(_name, elementwise=True)(partial(_logarithm, getattr(torch, _name)))


@rule("sqrt", elementwise=True)
@fused
def sqrt(step: Step, x: Ball) -> Ball:
    return rounded(step, image_of(torch.sqrt, x), 2 * STEP, infinite=lambda: certain_infinity(x))


@rule("rsqrt", elementwise=True)
@fused
def rsqrt(step: Step, x: Ball) -> Ball:
    """A root and a division, each of which torch may round to the step's dtype."""
    return rounded(step, image_of(torch.rsqrt, x), 3 * STEP + step.precision.unit)


@rule("pow", elementwise=True)
def power(step: Step, base: Operand, exponent: Operand) -> Ball:
    """Small whole powers are products. The rest may be computed as exp(exponent·log base)."""
    inner = step.inner
    if isinstance(exponent, Ball):
        if base == 2:
            return exp2(step, exponent)
    elif isinstance(base, Ball):
        if exponent == 0:
            return step.ball(1.0)
        if exponent in (0.5, -0.5):
            return sqrt(step, base) if exponent > 0 else rsqrt(step, base)
        if exponent == 2:
            return square(step, base)
        if exponent in range(1, 9):
            rest = power(step, base, exponent - 1) if exponent > 1 else 1.0
            return mul(step, base, rest)
        if exponent in range(-8, 0):
            return div(step, 1.0, power(step, base, -exponent))
    if not step.dtype.is_floating_point:
        return NotImplemented  # type: ignore[no-any-return]
    logarithm = mul(inner, log(inner, step.ball(base)), step.ball(exponent))
    return exp(step, logarithm)


@fused
def _wave(function: Callable[[Tensor], Tensor], step: Step, x: Ball) -> Ball:
    """The slope is at most 1. The fast versions err by 2^-21.2, and round x/2π before that."""
    radius = x.magnitude().add_(2).mul_(STEP).add_(x.spread).clamp_(max=2)
    return rounded(step, Ball(function(x.value), radius))


sin = rule("sin", elementwise=True)(partial(_wave, torch.sin))
cos = rule("cos", elementwise=True)(partial(_wave, torch.cos))


@rule("tan", elementwise=True)
def tan(step: Step, x: Ball) -> Ball:
    return div(step, sin(step.inner, x), cos(step.inner, x))


def _tanh_error(step: Step) -> float:
    bits = step.allowances.tanh_bits
    return 0.0 if bits is None else 2.0**-bits


@rule("tanh", elementwise=True)
@fused
def tanh(step: Step, x: Ball) -> Ball:
    """As 2·sigmoid(2x) - 1 or (e^2x - 1)/(e^2x + 1), its error near 0 is absolute."""
    image = image_of(torch.tanh, x)
    return rounded(step, _with_absolute_error(image, 4 * STEP + _tanh_error(step)))


@fused
def _polynomial(function: Callable[[Tensor], Tensor], step: Step, x: Ball) -> Ball:
    """The usual polynomials have an absolute error of a few ulps of 1."""
    return rounded(step, _with_absolute_error(image_of(function, x), 4 * STEP))


erf = partial(_polynomial, torch.erf)
for _name in ("erf", "erfc", "atan", "asin", "acos", "asinh", "atanh"):
    rule(_name, elementwise=True)(partial(_polynomial, getattr(torch, _name)))


@rule("sigmoid", elementwise=True)
@fused
def sigmoid(step: Step, x: Ball) -> Ball:
    """1/(1 + exp(-x)): exp's error, which counts where x is negative, a sum and a division."""
    image = image_of(torch.sigmoid, x)
    slack = x.low.clamp(-200, 0).mul_(image.high).mul_(-STEP)
    if step.allowances.tanh_bits is not None:
        slack.add_(_tanh_error(step) / 2)  # as (1 + tanh(x/2))/2
    return rounded(step, image, 4 * STEP, slack=slack)


@rule("silu", elementwise=True)
def silu(step: Step, x: Ball) -> Ball:
    return narrowed(step, mul(step.inner, x, sigmoid(step.inner, x)))


@rule("gelu", elementwise=True)
def gelu(step: Step, x: Ball, approximate: str = "none") -> Ball:
    """Written as kernels write it, so the bound has the cancellation of 1 + erf for x < 0."""
    inner = step.inner
    if approximate == "tanh":
        cubic = add(inner, x, mul(inner, power(inner, x, 3), 0.044715))
        curve = tanh(inner, mul(inner, cubic, math.sqrt(2 / math.pi)))
    else:
        curve = erf(inner, mul(inner, x, math.sqrt(0.5)))
    return narrowed(step, mul(inner, mul(inner, x, 0.5), add(inner, curve, 1.0)))
