"""out[m, n] = Σ_k a[m, k] · b[n, k] + bias[n]"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import torch

from kernelfuzz._core.case import Args, expect_input
from kernelfuzz._core.verdict import Range
from kernelfuzz.oracles import _gemm
from kernelfuzz.oracles._dots import WIDE_BITS, Dots, dots
from kernelfuzz.oracles._ranking import row_chunks
from kernelfuzz.oracles.formats import lowest_bit


@dataclass(frozen=True, kw_only=True)
class HalfGemmContract(_gemm.GemmContract):
    # With "output", splits of K may be added in the output's dtype, as atomics do.
    partial_sums: Literal["fp32", "output"] = "fp32"


def check(args: Args) -> None:
    """Within these limits no sum overflows fp32, and no unit flushes an operand."""
    _gemm.check(args)
    for name in ("a", "b", "bias"):
        if args[name] is not None:
            size = args[name].float().abs()
            ordinary = (size == 0) | ((size >= 2.0**-126) & (size <= 2.0**48))
            expect_input(name, args[name], ordinary, "should be 0, or from 2^-126 to 2^48 in size")


def _lost_between_splits(sums: Dots, args: Args, contract: HalfGemmContract) -> torch.Tensor:
    """Nothing, if the output's dtype holds every partial sum; NaN, if one may overflow it.

    A split is at least one tile of 16, unless the call asks for more.
    """
    offset = sums.values.new_zeros(1) if args["bias"] is None else args["bias"].double()
    total, limits = sums.magnitude + offset.abs(), torch.finfo(args["out_dtype"])
    unit = torch.minimum(sums.left_unit * sums.right_unit, lowest_bit(offset))
    splits = sums.terms.clamp(max=max(args.get("split_k", 1), -(-args["a"].shape[1] // 16)))
    lost = _gemm.summed_in(args["out_dtype"], contract.rounding, splits + 1, total)
    whole = (total <= 2 * unit / limits.eps) & (unit >= limits.smallest_normal)
    return lost.where(~whole | lost.isnan(), 0)


def ranges(args: Args, contract: HalfGemmContract) -> Iterator[Range]:
    a, b = args["a"], args["b"].double()
    for rows in row_chunks(len(a), len(b)):
        sums = replace(dots(a[rows].double(), b, a.dtype, WIDE_BITS), decoding=0)
        if contract.partial_sums == "output":
            sums = replace(sums, error=sums.error + _lost_between_splits(sums, args, contract))
        right = _gemm.answer(rows, sums, b.new_ones(1), args["bias"], args["out_dtype"], contract)
        # Where the product and the bias overflow to opposite sides, their sum may be NaN.
        opposed = right.low.isneginf() & (right.high == torch.inf)
        yield replace(right, low=right.low.masked_fill(opposed, torch.nan))
