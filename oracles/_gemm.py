"""The verdict on any GEMM: each element lies in a range of the output's dtype, often one value."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from kernelfuzz._core.case import Args, dtype_name
from kernelfuzz._core.contract import Contract, overlap, term
from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.verdict import Range
from kernelfuzz.oracles._dots import Dots
from kernelfuzz.oracles.formats import ROUNDOFF, UNDERFLOW, lowest_bit

OUT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
MOST_SPLITS = 64


def _common_shapes(*both: Sequence[Sequence[int]]) -> Sequence[Sequence[int]]:
    """A shape may be given as a list or as a tuple."""
    return overlap("shapes")(*([tuple(shape) for shape in shapes] for shapes in both))


@dataclass(frozen=True, kw_only=True)
class GemmContract(Contract):
    out_dtypes: Sequence[torch.dtype] = term(OUT_DTYPES, overlap("out_dtypes"))
    rounding: Literal["nearest", "any"] = "nearest"  # "any" takes either neighbour in the output
    # (M, N, K in elements) to draw from, in place of ours.
    shapes: Sequence[Sequence[int]] = term((), _common_shapes)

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


def _stored(
    low: torch.Tensor, high: torch.Tensor, dtype: torch.dtype, contract: GemmContract
) -> tuple[torch.Tensor, torch.Tensor]:
    """Rounding never reverses an order, so the ends of a range round to the ends of the result."""
    lowest, highest = low.to(dtype), high.to(dtype)
    if contract.rounding == "any":
        infinity = lowest.new_tensor(math.inf)
        lowest = torch.where(lowest > low, lowest.nextafter(-infinity), lowest)
        highest = torch.where(highest < high, highest.nextafter(infinity), highest)
    limit = torch.finfo(dtype).max  # an overflow may saturate
    return lowest.clamp(max=limit).double(), highest.clamp(min=-limit).double()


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
    low, high = _stored(product + offset - error, product + offset + error, dtype, contract)
    if bias is not None:
        # Some kernels round to the output's dtype first, and add the bias in it.
        early = _stored(product - error, product + error, dtype, contract)
        added = _stored(offset, offset, dtype, contract)
        late = _stored(early[0] + added[0], early[1] + added[1], dtype, contract)
        low, high = torch.fmin(low, late[0]), torch.fmax(high, late[1])
    return Range("out", low, high, rows=rows, cause="gives a wrong product")


def check(args: Args) -> None:
    if 0 in (*args["a"].shape, len(args["b"])):
        raise SetupError("M, N and K should be at least 1")
