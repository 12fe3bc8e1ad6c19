"""The arguments and reductions that masking and sampling share."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from hypothesis import strategies as st

from kernelfuzz._core.case import Args
from kernelfuzz._core.errors import Fault
from kernelfuzz._core.operation import Argument, Cut, Shape, along, take
from kernelfuzz._inputs.filters import FilteredRow, prefix_mass
from kernelfuzz._inputs.scores import by_interest, simpler_scores

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
ARGUMENTS = (
    Argument(name="logits", axes=("B", "V"), types=FLOATS, overwritten=True, vast=True),
    Argument(name="k", axes=("B",), types=(torch.int32,), optional=True),
    Argument(name="p", axes=("B",), types=(torch.float32,), optional=True),
)


def some_rows(
    row: st.SearchStrategy[FilteredRow], shape: Shape
) -> st.SearchStrategy[list[FilteredRow]]:
    most = 8 if shape["V"] <= 2**14 else 3  # a wide row takes milliseconds to make
    return st.lists(row, min_size=1, max_size=min(max(shape["B"], 1), most))


def families(shape: Shape, rows: Sequence[FilteredRow]) -> Iterator[str]:
    for row in rows[: shape["B"]]:
        yield from row.families("k" in shape["filters"], "p" in shape["filters"])


def cuts(arguments: Sequence[Argument]) -> dict[str, Cut]:
    return {"B": along(arguments, "B"), "V": partial(_cut_columns, arguments)}


def _cut_columns(arguments: Sequence[Argument], args: Args, index: torch.Tensor) -> Iterator[Args]:
    """With k and p as they are, and then moved so that they cut between the same tokens."""
    cut = dict(take(arguments, args, "V", index))
    logits, k, p = args["logits"].float(), args["k"], args["p"]
    if k is not None:
        cut["k"] = k.clamp(max=len(index))
    yield cut
    if len(logits) == 0 or logits.isnan().any() or not cut["logits"].isfinite().any(1).all():
        return
    rank = logits.argsort(dim=1, descending=True, stable=True).argsort(1)[:, index]
    moved = dict(cut)
    if k is not None:
        moved["k"] = (rank < k[:, None]).sum(1).clamp(min=1).int()
    if p is not None:
        moved["p"] = p.clone()
        for row in ((p > 0) & (p < 1)).nonzero().flatten().tolist():
            left = 0 if k is None else int(moved["k"][row])
            mass = prefix_mass(cut["logits"][row].float().numpy(), left or len(index))
            nucleus = int((rank[row] < _nucleus(args, row)).sum().clamp(1, len(mass) - 1))
            moved["p"][row] = (mass[nucleus - 1] + mass[nucleus]) / 2
    yield moved


def _nucleus(args: Args, row: int) -> int:
    logits, k, p = args["logits"][row].float(), args["k"], args["p"]
    left = len(logits) if k is None else int(k[row])
    if p is None or p[row] == 1:
        return left
    return max(int(prefix_mass(logits.numpy(), left).searchsorted(float(p[row]))), 1)


def standouts(args: Args, axis: str, fault: Fault) -> Iterator[torch.Tensor]:
    row = fault.row or 0
    if axis == "V" and len(args["logits"]) and not args["logits"][row].isnan().any():
        yield from by_interest(args["logits"][row], _nucleus(args, row))


def simpler(args: Args) -> Iterator[Args]:
    logits, k, p = args["logits"], args["k"], args["p"]
    for simple in simpler_scores(logits):
        yield {**args, "logits": simple}
    if p is not None:
        for value in (0.5, 0.9, 0.1):
            yield {**args, "p": torch.full_like(p, value)}
    if k is not None:
        for smaller in (torch.ones_like(k), torch.full_like(k, 2), (k + 1) // 2, k - 1):
            yield {**args, "k": smaller}
