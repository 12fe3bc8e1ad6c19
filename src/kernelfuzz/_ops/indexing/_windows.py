"""What the operations with windows share: cutting columns, and checking a selection."""

from collections.abc import Iterator, Sequence

import torch

from kernelfuzz._core.case import Args
from kernelfuzz._core.errors import Fault
from kernelfuzz._core.operation import Argument, take
from kernelfuzz._core.picture import Picture, ranking
from kernelfuzz.oracles.window_top_k import SelectionContract


def bounds(rows: str) -> tuple[Argument, Argument]:
    ks, ke = (Argument(name=name, axes=(rows,), types=(torch.int32,)) for name in ("ks", "ke"))
    return ks, ke


def cut_columns(
    arguments: Sequence[Argument], axis: str, args: Args, index: torch.Tensor
) -> Iterator[Args]:
    """Windows keep the columns that are left of them; k stays, or shrinks with the window."""
    cut = dict(take(arguments, args, axis, index))
    ks, ke = (torch.searchsorted(index, args[name].long()).int() for name in ("ks", "ke"))
    cut["ks"], cut["ke"] = (
        ks,
        torch.where(args["ke"] < args["ks"], ks + args["ke"] - args["ks"], ke),
    )
    yield cut
    if "k" in args and len(ks):
        before, after = (int((a["ke"] - a["ks"]).max()) for a in (args, cut))
        for k in dict.fromkeys((args["k"] - before + after, after // 2, 1)):
            if 1 <= k < args["k"]:
                yield {**cut, "k": k}


def around_window(args: Args, width: int, fault: Fault) -> Iterator[torch.Tensor]:
    """Orders of the columns that put the failing window's edges first."""
    if len(args["ks"]):
        start, stop = (args[name][fault.row or 0] for name in ("ks", "ke"))
        from_start, from_stop = ((torch.arange(width) + 0.5 - edge).abs() for edge in (start, stop))
        for distance in (torch.minimum(from_start, from_stop), from_start, from_stop):
            yield distance.argsort(stable=True)


def canonical_ids(args: Args, ids: torch.Tensor, contract: SelectionContract) -> torch.Tensor:
    if contract.indices == "absolute":
        ids = torch.where(ids >= 0, ids - args["ks"][:, None], ids)
    return ids.sort().values if contract.order == "any" else ids


def difference(leeway: str, args: Args, one: torch.Tensor, other: torch.Tensor) -> str:
    return "order" if (one.sort().values == other.sort().values).all() else leeway


def selection_picture(
    args: Args, scores: torch.Tensor, ids: torch.Tensor, contract: SelectionContract, row: int
) -> Picture:
    """`scores` are those of the one row."""
    start, stop = int(args["ks"][row]), int(args["ke"][row])
    chosen = canonical_ids(args, ids, contract)[row]
    window = scores[start:stop]
    taken = torch.isin(torch.arange(len(window), device=ids.device), chosen)
    what, due = f"The scores of row {row} in [{start}, {stop})", min(args["k"], len(window))
    return ranking(what, window, taken, due, due, first=start)


def selection_assertions(contract: SelectionContract) -> str:
    """For a script that has `low` and `high`, the range of each score."""
    base = "start" if contract.indices == "absolute" else "0"
    return f"""\
for row, (start, stop) in enumerate(zip(ks.tolist(), ke.tolist())):
    length = max(stop - start, 0)
    ids, padding = out[row, :length].long() - {base}, out[row, length:]
    if low[row, start : start + length].isnan().any():
        continue
    assert ((ids >= 0) & (ids < length)).all(), f"row {{row}} leaves its window: {{out[row]}}"
    assert (padding == -1).all(), f"row {{row}} is not padded with -1: {{out[row]}}"
    assert len(ids.unique()) == len(ids), f"row {{row}} has an index twice: {{out[row]}}"
    if length > k:
        best_left = low[row, start:stop].index_fill(0, ids, -inf).max()
        worst = high[row, start:stop][ids].min()
        assert worst >= best_left, f"row {{row}} chooses {{worst}} but leaves out {{best_left}}"
"""
