"""Carries a range through a few elementwise steps, some of which may round to 16 bits.

Rounding never reverses an order, so the ends of a range round to the ends of its image. That leaves
most outputs one right value or two, where a radius of an ulp for each rounding would also admit a
kernel that truncates.
"""

import math
from dataclasses import dataclass
from typing import Literal

import torch

from kernelfuzz._core.contract import Contract
from kernelfuzz.oracles.formats import ROUNDOFF, UNDERFLOW

Ends = tuple[torch.Tensor, torch.Tensor]  # the lowest and the highest, in float64


@dataclass(frozen=True, kw_only=True)
class StepsContract(Contract):
    # "any" lets it round to the activations' dtype at the steps that the operation names.
    intermediates: Literal["any", "fp32"] = "any"
    rounding: Literal["nearest", "any"] = "nearest"  # "any" takes either neighbour


def exactly(value: torch.Tensor) -> Ends:
    return value.double(), value.double()


def operand(value: torch.Tensor) -> Ends:
    """An input, which a GPU may flush to zero if it is subnormal in fp32."""
    value = value.double()
    flushed = value.masked_fill(value.abs() < UNDERFLOW, 0)
    return torch.minimum(value, flushed), torch.maximum(value, flushed)


def widened(ends: Ends, roundings: float, size: torch.Tensor | None = None) -> Ends:
    """By so many fp32 roundings of `size`, which is its own by default, and by a flush to zero."""
    low, high = ends
    size = torch.maximum(low.abs(), high.abs()) if size is None else size
    error = roundings * ROUNDOFF * size + size.clamp(max=UNDERFLOW)
    return low - error, high + error


def times(one: Ends, other: Ends) -> Ends:
    """An fp32 product, which is given two roundings so that its factors may be regrouped."""
    low = high = one[0] * other[0]
    for corner in (one[0] * other[1], one[1] * other[0], one[1] * other[1]):
        low, high = torch.minimum(low, corner), torch.maximum(high, corner)
    return widened((low, high), 2)


def stored(ends: Ends, dtype: torch.dtype, rounding: str) -> Ends:
    """What a conversion to `dtype` can give. An overflow may saturate."""
    low, high = ends
    lowest, highest = low.to(dtype), high.to(dtype)
    if rounding == "any":
        infinity = lowest.new_tensor(math.inf)
        lowest = torch.where(lowest > low, lowest.nextafter(-infinity), lowest)
        highest = torch.where(highest < high, highest.nextafter(infinity), highest)
    limit = torch.finfo(dtype).max
    return lowest.clamp(max=limit).double(), highest.clamp(min=-limit).double()


def intermediate(ends: Ends, dtype: torch.dtype, contract: StepsContract) -> Ends:
    """A value that the kernel may round to `dtype` before it goes on, or may keep."""
    if contract.intermediates == "fp32":
        return ends
    lowest, highest = stored(ends, dtype, contract.rounding)
    return torch.minimum(ends[0], lowest), torch.maximum(ends[1], highest)
