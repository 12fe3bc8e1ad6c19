"""Rules for +, -, × and ÷."""

import math

import torch
from torch import Tensor

from kernelfuzz._core.bounds.ball import (
    NOT_NEGATIVE,
    Ball,
    around,
    between,
    both_integers,
    largest,
    monotone,
)
from kernelfuzz._core.bounds.fusion import fused
from kernelfuzz._core.bounds.rounding import STEP, TINY, Step, certain_infinity, counted, rounded
from kernelfuzz._core.bounds.rules import rule

Operand = Ball | float


@rule("neg", elementwise=True, selects=True)
def neg(step: Step, x: Ball) -> Ball:
    return Ball(-x.value, x.radius, x.exact_so_far)


@rule("abs", elementwise=True, selects=True)
def absolute(step: Step, x: Ball) -> Ball:
    if x.radius is None or x.exact_so_far:
        return Ball(x.value.abs(), x.radius, x.exact_so_far)
    return _absolute(x)


@fused
def _absolute(x: Ball) -> Ball:
    return between(*_magnitudes(x))


def _magnitudes(x: Ball) -> tuple[Tensor, Tensor]:
    size = x.value.abs()
    return (size - x.spread).clamp_(min=0), size.add_(x.spread)


@rule("add", elementwise=True)
def add(step: Step, a: Operand, b: Operand, alpha: float = 1) -> Ball:
    """The radii add up. The fp32 error is charged on |a| + |b|, not on a sum that may cancel.

    That lets a kernel regroup a few terms, or multiply a bracket out, as in x·r - mean·r.
    """
    a, b = step.ball(a), step.ball(b)
    if abs(alpha) != 1:
        b, alpha = mul(step.inner, b, step.ball(alpha)), 1
    result = _sum(step, a, b, float(alpha))
    return counted(step, result, _terms(a, b)) if both_integers(a, b) else result


def _terms(a: Ball, b: Ball) -> Tensor:
    return a.value.abs() + b.value.abs()


@fused
def _sum(step: Step, a: Ball, b: Ball, sign: float) -> Ball:
    value = a.value.add(b.value, alpha=sign)
    radius = a.radius if b.radius is None else b.radius if a.radius is None else a.radius + b.radius
    return rounded(
        step,
        Ball(value, None if radius is None else radius.expand_as(value)),
        slack=_terms(a, b).mul_(STEP),
        infinite=lambda: value.isinf() if radius is None else radius < math.inf,
    )


@rule("sub", elementwise=True)
def sub(step: Step, a: Operand, b: Operand, alpha: float = 1) -> Ball:
    return add(step, a, b, -alpha)


@rule("rsub", elementwise=True)
def rsub(step: Step, a: Operand, b: Operand, alpha: float = 1) -> Ball:
    return add(step, b, a, -alpha)


def _signed(x: Ball) -> Tensor:
    return x.value.abs() > x.spread


@rule("mul", elementwise=True)
def mul(step: Step, a: Operand, b: Operand) -> Ball:
    """(a ± r)(b ± s) lies within r(|b| + s) + |a|s of ab."""
    a, b = step.ball(a), step.ball(b)
    if a is b:
        return square(step, a)
    exact = b.powers_of_two or a.powers_of_two
    result = _product(step, a, b, exact)
    if exact and a.radius is None and b.radius is None:
        result = result.trimmed()
    return counted(step, result, result.value.abs()) if both_integers(a, b) else result


@fused
def _product(step: Step, a: Ball, b: Ball, exact: bool) -> Ball:
    radius = None if a.radius is None else a.radius * b.magnitude()
    if b.radius is not None:
        size = a.value.abs()
        radius = size * b.radius if radius is None else radius.addcmul_(size, b.radius)
    image = Ball(a.value * b.value, radius)
    return rounded(step, image, exact=exact, infinite=lambda: _signed(a) & _signed(b))


def square(step: Step, x: Ball) -> Ball:
    """Both factors have the same error, so the result is never negative."""
    result = _square(step, x)
    result.origin = NOT_NEGATIVE
    return counted(step, result, result.value) if x.radius is None and x.integers else result


@fused
def _square(step: Step, x: Ball) -> Ball:
    if x.radius is None:
        image = Ball(x.value.square())
    else:
        image = around(*(each.square_() for each in _magnitudes(x)))
    return rounded(step, image, infinite=lambda: certain_infinity(x))


@rule("div", elementwise=True)
def div(step: Step, a: Operand, b: Operand, rounding_mode: str | None = None) -> Ball:
    """(a ± r)/(b ± s) lies within (r + |a/b|s)/(|b| - s) of a/b, if the divisor cannot be 0.

    A kernel may multiply by an approximate reciprocal, which takes two steps. The reciprocal of
    a divisor above 2^126 is subnormal, so it may be flushed.
    """
    a, b = step.ball(a), step.ball(b)
    if rounding_mode is not None:
        whole = torch.floor if rounding_mode == "floor" else torch.trunc
        if step.dtype.is_floating_point:
            result = monotone(whole, div(step, a, b))
            return rounded(step, result, exact=largest(result.magnitude()) <= 256).trimmed()
        ends = whole(a.low / b.value), whole(a.high / b.value)
        result = around(*ends)
        return result if b.radius is None else result.unknown_at(b.radius != 0)
    result = quotient(step, a, b, b.powers_of_two)
    return result.trimmed() if b.powers_of_two and a.radius is None else result


@fused
def quotient(step: Step, a: Ball, b: Ball, exact: bool) -> Ball:
    value, radius, least = a.value / b.value, a.radius, b.value.abs()
    flushes = not largest(least) < 0.5 / TINY
    if b.radius is not None:
        radius = value.abs().mul_(b.radius)
        radius = radius if a.radius is None else radius.add_(a.radius)
        least.sub_(b.radius).clamp_(min=0)
    return rounded(
        step,
        Ball(value, None if radius is None else radius / least),
        2 * STEP,
        slack=torch.where(b.magnitude() < 1 / TINY, 0, value.abs()) if flushes else None,
        exact=exact,
        infinite=lambda: certain_infinity(a) & _signed(b),
    )


@rule("reciprocal", elementwise=True)
def reciprocal(step: Step, x: Ball) -> Ball:
    return div(step, 1.0, x)


@rule("floor_divide", elementwise=True)
def floor_divide(step: Step, a: Operand, b: Operand) -> Ball:
    return div(step, a, b, "floor")


@rule("remainder", elementwise=True)
def remainder(step: Step, a: Operand, b: Operand, mode: str = "floor") -> Ball:
    return sub(step, a, mul(step.inner, div(step.inner, a, b, mode), b))


@rule("fmod", elementwise=True)
def fmod(step: Step, a: Operand, b: Operand) -> Ball:
    return remainder(step, a, b, "trunc")


@rule("prod")
def prod(step: Step, x: Ball, dim: int | None = None, keepdim: bool = False, **_: object) -> Ball:
    """n - 1 roundings. Some order may overflow or underflow if the large or small factors do."""

    def product(factors: Tensor) -> Tensor:
        return factors.prod() if dim is None else factors.prod(dim, keepdim)

    value, size = product(x.value), x.magnitude()
    count = x.value.numel() // max(value.numel(), 1)
    large = product(size.clamp(min=1))
    flushed = torch.where(product(size.clamp(max=1)) < 2 * TINY, product(size), 0)
    image = Ball(value, (product(size) - value.abs()).abs_())
    result = rounded(step, image, math.expm1(count * STEP), slack=flushed)
    return result.unknown_at(~(large < step.inner.precision.limit))
