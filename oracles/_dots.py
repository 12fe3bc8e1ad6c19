"""Dot products of narrow numbers, and how far an accumulator of few bits can take them."""

import math
from dataclasses import dataclass

import torch

from kernelfuzz._core.case import expect_input
from kernelfuzz.oracles.formats import ROUNDOFF, lowest_bit

# Hopper's FP8 tensor cores align each group of 32 products, and the sum so far, to the largest of
# them and keep 13 bits after its leading one.
TENSOR_CORE_BITS = 13
# Other tensor cores add in fp32, but truncate where others round: that costs a bit.
WIDE_BITS = 22
_GROUP = 32
# A kernel may decode an exponent with exp2 or pow, which can be 2 ulps off even at a whole number.
# That is 4 roundoffs for each of a term's two factors. Where the exact result fits fp32, rounding
# to nearest moves a value by no more than it is off already, so the products double the 8, and the
# sums double it again. A lost term still shows if it is over 2^-18 of all terms' magnitudes.
DECODING_ERROR = 32 * ROUNDOFF


@dataclass(frozen=True)
class Dots:
    """Each is [..., N], or broadcasts to it."""

    values: torch.Tensor
    magnitude: torch.Tensor  # the sum of the terms' magnitudes
    left_unit: torch.Tensor  # every term is a multiple of this times `right_unit`
    right_unit: torch.Tensor
    terms: torch.Tensor  # at most so many are not 0
    error: torch.Tensor  # 0 where the sum is exact in any order
    decoding: float  # a further error, as a share of `magnitude`; integers need no decoding


def dots(left: torch.Tensor, right: torch.Tensor, dtype: torch.dtype, bits: int) -> Dots:
    """left [..., R, K] and right [..., N, K] are float64, with values that came from `dtype`."""
    # The hardware aligns a subnormal as if it were the smallest normal.
    smallest = torch.finfo(dtype).smallest_normal if dtype.is_floating_point else 0
    sizes = [torch.where(x == 0, 0, x.abs().clamp(min=smallest)) for x in (left, right)]
    magnitude = sizes[0] @ sizes[1].mT
    left_unit = lowest_bit(left).amin(-1, keepdim=True)
    right_unit = lowest_bit(right).amin(-1, keepdim=True).mT
    # A dot is exact if its terms are multiples of a unit and fit the accumulator.
    exact = magnitude <= 2.0 ** (bits - 1) * left_unit * right_unit
    # Otherwise each term, and each carried sum, loses less than the last bit of the largest.
    terms = torch.minimum((left != 0).sum(-1, keepdim=True), (right != 0).sum(-1, keepdim=True).mT)
    losses = terms + math.ceil(left.shape[-1] / _GROUP)
    error = torch.where(exact, 0, magnitude * (losses * 2.0**-bits))
    decoding = 0 if dtype == torch.int8 else DECODING_ERROR
    return Dots(left @ right.mT, magnitude, left_unit, right_unit, terms, error, decoding)


def check_ranges(name: str, values: torch.Tensor, unused: torch.Tensor | bool = False) -> None:
    """Within these, no product of four factors overflows fp32 or comes near its subnormals."""
    size = values.abs()
    ordinary = (size == 0) | ((size >= 2.0**-30) & (size <= 2.0**24))
    expect_input(name, values, ordinary | unused, "should be 0, or from 2^-30 to 2^24 in size")
