"""The range of right answers for each element of one tensor."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from kernelfuzz._core.bounds.ball import Ball, largest
from kernelfuzz._core.bounds.blocks import joined
from kernelfuzz._core.bounds.casts import nearest_fp8
from kernelfuzz._core.bounds.fusion import fused
from kernelfuzz._core.bounds.rounding import precision


@dataclass(frozen=True, eq=False)
class Bound:
    """An output of `dtype` is right if it lies in [low, high], or is NaN where they are.

    A complex tensor is described as `torch.view_as_real` shows it.
    """

    value: Tensor  # float64, or the reference's own integers or booleans
    low: Tensor  # for floats, in a dtype that holds every value of `dtype` exactly
    high: Tensor
    dtype: torch.dtype
    unjudged: Tensor  # where any output is right
    written: Tensor | None = None  # of an argument: the elements that the reference wrote

    def _comparable(self, output: Tensor) -> Tensor:
        output = torch.view_as_real(output) if output.is_complex() else output
        return output.to(self.low.device, self.low.dtype)

    def outside(self, output: Tensor) -> Tensor:
        """Which elements of `output` are wrong."""
        output = self._comparable(output)
        inside = (output >= self.low) & (output <= self.high)
        return ~(inside | self.unjudged | (output.isnan() & self.low.isnan()))

    def ratio(self, output: Tensor) -> Tensor:
        """Each element's error as a share of its bound: above 1 where it is wrong."""
        error = self._comparable(output).double() - self.value.double()
        room = torch.where(error > 0, self.high, self.low).double() - self.value.double()
        ratio = (error / room).abs_()
        right = ratio.nan_to_num(0.0, 0.0).clamp_(max=1).masked_fill_(self.unjudged, 0.0)
        return torch.where(self.outside(output), ratio.nan_to_num(math.inf, math.inf), right)

    def too_wide(self) -> Tensor:
        """Which judged elements could be off by half of their size, and still pass.

        An element that happens to cancel is measured against the mean size in its row. One
        rounding to `dtype`, or the next integer, is never too wide.
        """
        if not self.value.numel():
            return torch.zeros_like(self.unjudged)
        size = self.value.double().abs().nan_to_num_(0.0, 0.0).masked_fill_(self.unjudged, 0.0)
        size = torch.maximum(size, size.mean(-1, keepdim=True))
        least = 2 * precision(self.dtype).floor if self.dtype.is_floating_point else 1
        width = self.high.double() - self.low.double()
        if self.dtype == torch.bool:
            return (width > 0) & ~self.unjudged
        return (width > size.clamp_(min=2 * least)) & ~self.unjudged


def bound_of(tensor: Tensor, ball: Ball | None, written: Tensor | None = None) -> Bound:
    """`tensor` is what the reference computed. A `ball` of None says that it is exact."""
    if tensor.is_complex():
        pairs = None if written is None else torch.stack([written, written], -1)
        parts = ball and ball.moved(torch.view_as_real)
        return bound_of(torch.view_as_real(tensor.resolve_conj()), parts, pairs)
    dtype, floats = tensor.dtype, tensor.is_floating_point()
    if ball is None or ball.radius is None or ball.exact_so_far:
        same = tensor.float() if floats and dtype != torch.float64 else tensor
        value = tensor.double() if floats else tensor
        return Bound(value, same, same, dtype, _nowhere(tensor), written)
    # On a CPU a comparison is slower than this shortcut. On a GPU the wait for its answer is.
    all_known = tensor.is_cpu and largest(ball.radius) < math.inf
    unjudged = _nowhere(tensor) if all_known else _unknown(ball)
    if not floats:
        known = unjudged | (ball.radius == 0)
        low, high = (tensor.where(known, end.to(dtype)) for end in _integer_ends(ball, dtype))
        return Bound(tensor, low, high, dtype, unjudged, written)
    low, high = joined(lambda part: _float_ends(ball.moved(part), dtype, all_known), tensor)
    value = ball.value if dtype.itemsize > 1 else tensor.double()
    return Bound(value, low, high, dtype, unjudged, written)


def _nowhere(tensor: Tensor) -> Tensor:
    return torch.zeros_like(tensor, dtype=torch.bool)


def _unknown(ball: Ball) -> Tensor:
    return (ball.spread < math.inf).logical_not_()


@fused
def _float_ends(ball: Ball, dtype: torch.dtype, all_known: bool) -> tuple[Tensor, Tensor]:
    low, high = ball.low, ball.high
    if dtype.itemsize == 1:
        low, high = nearest_fp8(low, dtype), nearest_fp8(high, dtype)
    if dtype != torch.float64:  # rounding is monotone, so this shuts out no value of `dtype`
        low, high = low.float(), high.float()
    if not all_known:
        unknown = _unknown(ball)
        low.masked_fill_(unknown, -math.inf)
        high.masked_fill_(unknown, math.inf)
    return low, high


def _integer_ends(ball: Ball, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    least, most = (
        (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    )
    return ball.low.ceil().clamp_(min=least), ball.high.floor().clamp_(max=most)
