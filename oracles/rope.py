"""Each pair (a, b) of a head's first R columns becomes (a·cos - b·sin, b·cos + a·sin)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from kernelfuzz._core.case import Args, dtype_name, expect_input, tensors
from kernelfuzz._core.contract import overlap, term
from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.verdict import Range
from kernelfuzz.oracles._steps import (
    Ends,
    StepsContract,
    intermediate,
    operand,
    stored,
    times,
    widened,
)
from kernelfuzz.oracles.formats import FLOATS


@dataclass(frozen=True, kw_only=True)
class RopeContract(StepsContract):
    table_dtypes: Sequence[torch.dtype] = term(FLOATS, overlap("table_dtypes"))

    def __post_init__(self) -> None:
        if not self.table_dtypes or not set(self.table_dtypes) <= set(FLOATS):
            names = ", ".join(map(dtype_name, FLOATS))
            raise SetupError(f"contract term table_dtypes should list some of {names}")

    def excludes(self, args: Args) -> str | None:
        if args["cos_sin"].dtype not in self.table_dtypes:
            return f"the contract takes no table of {dtype_name(args['cos_sin'].dtype)}"
        return None


def check(args: Args) -> None:
    q, table = args["q"], args["cos_sin"]
    if table.shape[1] % 2 or not 0 < table.shape[1] <= q.shape[2]:
        raise SetupError(f"R is {table.shape[1]}, but should be even, and from 2 to D={q.shape[2]}")
    if q.shape[2] % 2:
        raise SetupError(f"D is {q.shape[2]}, but should be even")
    if table.dtype not in (torch.float32, q.dtype):
        raise SetupError("cos_sin should be float32, or have the dtype of q")
    if any(0 in tensor.shape[1:] for tensor in tensors(args).values()):
        raise SetupError("q and k need at least one head")
    for name, values in tensors(args).items():
        expect_input(name, values, values.isfinite(), "should be finite")


def rotated_columns(heads: torch.Tensor, cos_sin: torch.Tensor) -> torch.Tensor:
    return (torch.arange(heads.shape[2], device=heads.device) < cos_sin.shape[1]).expand_as(heads)


def pairs(width: int, neox: bool) -> torch.Tensor:
    """The columns [2, R/2] of every a, and of every b."""
    return torch.arange(width).view(2, -1) if neox else torch.arange(width).view(-1, 2).T


def ranges(
    args: Args, cos_sin: torch.Tensor, neox: bool, contract: RopeContract, inverse: bool = False
) -> Iterator[Range]:
    """The intermediates are the table and both products. Their sum may cancel, so its error is
    that of the products' sizes, and never relative to the result."""
    dtype, width = args["q"].dtype, cos_sin.shape[1]
    cos, sin = cos_sin[args["positions"]].double()[:, None].tensor_split(2, dim=2)
    sin = -sin if inverse else sin
    columns = pairs(width, neox).to(cos_sin.device)
    order = columns.flatten().argsort()
    # For each column: its own factor, its partner, and the partner's factor.
    own, partner = torch.cat([cos, cos], 2)[..., order], columns.flip(0).flatten()[order]
    crossed = torch.cat([-sin, sin], 2)[..., order]

    def product(x: torch.Tensor, factor: torch.Tensor) -> Ends:
        factors = intermediate(operand(factor), dtype, contract)
        return intermediate(times(operand(x), factors), dtype, contract)

    for name in ("q", "k") if args["k"] is not None else ("q",):
        heads = args[name].double()
        a, b, rest = heads[..., :width], heads[..., partner], heads[..., width:]
        one, other = product(a, own), product(b, crossed)
        size = (a * own).abs() + (b * crossed).abs()
        total = widened((one[0] + other[0], one[1] + other[1]), 2, size)
        low, high, exact = (
            torch.cat([part, rest], 2)
            for part in (*stored(total, dtype, contract.rounding), a * own + b * crossed)
        )
        fits = size < torch.finfo(dtype).max / 2  # a product in 16 bits may overflow
        where = torch.cat([fits, torch.ones_like(rest, dtype=torch.bool)], 2)
        yield Range(name, low, high, where=where, expected=exact)
