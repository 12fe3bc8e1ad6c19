"""The record of `top_k_top_p`."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from hypothesis import strategies as st

from kernelfuzz._case import Args
from kernelfuzz._generate.filters import FILTERS, FilteredRow, filter_args, filtered_rows
from kernelfuzz._generate.sizes import ROWS, WIDTHS, size
from kernelfuzz._operation import Operation, Shape, dtypes
from kernelfuzz._operations import _filters
from kernelfuzz._operations._filters import ARGUMENTS
from kernelfuzz._report.values import literal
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


OPERATION: Operation = Operation(
    name="top_k_top_p",
    summary="top-k, then top-p masking of logits",
    arguments=ARGUMENTS,
    contract=filters.FilterContract,
    shapes=shapes,
    recipes=recipes,
    work=lambda shape: shape["B"] * shape["V"],
    check=filters.check,
    excludes=filters.excludes,
    judge=judge,
    canonical=canonical,
    cuts=_filters.cuts(ARGUMENTS),
    standouts=_filters.standouts,
    simpler=_filters.simpler,
    assertions=assertions,
)
