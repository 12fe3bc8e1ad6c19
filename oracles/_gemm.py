"""The verdict on any GEMM: each element lies in a range of the output's dtype, often one value."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch

from kernelfuzz._core.case import Args, dtype_name
from kernelfuzz._core.contract import Contract, overlap, term
from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.verdict import Range
from kernelfuzz.oracles._dots import Dots
from kernelfuzz.oracles._steps import stored
from kernelfuzz.oracles.formats import ROUNDOFF, UNDERFLOW, lowest_bit

OUT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
MOST_SPLITS = 64


def common_tuples(what: str, *both: Sequence[Sequence[int]]) -> Sequence[Sequence[int]]:
    """Each may be given as a list or as a tuple."""
    return overlap(what)(*([tuple(one) for one in some] for some in both))


@dataclass(frozen=True, kw_only=True)
class GemmContract(Contract):
    out_dtypes: Sequence[torch.dtype] = term(OUT_DTYPES, overlap("out_dtypes"))
    rounding: Literal["nearest", "any"] = "nearest"  # "any" takes either neighbour in the output
    # (M, N, K in elements) to draw from, in place of ours.
    shapes: Sequence[Sequence[int]] = term((), partial(common_tuples, "shapes"))

    def __post_init__(self) -> None:
        if not self.out_dtypes or not set(self.out_dtypes) <= set(OUT_DTYPES):
            names = ", ".join(map(dtype_name, OUT_DTYPES))
            raise SetupError(f"contract term out_dtypes should list some of {names}")
        for shape in self.shapes:
            if len(shape) != 3 or min(shape) < 1:
                raise SetupError(f"contract term shapes holds {shape}, which is no (M, N, K)")

    def excludes(self, args: Args) -> str | None:
        if args["out_dtype"] not in self.out_dtypes:
            return f"the contract does not give {dtype_name(args['out_dtype'])}"
        return None


def summed_in(
    dtype: torch.dtype, rounding: str, addends: torch.Tensor, magnitude: torch.Tensor
) -> torch.Tensor:
    """The error of a sum that is kept in `dtype`, or NaN if it may overflow.

    Rounding the addends costs one roundoff of their `magnitude`, and so does each addition.
    """
    limits = torch.finfo(dtype)
    roundoff = limits.eps if rounding == "any" else limits.eps / 2
    growth = ((addends + 1).double() * roundoff).expm1()
    error = growth * (magnitude + 2 * limits.smallest_normal)
    return error.masked_fill(magnitude + error >= limits.max, math.nan)


def answer(
    rows: slice,
    dots: Dots,
    scale: torch.Tensor,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
    contract: GemmContract,
) -> Range:
    """Of dots · scale + bias."""
    product, size = dots.values * scale, scale.abs()
    offset = product.new_zeros(1) if bias is None else bias.double()
    total = dots.magnitude * size + offset.abs()
    unit = torch.minimum(dots.left_unit * dots.right_unit * size, lowest_bit(offset))
    # fp32 holds every partial result if the scale is a power of two and the units fit.
    whole = (dots.error == 0) & (lowest_bit(size) >= size) & (total <= unit / (4 * ROUNDOFF))
    # Otherwise it truncates once for each term, scale and bias, wherever those are applied.
    error = dots.error * size + torch.where(whole, 0, (dots.terms + 4) * 2 * ROUNDOFF * total)
    # However small, this lets a result that lies on a tie of the output's dtype round either way.
    error += dots.decoding * total
    error += (unit < UNDERFLOW) * (dots.terms + 4) * UNDERFLOW
    low, high = stored(
        (product + offset - error, product + offset + error), dtype, contract.rounding
    )
    if bias is not None:
        # Some kernels round to the output's dtype first, and add the bias in it.
        early = stored((product - error, product + error), dtype, contract.rounding)
        added = stored((offset, offset), dtype, contract.rounding)
        late = stored((early[0] + added[0], early[1] + added[1]), dtype, contract.rounding)
        low, high = torch.fmin(low, late[0]), torch.fmax(high, late[1])
    return Range("out", low, high, rows=rows, cause="gives a wrong product")


def check_blocks(blocks: Sequence[Sequence[int]], what: str) -> None:
    if not blocks or any(len(block) != 2 or min(block) < 1 for block in blocks):
        raise SetupError(f"{what} should be (bn, bk), with both at least 1")


def check(args: Args) -> None:
    if 0 in (*args["a"].shape, len(args["b"])):
        raise SetupError("M, N and K should be at least 1")
