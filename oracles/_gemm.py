"""The verdict on any GEMM: each element lies in a range of the output's dtype, often one value."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from kernelfuzz._core.case import Args, dtype_name, first_index
from kernelfuzz._core.contract import Contract
from kernelfuzz._core.errors import Failure, SetupError
from kernelfuzz.oracles._dots import Dots
from kernelfuzz.oracles._outputs import expect_tensor
from kernelfuzz.oracles.formats import ROUNDOFF, UNDERFLOW, lowest_bit

OUT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
MOST_SPLITS = 64


@dataclass(frozen=True, kw_only=True)
class GemmContract(Contract):
    out_dtypes: Sequence[torch.dtype] = OUT_DTYPES
    rounding: Literal["nearest", "any"] = "nearest"  # "any" takes either neighbour in the output
    shapes: Sequence[Sequence[int]] = ()  # (M, N, K in elements) to draw from, in place of ours

    def __post_init__(self) -> None:
        if not self.out_dtypes or not set(self.out_dtypes) <= set(OUT_DTYPES):
            names = ", ".join(map(dtype_name, OUT_DTYPES))
            raise SetupError(f"contract term out_dtypes should list some of {names}")
        for shape in self.shapes:
            if len(shape) != 3 or min(shape) < 1:
                raise SetupError(f"contract term shapes holds {shape}, which is no (M, N, K)")


@dataclass(frozen=True)
class Answer:
    """For some rows of the output."""

    rows: slice
    low: torch.Tensor
    high: torch.Tensor


def _stored(
    low: torch.Tensor, high: torch.Tensor, dtype: torch.dtype, contract: GemmContract
) -> tuple[torch.Tensor, torch.Tensor]:
    """Rounding never reverses an order, so the ends of a range round to the ends of the result."""
    lowest, highest = low.to(dtype), high.to(dtype)
    if contract.rounding == "any":
        far = lowest.new_tensor(math.inf)
        lowest = torch.where(lowest > low, lowest.nextafter(-far), lowest)
        highest = torch.where(highest < high, highest.nextafter(far), highest)
    limit = torch.finfo(dtype).max  # an overflow may saturate
    return lowest.clamp(max=limit).double(), highest.clamp(min=-limit).double()


def answer(
    rows: slice,
    dots: Dots,
    scale: torch.Tensor,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
    contract: GemmContract,
) -> Answer:
    """Of dots · scale + bias."""
    product, size = dots.values * scale, scale.abs()
    offset = product.new_zeros(1) if bias is None else bias.double()
    total = dots.magnitude * size + offset.abs()
    unit = torch.minimum(dots.left_unit * dots.right_unit * size, lowest_bit(offset))
    # fp32 holds every partial result if the scale is a power of two and the units fit.
    whole = (dots.error == 0) & (lowest_bit(size) >= size) & (total <= unit / (4 * ROUNDOFF))
    # Otherwise it cuts off once for each term, scale and bias, wherever those are applied.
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
    return Answer(rows, low, high)


def check(args: Args) -> None:
    a, b = args["a"], args["b"]
    if a.dtype != b.dtype:
        raise SetupError("a and b should have the same dtype")
    if 0 in (*a.shape, len(b)):
        raise SetupError("M, N and K should be at least 1")
    if len(a) * len(b) > 2**30:
        raise SetupError("its output would be over the limit of 4 GiB")
    if not 1 <= args.get("split_k", 1) <= MOST_SPLITS:
        raise SetupError(f"split_k is {args['split_k']}, but should be from 1 to {MOST_SPLITS}")


def excludes(args: Args, contract: GemmContract) -> str | None:
    if args["out_dtype"] not in contract.out_dtypes:
        return f"the contract does not give {dtype_name(args['out_dtype'])}"
    return None


def judge(args: Args, output: Any, answers: Iterable[Answer]) -> None:
    shape = (len(args["a"]), len(args["b"]))
    output = expect_tensor(output, args["a"], shape, [args["out_dtype"]])
    for part in answers:
        out = output[part.rows].double()
        off = ~((out >= part.low) & (out <= part.high))
        if not off.any():
            continue
        index = first_index(off)
        row, got = part.rows.start + index[0], float(out[index])
        low, high = float(part.low[index]), float(part.high[index])
        due = f"exactly {low:.9g}" if low == high else f"from {low:.9g} to {high:.9g}"
        message = (
            f"out[{row}, {index[1]}] is {got:.9g}, but should be {due} "
            f"({int(off.sum())} of {off.numel()} are off)"
        )
        if not math.isfinite(got):
            raise Failure("invalid", "gives NaN or infinity", message, row=row)
        raise Failure("wrong", "gives a wrong product", message, row=row)
