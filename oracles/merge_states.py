"""lse = log(exp(a_lse) + exp(b_lse)), and out = exp(a_lse - lse)·a + exp(b_lse - lse)·b."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import torch

from kernelfuzz._core.case import Args, expect_input
from kernelfuzz._core.contract import Contract, term
from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.verdict import Range
from kernelfuzz.oracles.formats import ROUNDOFF

# Beyond this, fp32 no longer resolves the difference that a weight is the exponential of.
LARGEST_LSE = 2.0**21
LARGEST_VALUE = 2.0**120  # so that fp32 holds a sum before it is normalised

EmptyRows = Literal["none", "ignored", "zero"]


def _fewer_empty_rows(one: EmptyRows, other: EmptyRows) -> EmptyRows:
    return "none" if "none" in (one, other) else "ignored"


@dataclass(frozen=True, kw_only=True)
class MergeContract(Contract):
    # Rows whose two states are both empty: there are none, their answer is open, or it is empty.
    empty_rows: EmptyRows = term("none", _fewer_empty_rows)  # noqa: RUF009 (it is a field)

    def excludes(self, args: Args) -> str | None:
        if self.empty_rows == "none" and _both_empty(args["a_lse"], args["b_lse"]).any():
            return "both states of a row are empty, and the contract has no empty_rows"
        return None


def _both_empty(a_lse: torch.Tensor, b_lse: torch.Tensor) -> torch.Tensor:
    return a_lse.isneginf() & b_lse.isneginf()


def check(args: Args) -> None:
    if 0 in args["a"].shape[1:]:
        raise SetupError("a needs at least one head with one element")
    for name in ("a", "b"):
        values, lse = args[name], args[f"{name}_lse"]
        empty = lse.isneginf()
        expect_input(
            f"{name}_lse", lse, empty | (lse.abs() <= LARGEST_LSE), "should be within ±2²¹"
        )
        expect_input(name, values, values.float().abs() <= LARGEST_VALUE, "should be within ±2¹²⁰")
        expect_input(name, values, (values == 0) | ~empty[..., None], "an empty state holds zeros")


def ranges(
    a: torch.Tensor,
    a_lse: torch.Tensor,
    b: torch.Tensor,
    b_lse: torch.Tensor,
    contract: MergeContract,
) -> Iterator[Range]:
    """The bounds, for a kernel that works in fp32 and rounds once to the dtype of `a`:

    1. An exponent, such as a_lse - lse, goes through at most eight roundings of numbers no larger
       than 1 + max|lse|: changes of base, the difference, and the approximations of exp and log.
       So it is off by at most e = 2⁻²¹(1 + max|lse|), where an empty state does not count.
    2. The lse, and the logarithm of a weight, combine two of those, and are off by 2e. The
       weights thus move the output by expm1(2e)·A, where A = w_a·|a| + w_b·|b|.
    3. One weight may be 1 minus the other, or the output a + w_b·(b - a), as in ring attention.
       Their three roundings are of the unweighted values, and cost under 2⁻²²(|a| + |b|).
    4. The last rounding costs u·|out|, with u = 2⁻⁸ for bf16 and 2⁻¹¹ for fp16. Underflow costs
       fp16's smallest subnormal, or twice bf16's smallest normal, below which GPUs may flush.
    """
    number_format, empty = torch.finfo(a.dtype), _both_empty(a_lse, b_lse)
    u = number_format.eps / 2
    underflow = 2.0**-24 if a.dtype == torch.float16 else 2.0**-125
    a, a_lse, b, b_lse = a.double(), a_lse.double(), b.double(), b_lse.double()

    lse = torch.logaddexp(a_lse, b_lse)
    w_a, w_b = ((side - lse).exp()[..., None] for side in (a_lse, b_lse))
    out = w_a * a + w_b * b  # NaN where both are empty, which the contract settles below

    largest = torch.maximum(*(side.nan_to_num(neginf=0).abs() for side in (a_lse, b_lse)))
    e = 8 * ROUNDOFF * (1 + largest)
    in_fp32 = (2 * e).expm1()[..., None] * (w_a * a.abs() + w_b * b.abs())
    in_fp32 += 4 * ROUNDOFF * (a.abs() + b.abs())
    bound = in_fp32 + u * (out.abs() + in_fp32) + underflow
    overflow = number_format.max * (1 + u / 2)  # from where rounding gives infinity
    low = (out - bound).masked_fill_(out - in_fp32 <= -overflow, -math.inf)
    high = (out + bound).masked_fill_(out + in_fp32 >= overflow, math.inf)

    yield Range("out", low, high, where=~empty[..., None], expected=out)
    yield Range("lse", lse - 2 * e, lse + 2 * e, where=~empty, expected=lse)
    if contract.empty_rows == "zero":
        cause = "does not merge two empty states into an empty one"
        for name, value, where in (("out", 0, empty[..., None]), ("lse", -math.inf, empty)):
            yield Range(name, out.new_tensor(value), where=where, cause=cause, invalid=cause)
