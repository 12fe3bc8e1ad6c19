"""A finding's picture as data, which travels in reports, and the kinds that operations draw."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch

from kernelfuzz._core.numbers import shortest

State = Literal["good", "bad", "missing", "plain", "outside"]

# What a reader takes in at a glance.
MOST_BARS, MOST_ROWS, MOST_COLUMNS = 24, 12, 32


@dataclass(frozen=True)
class Mark:
    """A bar or a cell."""

    state: State
    label: str = ""  # under a bar, or in a cell
    text: str = ""  # over a bar, or when the pointer rests on a cell
    height: float = 0  # from 0 to 1
    expected: list[float] = field(default_factory=list)  # the lowest and highest right height


@dataclass(frozen=True)
class Picture:
    """Bars, or else a grid of cells."""

    caption: str
    legend: dict[str, str]  # by state
    bars: list[Mark] = field(default_factory=list)
    cuts: dict[str, int] = field(default_factory=dict)  # lines, by the number of bars before them
    cells: list[list[Mark]] = field(default_factory=list)
    rows: list[str] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)


def _around(places: Iterable[int], length: int) -> list[int]:
    """The positions nearest to these, as many as there is room for."""
    distance = (torch.arange(length)[:, None] - torch.tensor([*places]) + 0.5).abs().amin(1)
    return sorted(distance.argsort(stable=True)[:MOST_BARS].tolist())


def ranking(
    what: str, scores: torch.Tensor, chosen: torch.Tensor, fewest: int, most: int, first: int = 0
) -> Picture:
    """One row, best first. A right answer takes from `fewest` to `most` of the best."""
    scores, chosen = scores.double().cpu().nan_to_num(-math.inf, math.inf, -math.inf), chosen.cpu()
    order = (~chosen).int().argsort(stable=True)  # among equals, the chosen come first
    order = order[scores[order].argsort(descending=True, stable=True)]
    rank, taken = torch.arange(len(order)), chosen[order]
    surplus, lacking = taken & (rank >= most), ~taken & (rank < fewest)
    actual = int(rank[taken].max()) + 1 if taken.any() else 0
    wrong = [int(rank[mask][0]) for mask in (surplus, lacking) if mask.any()]
    shown = _around([0, fewest, most, actual, *wrong], len(order))
    levels = torch.unique(scores[order[shown]], return_inverse=True)[1]
    bars, places = [], []
    for before, at, level in zip([-1, *shown], shown, levels.tolist(), strict=False):
        if at > before + 1:
            bars.append(Mark("outside", f"+{at - before - 1:,}"))
            places.append(at - 1)
        state: State = "good" if taken[at] else "plain"
        state = "bad" if surplus[at] else "missing" if lacking[at] else state
        text = f"{shortest(np.float32(scores[order[at]].item())):.9g}"
        height = (level + 1) / (int(levels.max()) + 1)
        bars.append(Mark(state, str(first + int(order[at])), text, height))
        places.append(at)
    if shown and shown[-1] < len(order) - 1:
        bars.append(Mark("outside", f"+{len(order) - 1 - shown[-1]:,}"))
    cutoffs = {"earliest cutoff": fewest, "latest cutoff": most}
    cutoffs = {"expected cutoff": fewest} if fewest == most else cutoffs
    cutoffs["actual cutoff"] = actual
    return Picture(
        f"{what}, sorted, with each one's index. Heights keep the order but not the scale.",
        {
            "good": "kept",
            "plain": "dropped",
            "bad": "kept, but should be dropped",
            "missing": "dropped, but should be kept",
        },
        bars,
        {n: sum(at < cutoff for at in places) for n, cutoff in cutoffs.items()},
    )


def frequencies(what: str, counts: torch.Tensor, low: torch.Tensor, high: torch.Tensor) -> Picture:
    """How often each token was drawn, against the range of its probability."""
    counts, low, high = (t.double().cpu() for t in (counts, low, high))
    order = (high + (counts > 0) * 1e-300).argsort(descending=True, stable=True)
    order = order[: int(((high > 0) | (counts > 0)).sum())]
    groups = list(order[:MOST_BARS, None])
    if len(order) > MOST_BARS:  # the head one by one, and then ever longer stretches of the tail
        head = MOST_BARS // 2
        edges = torch.logspace(math.log2(head), math.log2(len(order)), head + 1, 2).round().long()
        groups = list(order.tensor_split(sorted({*range(1, head), *edges[:-1].tolist()})))
    draws = float(counts.sum())
    table = [[float(t[g].sum()) for t in (counts, low * draws, high * draws)] for g in groups]
    top, bars = max(max(row) for row in table), []
    for group, (seen, least, most) in zip(groups, table, strict=True):
        # Four standard deviations pick the colour; the verdict had its own, stricter, test.
        state: State = "bad" if seen > most + 4 * math.sqrt(most) else "good"
        state = "missing" if seen < least - 4 * math.sqrt(least) else state
        label = str(int(group)) if len(group) == 1 else f"{len(group):,} more"
        due = min(max(seen, least), most)
        text = f"{seen:,.0f} for {due:,.0f}"
        bars.append(Mark(state, label, text, seen / top, [least / top, most / top]))
    return Picture(
        f"{what}: the observed count of each token in {draws:,.0f} draws. Lines mark the expected.",
        {"good": "as expected", "bad": "drawn too often", "missing": "drawn too seldom"},
        bars,
    )


def _blocks(length: int, most: int) -> list[slice]:
    step = max(-(-length // most), 1)
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def _names(blocks: Sequence[slice]) -> list[str]:
    return [f"{b.start}" if b.stop == b.start + 1 else f"{b.start}–{b.stop - 1}" for b in blocks]


def error_map(
    actual: torch.Tensor,
    expected: torch.Tensor,
    bound: torch.Tensor,
    window: torch.Tensor,
    off: torch.Tensor | None = None,
    name: str = "out",
) -> Picture:
    """Which elements are `off`; by default, those in the window that are beyond their bound."""
    if off is None:
        off = window & ~((actual.double() - expected).abs() <= bound)
    width = actual.shape[-1] if actual.ndim else 1
    actual, expected, bound, window, off = (
        t.cpu().expand(actual.shape).reshape(-1, width)
        for t in (actual.double(), expected, bound, window, off)
    )
    rows, columns = _blocks(len(off), MOST_ROWS), _blocks(width, MOST_COLUMNS)

    def cell(r: slice, c: slice) -> Mark:
        if not (off[r, c] | window[r, c]).any():
            return Mark("outside")
        wrong = bool(off[r, c].any())
        down, along = (off if wrong else window)[r, c].nonzero()[0].tolist()
        i, j = r.start + down, c.start + along
        text = f"{name}[{i}, {j}] is {actual[i, j]:.9g}, for {expected[i, j]:.9g}"
        text += f" ± {bound[i, j]:.3g}"
        label = f"{actual[i, j]:.4g}" + (f"\nnot {expected[i, j]:.4g}" if wrong else "")
        return Mark("bad" if wrong else "good", label if off[r, c].numel() == 1 else "", text)

    return Picture(
        f"The error map of {name}: {int(off.sum()):,} of {off.numel():,} elements are off.",
        {"good": "right", "bad": "beyond its bound", "outside": "unspecified"},
        cells=[[cell(r, c) for c in columns] for r in rows],
        rows=_names(rows),
        columns=_names(columns),
    )
