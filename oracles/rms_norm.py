"""out = s / √(mean(s²) + eps) · (weight + weight_offset), where s = x + residual."""

from collections.abc import Iterator

import torch

from kernelfuzz._core.case import Args, expect_input, tensors
from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.verdict import Range
from kernelfuzz.oracles._steps import (
    StepsContract,
    exactly,
    intermediate,
    operand,
    stored,
    times,
    widened,
)

_LARGEST = 2.0**40  # so that fp32 holds a sum of squares
_SMALLEST = 2.0**-100  # a sum above this does not feel the flush of a subnormal term


def check(args: Args) -> None:
    if not args["x"].shape[1]:
        raise SetupError("a row needs at least one element")
    if args["weight"] is None and "weight_offset" in args:
        raise SetupError("weight_offset needs a weight")
    for name, values in tensors(args).items():
        expect_input(name, values, values.float().abs() <= _LARGEST, "should be within ±2⁴⁰")
    if "residual" in args:
        total = args["x"] + args["residual"]
        expect_input("x", args["x"], total.isfinite(), "should have a finite sum with residual")


def ranges(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    eps: float,
    contract: StepsContract,
    residual: torch.Tensor | None = None,
    weight_offset: float = 0.0,
) -> Iterator[Range]:
    """The intermediates are s, apart for the mean and for the product, and the normalised value.

    In any order, the mean of D squares is off by D + 8 roundings with its division and eps. The
    root halves that. A fast root and two fast divisions add 2 ulps each, which is 12 roundings.
    """
    total = x.float() if residual is None else x.float() + residual.float()
    low, high = s = operand(total)
    if residual is not None:
        due, normal = stored(s, x.dtype, contract.rounding), total.abs() > _SMALLEST
        yield Range("residual", *due, where=normal | (total == 0))
        yield Range("new_residual", *due, where=normal | (total == 0))
        low, high = s = intermediate(widened(s, 1), x.dtype, contract)

    def factor(size: torch.Tensor) -> torch.Tensor:
        return (size.square().mean(1, keepdim=True) + eps).rsqrt()

    factors = factor(low.abs().maximum(high.abs())), factor(low.abs().minimum(high.abs()))
    out = times(s, widened(factors, x.shape[1] / 2 + 20))
    exact = total * factor(total.double())
    if weight is not None:
        gain = weight.double() + weight_offset
        # As out·weight + out·offset, it rounds terms that may cancel.
        gains = widened(exactly(gain), 4, weight.double().abs() + abs(weight_offset))
        out, exact = times(intermediate(out, x.dtype, contract), gains), exact * gain
    yield Range("out", *stored(out, x.dtype, contract.rounding), expected=exact)
