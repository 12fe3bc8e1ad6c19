"""What the operations with windows share: their bounds, and the verdict on a selection."""

from collections.abc import Iterator

import torch

from kernelfuzz._core import roles
from kernelfuzz._core.argument import Argument
from kernelfuzz._core.callbacks import Callback
from kernelfuzz._core.case import Args
from kernelfuzz._core.picture import Picture, ranking
from kernelfuzz._core.verdict import Outputs, Verdict
from kernelfuzz._ops.arguments import scalar, tensor
from kernelfuzz.oracles.window_top_k import SelectionContract

K = scalar(int, least=1, most=2**20)


def bounds(rows: str, columns: str) -> dict[str, Argument]:
    return {
        "ks": tensor(rows, role=roles.Offsets(columns)),
        "ke": tensor(rows, role=roles.Offsets(columns, after="ks")),
    }


def fewer_columns(args: Args, index: torch.Tensor, keep: Callback) -> Iterator[Args]:
    """k stays, or shrinks with the window."""
    yield (kept := keep(args, index))
    if len(args["ks"]):
        before, after = (int((one["ke"] - one["ks"]).max()) for one in (args, kept))
        for k in dict.fromkeys((args["k"] - before + after, after // 2, 1)):
            if 1 <= k < args["k"]:
                yield {**kept, "k": k}


def around_window(args: Args, width: int, row: int) -> Iterator[torch.Tensor]:
    """Orders of the columns that put the failing window's edges first."""
    if len(args["ks"]):
        start, stop = (args[name][row] for name in ("ks", "ke"))
        from_start, from_stop = ((torch.arange(width) + 0.5 - edge).abs() for edge in (start, stop))
        for distance in (torch.minimum(from_start, from_stop), from_start, from_stop):
            yield distance.argsort(stable=True)


def verdict(judge: Callback, script: Callback, picture: Callback, leeway: str) -> Verdict:
    def difference(one: Outputs, other: Outputs) -> str:
        same = (one["out"].sort().values == other["out"].sort().values).all()
        return "order" if same else leeway

    return Verdict(
        judge,
        canonical=_canonical,
        script=script,
        picture=picture,
        leeway=leeway,
        difference=difference,
    )


def _canonical(args: Args, out: torch.Tensor, contract: SelectionContract) -> Outputs:
    if contract.indices == "absolute":
        out = torch.where(out >= 0, out - args["ks"][:, None], out)
    return {"out": out.sort().values if contract.order == "any" else out}


def selection_picture(
    args: Args, scores: torch.Tensor, ids: torch.Tensor, contract: SelectionContract, row: int
) -> Picture:
    """`scores` are those of the one row."""
    start, stop = int(args["ks"][row]), int(args["ke"][row])
    chosen = _canonical(args, ids, contract)["out"][row]
    window = scores[start:stop]
    taken = torch.isin(torch.arange(len(window), device=ids.device), chosen)
    what, due = f"The scores of row {row} in [{start}, {stop})", min(args["k"], len(window))
    return ranking(what, window, taken, due, due, first=start)


def selection_script(contract: SelectionContract) -> str:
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
