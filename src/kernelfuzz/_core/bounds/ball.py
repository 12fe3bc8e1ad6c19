"""Intervals kept as a midpoint and a radius, which is known as ball arithmetic."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

_MANTISSA = 2**52 - 1
NOT_NEGATIVE = ("not negative",)  # the origin of a square


@dataclass(eq=False)
class Ball:
    """Every right evaluation lies within `radius` of `value`. Both are float64, and never change.

    A radius of None is 0 everywhere. A radius of NaN means that nothing is known of an element,
    and spreads through later steps by itself. A value that is not finite has a radius of 0 or NaN.
    """

    value: Tensor
    radius: Tensor | None = None
    # Sums and products of small integers are exact in any order. They keep a radius all the same,
    # since a kernel may move a later factor inside them, as in (q * scale) @ k.
    exact_so_far: bool = False
    origin: tuple[Any, ...] = ("",)  # how it was made, where a later step has a use for that

    @property
    def low(self) -> Tensor:
        return self.value if self.radius is None else self.value - self.radius

    @property
    def high(self) -> Tensor:
        return self.value if self.radius is None else self.value + self.radius

    @property
    def spread(self) -> Tensor:
        return torch.zeros_like(self.value) if self.radius is None else self.radius

    def magnitude(self) -> Tensor:
        """A new tensor that holds the largest absolute value of each element."""
        size = self.value.abs()
        return size if self.radius is None else size.add_(self.radius)

    def settled(self) -> "Ball":
        """The ball as seen by a step that no factor can be moved across, such as a comparison."""
        return Ball(self.value) if self.exact_so_far else self

    def moved(self, move: Callable[[Tensor], Tensor]) -> "Ball":
        value = move(self.value)
        return Ball(value, None if self.radius is None else move(self.radius), self.exact_so_far)

    def widened(self, extra: Tensor) -> "Ball":
        return Ball(self.value, extra if self.radius is None else self.radius + extra)

    def unknown_at(self, mask: Tensor) -> "Ball":
        return Ball(self.value, torch.where(mask, math.nan, self.spread))

    def trimmed(self) -> "Ball":
        """Drops a radius that is 0 everywhere, so that later steps see an exact operand."""
        return Ball(self.value) if self.radius is not None and largest(self.radius) == 0 else self

    def unknown_if_nan(self) -> "Ball":
        if self.radius is not None or not math.isnan(largest(self.value)):
            return self
        return self.unknown_at(self.value.isnan())

    @cached_property
    def _last(self) -> float:
        """One element nearly always saves the pass over a tensor. A table's first is often 1."""
        value, offset = self.value, self.value.storage_offset()
        for length, stride in zip(value.shape, value.stride(), strict=True):
            offset += (length - 1) * stride
        return value.as_strided((), (), offset).item() if value.numel() else 0.0

    @cached_property
    def integers(self) -> bool:
        if self.radius is not None or not self._last.is_integer():
            return self.exact_so_far
        return self.exact_so_far or not self.value.frac().any()

    @cached_property
    def powers_of_two(self) -> bool:
        """Whether every element is exactly 0 or ±2^k, so that multiplying by it rounds nothing."""
        if self.radius is not None or 0.5 < abs(math.frexp(self._last)[0]) < 1:
            return False
        return not (self.value.view(torch.int64) & _MANTISSA).any()


@dataclass(eq=False)
class Constant(Ball):
    """A Python number. A kernel is given the floats, as it compiles faster without a broadcast."""

    numbers: tuple[float, ...] = ()  # the value, and the radius if there is one


def both_integers(a: Ball, b: Ball) -> bool:
    """Asks first the one that can say no without a look at its elements."""
    return a.integers and b.integers if a.radius is not None else b.integers and a.integers


def largest(values: Tensor) -> float:
    """The largest value, or NaN if there is one, or 0 if there are none.

    It is also NaN while a fused function is traced, so that the kernel takes no shortcut.
    """
    if isinstance(values, Proxy):
        return math.nan
    return values.amax().item() if values.numel() else 0.0


def largest_magnitude(ball: Ball) -> float:
    """At least `largest(ball.magnitude())`, and found without a temporary."""
    if isinstance(ball.value, Proxy) or not ball.value.numel():
        return largest(ball.value)
    least, most = (end.item() for end in ball.value.aminmax())
    return max(-least, most) + (0.0 if ball.radius is None else largest(ball.radius))


def around(one_end: Tensor, other_end: Tensor) -> Ball:
    """The ends may move by float64's rounding, which the error of any fp32 step dwarfs."""
    value = torch.add(one_end, other_end).mul_(0.5)
    radius = torch.sub(other_end, value).abs_()
    widest = largest(radius)
    if widest < math.inf:
        return Ball(value, radius if widest else None)
    radius.nan_to_num_(math.nan, math.nan).masked_fill_(one_end == other_end, 0.0)
    return Ball(value, radius).trimmed()


def between(low: Tensor, high: Tensor) -> Ball:
    """Holds both ends for certain, as a step that adds no error of its own needs."""
    ball = around(low, high)
    if ball.radius is None:
        return ball
    # Both differences are exact if the ends lie within a factor of 2 of the midpoint, or at 0.
    radius = ball.radius.clamp_(min=torch.sub(ball.value, low).nan_to_num_(0.0))
    if largest(ball.value.abs().mul_(-0.5).add_(radius)) <= 0:
        return ball
    lost = (ball.low > low) | (ball.high < high)
    return Ball(ball.value, radius.where(~lost, radius * (1 + 2.0**-50)))


def monotone(function: Callable[..., Tensor], *balls: Ball) -> Ball:
    """The image under a function that never falls as any of its operands rises."""
    if all(ball.radius is None for ball in balls):
        return Ball(function(*(ball.value for ball in balls)))
    return between(
        function(*(ball.low for ball in balls)), function(*(ball.high for ball in balls))
    )


def image_of(function: Callable[[Tensor], Tensor], x: Ball) -> Ball:
    """The image under a function that only rises or only falls, before its own error is added."""
    if x.radius is None:
        return Ball(function(x.value))
    return around(function(x.low), function(x.high))
