"""The k largest of each window: no score that is left out may beat one that is chosen."""

import math
from dataclasses import dataclass
from typing import Literal

import torch

from kernelfuzz._core.case import Args, first_index
from kernelfuzz._core.contract import Contract
from kernelfuzz._core.errors import Failure, Kind
from kernelfuzz.oracles._ranking import row_chunks, traits


@dataclass(frozen=True, kw_only=True)
class WindowContract(Contract):
    starts: Literal["any", "zero"] = "any"  # decode kernels take no ks
    negative_lengths: bool = False  # ke < ks, as graph padding gives, counts as empty

    def excludes(self, args: Args) -> str | None:
        if self.starts == "zero" and args["ks"].any():
            return "the contract takes only windows that start at 0"
        if not self.negative_lengths and (args["ke"] < args["ks"]).any():
            return "the contract does not take ke < ks"
        return None


@dataclass(frozen=True, kw_only=True)
class SelectionContract(WindowContract):
    indices: Literal["relative", "absolute"] = "relative"
    order: Literal["any", "by_index", "by_score"] = "any"


@dataclass(frozen=True, kw_only=True)
class TopKContract(SelectionContract):
    ties: Literal["any", "first"] = "any"
    nan_rows: bool = False  # a window with NaN may give any of its own positions, or -1

    def excludes(self, args: Args) -> str | None:
        if not self.nan_rows and (args["scores"].isnan() & in_window(args)).any():
            return "the contract does not take NaN inside a window"
        return super().excludes(args)


def window_mask(ks: torch.Tensor, ke: torch.Tensor, width: int) -> torch.Tensor:
    columns = torch.arange(width, device=ks.device)
    return (columns >= ks[:, None]) & (columns < ke[:, None])


def in_window(args: Args) -> torch.Tensor:
    return window_mask(args["ks"], args["ke"], args["scores"].shape[1])


def judge(args: Args, out: torch.Tensor, contract: TopKContract) -> None:
    scores = args["scores"]
    for rows in row_chunks(*scores.shape):
        judge_selection(args, rows, scores[rows], scores[rows], out[rows], contract)


def judge_selection(
    args: Args,
    rows: slice,
    low: torch.Tensor,
    high: torch.Tensor,
    ids: torch.Tensor,
    contract: SelectionContract,
) -> None:
    """Each score lies from `low` to `high`; only those that may be equal can change places."""
    ks, ke, width = args["ks"][rows, None], args["ke"][rows, None], low.shape[1]
    window = window_mask(ks[:, 0], ke[:, 0], width)
    sound = ~(low.isnan() & window).any(1, keepdim=True)
    given = ids != -1
    columns = ids.long() + (ks if contract.indices == "relative" else 0)
    inside = given & (columns >= ks) & (columns < ke)
    due = torch.arange(ids.shape[1], device=ids.device) < ke - ks

    # Column `width` collects whatever is no position.
    named, columns = columns, torch.where(inside, columns, width)
    times = torch.zeros(len(ids), width + 1, dtype=torch.int32, device=ids.device)
    times.scatter_add_(1, columns, inside.int())
    low, high, window = (torch.nn.functional.pad(t, (0, 1)) for t in (low, high, window))
    left_out = window & (times == 0)
    best_left = torch.where(left_out, low, -math.inf).amax(1, keepdim=True)
    chosen = high.gather(1, columns)

    problems: dict[tuple[Kind, str], torch.Tensor] = {
        ("invalid", "gives an index outside the window"): given & ~inside,
        ("invalid", "gives an index twice"): times.gather(1, columns) > 1,
        ("invalid", "gives -1 where an index is due"): sound & due & ~given,
        ("wrong", "leaves out a better score than it chooses"): sound
        & inside
        & (chosen < best_left),
    }
    if getattr(contract, "ties", "any") == "first":
        waiting = left_out & (low == best_left)
        first_waiting = torch.where(waiting.any(1), waiting.int().argmax(1), width)[:, None]
        late = sound & inside & (chosen == best_left) & (columns > first_waiting)
        problems["wrong", "breaks a tie against the lower index"] = late
    if contract.order != "any":
        backwards = columns < columns.roll(1, 1)
        if contract.order == "by_score":
            backwards = low.gather(1, columns) > chosen.roll(1, 1)
        backwards[:, 0] = False
        problems["wrong", "gives its indices out of order"] = sound & inside & backwards
    table = torch.stack(list(problems.values()))
    if not table.any():
        return

    problem, row, slot = first_index(table)
    (kind, cause), number = list(problems)[problem], rows.start + row
    message = (
        f"out[{number}, {slot}] is {int(ids[row, slot])}, with the window "
        f"[{int(ks[row])}, {int(ke[row])}) and k={ids.shape[1]}: it {cause} "
        f"({int(table[problem, row].sum())} of the row's slots)"
    )
    shown = [int(named[row, slot]), int(ks[row]), int(ke[row]) - 1]
    if kind == "wrong" and left_out[row].any():
        rival = int((left_out[row] & (low[row] == best_left[row])).int().argmax())
        shown.insert(1, rival)
        message += (
            f"; column {int(columns[row, slot])} scores {float(chosen[row, slot]):.9g}, "
            f"and column {rival}, which is left out, {float(best_left[row]):.9g}"
        )
    special = traits(low[row][window[row]], float(best_left[row]))
    special |= {"late start"} if ks[row] > 0 else set()
    special |= {"short window"} if not left_out[row].any() else set()
    at = {"L": shown, "N": shown, "k": [slot]}
    raise Failure(kind, cause, message, row=number, traits=special, at=at)
