"""The description of `top_k_top_p`."""

import torch
from numpy.random import Generator

from kernelfuzz._core.case import Args, bits
from kernelfuzz._core.errors import Fault
from kernelfuzz._core.operation import Shape
from kernelfuzz._core.picture import Picture, error_map, ranking
from kernelfuzz._core.values import literal
from kernelfuzz._core.verdict import Outputs, Verdict
from kernelfuzz._inputs.filters import filter_args, filtered_row, with_unfiltered_rows
from kernelfuzz._inputs.sizes import ROWS, WIDTHS
from kernelfuzz._ops.arguments import tensor
from kernelfuzz._ops.define import operation
from kernelfuzz._ops.sampling import _filters
from kernelfuzz.oracles import filters
from kernelfuzz.oracles.top_k_top_p import judge


def filtered_rows(
    rng: Generator, shape: Shape, contract: filters.FilterContract, device: torch.device
) -> Args:
    rows = [filtered_row(rng, contract.nan_rows) for _ in _filters.distinct_rows(rng, shape)]
    return with_unfiltered_rows(rng, filter_args(rng, rows, shape, device), len(rows))


def script(args: Args, contract: filters.FilterContract) -> str:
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


def canonical(logits: torch.Tensor, out: torch.Tensor, contract: filters.FilterContract) -> Outputs:
    return {"out": torch.where(filters.healthy(logits)[0], out, 0)} if contract.nan_rows else {}


def picture(
    args: Args, out: torch.Tensor, contract: filters.FilterContract, fault: Fault
) -> Picture:
    row = fault.row or 0
    logits, k, p = filters.rows_of(args, slice(row, row + 1))
    kept, out = ~out[row].isneginf(), out[row : row + 1]
    if (changed := kept & (bits(out) != bits(logits))).any():
        return error_map(out, logits, torch.zeros(()), kept, changed)
    right = filters.survivors(logits, k, p, contract)
    return ranking(f"The logits of row {row}", logits[0], kept, int(right.fewest), int(right.most))


def difference(args: Args, one: Outputs, other: Outputs) -> str:
    lost, other_lost = one["out"].isneginf(), other["out"].isneginf()
    disputed, logits = lost != other_lost, args["logits"].float()
    best = logits.masked_fill(~disputed, -torch.inf).amax(1, keepdim=True)
    both = ~(lost | other_lost)
    lowest = logits.masked_fill(~both, torch.inf).amin(1, keepdim=True)
    # A lone token at the cutoff, equal to no other, is no tie.
    tied = ((logits == best).sum(1, keepdim=True) > 1) | (best == lowest)
    if (~disputed | ((logits == best) & tied)).all():
        return "the tie rule"
    return "the cutoff of top-p, within rounding"


operation(
    "top_k_top_p",
    summary="top-k, then top-p masking of logits",
    arguments=_filters.ARGUMENTS,
    outputs={"out": tensor("B", "V", dtypes="logits")},
    batch="B",
    long_axis="V",
    contract=filters.FilterContract,
    legal=filters.check,
    verdict=Verdict(
        judge,
        canonical=canonical,
        script=script,
        picture=picture,
        leeway="the tie rule, or the cutoff of top-p",
        difference=difference,
    ),
    inputs=[filtered_rows],
    shared_inputs=False,
    sizes={"B": ROWS, "V": WIDTHS},
    shrink={"V": _filters.fewer_tokens},
    priorities=_filters.priorities,
    simpler=_filters.simpler,
)
