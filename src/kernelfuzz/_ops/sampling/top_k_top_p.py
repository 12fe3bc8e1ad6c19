"""The record of `top_k_top_p`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from hypothesis import strategies as st

from kernelfuzz._core.case import Args, bits
from kernelfuzz._core.errors import Fault
from kernelfuzz._core.operation import Operation, Shape, dtypes
from kernelfuzz._core.picture import Picture, error_map, ranking
from kernelfuzz._core.values import literal
from kernelfuzz._inputs.corners import vast
from kernelfuzz._inputs.filters import FILTERS, FilteredRow, filter_args, filtered_rows
from kernelfuzz._inputs.sizes import ROWS, WIDTHS, size
from kernelfuzz._ops.sampling import _filters
from kernelfuzz._ops.sampling._filters import ARGUMENTS
from kernelfuzz.oracles import filters
from kernelfuzz.oracles.top_k_top_p import judge


@dataclass(frozen=True)
class Recipe:
    shape: Shape
    rows: list[FilteredRow]

    def expand(self, device: torch.device) -> Args:
        has_k = "k" in self.shape["filters"]
        expanded = [row.expand(self.shape["V"], has_k) for row in self.rows]
        return filter_args(expanded, self.shape, device)

    def families(self) -> Iterator[str]:
        return _filters.families(self.shape, self.rows)


def shapes(contract: filters.FilterContract) -> st.SearchStrategy[Shape]:
    return st.fixed_dictionaries(
        {
            "B": size(contract, "B", *ROWS),
            "V": size(contract, "V", *WIDTHS),
            "filters": FILTERS,
            "dtype": st.sampled_from(dtypes(OPERATION, contract)),
        }
    )


def recipes(shape: Shape, contract: filters.FilterContract) -> st.SearchStrategy[Recipe]:
    rows = _filters.some_rows(filtered_rows(contract.nan_rows), shape)
    return st.builds(Recipe, st.just(shape), rows)


def assertions(args: Args, contract: filters.FilterContract) -> str:
    sound, logits = filters.healthy(args["logits"])
    right = filters.survivors(logits, args["k"], args["p"], contract)
    blur = "" if contract.ranks == "logits" else " + 1e-6 * (1 + x.max() - x[kept].min())"
    return f"""\
# How many tokens may survive in each row, by float64 arithmetic.
fewest = {literal(right.fewest.flatten())}
most = {literal(right.most.flatten())}
for row in {"range(len(logits))" if sound.all() else sound.flatten().nonzero().flatten().tolist()}:
    x, kept = logits[row], ~out[row].isneginf()
    count = int(kept.sum())
    assert fewest[row] <= count <= most[row], f"row {{row}} keeps {{count}} tokens: {{out[row]}}"
    assert torch.equal(out[row][kept], x[kept]), f"row {{row}} has changed survivors"
    assert (x[~kept] <= x[kept].min(){blur}).all(), f"row {{row}} drops a better token"
"""


def canonical(args: Args, output: torch.Tensor, contract: filters.FilterContract) -> torch.Tensor:
    return (
        torch.where(filters.healthy(args["logits"])[0], output, 0) if contract.nan_rows else output
    )


def picture(
    args: Args, outputs: Sequence[torch.Tensor], contract: filters.FilterContract, fault: Fault
) -> Picture:
    row = fault.row or 0
    logits, k, p = filters.rows_of(args, slice(row, row + 1))
    kept, out = ~outputs[0][row].isneginf(), outputs[0][row : row + 1]
    if (changed := kept & (bits(out) != bits(logits))).any():
        return error_map(out, logits, torch.zeros(()), kept, changed)
    right = filters.survivors(logits, k, p, contract)
    return ranking(f"The logits of row {row}", logits[0], kept, int(right.fewest), int(right.most))


def difference(args: Args, one: torch.Tensor, other: torch.Tensor) -> str:
    disputed = one.isneginf() != other.isneginf()
    logits = args["logits"].float()
    best = logits.masked_fill(~disputed, -torch.inf).amax(1, keepdim=True)
    both = ~(one.isneginf() | other.isneginf())
    lowest = logits.masked_fill(~both, torch.inf).amin(1, keepdim=True)
    # A lone token at the cut, equal to no other, is no tie.
    tied = ((logits == best).sum(1, keepdim=True) > 1) | (best == lowest)
    if (~disputed | ((logits == best) & tied)).all():
        return "the tie rule"
    return "where top-p cuts, within rounding"


OPERATION: Operation = Operation(
    name="top_k_top_p",
    summary="top-k, then top-p masking of logits",
    arguments=ARGUMENTS,
    contract=filters.FilterContract,
    shapes=shapes,
    recipes=recipes,
    corners=lambda contract: vast(shapes(contract), contract, "B", "V"),
    work=lambda shape: shape["B"] * shape["V"],
    check=filters.check,
    excludes=filters.excludes,
    judge=judge,
    canonical=canonical,
    cuts=_filters.cuts(ARGUMENTS),
    standouts=_filters.standouts,
    simpler=_filters.simpler,
    assertions=assertions,
    picture=picture,
    leeway="the tie rule, or where top-p cuts",
    difference=difference,
)
