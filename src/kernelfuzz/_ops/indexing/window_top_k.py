"""The record of `window_top_k`."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from hypothesis import strategies as st

from kernelfuzz._core.case import Args
from kernelfuzz._core.errors import Fault
from kernelfuzz._core.operation import Argument, Operation, Shape, along
from kernelfuzz._inputs.corners import vast
from kernelfuzz._inputs.rows import FLOAT, LOGIT_EDITS, Row, rows
from kernelfuzz._inputs.scores import by_interest, simpler_scores
from kernelfuzz._inputs.sizes import ROWS, SOME_ROWS, WIDE_WIDTHS, WIDTHS, edges, size
from kernelfuzz._inputs.windows import Windows, top_k, windows
from kernelfuzz._ops.indexing import _windows
from kernelfuzz.oracles import window_top_k as oracle

ARGUMENTS = (
    Argument(name="scores", axes=("R", "L"), types=(torch.float32,), vast=True),
    *_windows.bounds("R"),
    Argument(name="k", types=(int,)),
)
_OUTSIDE = {"winners": float(FLOAT.max), "NaN": np.nan, "+inf": np.inf}
# A decode step in service: a batch of long contexts, under a k that models use. Libraries keep
# paths for this alone, and three sizes that are drawn apart would seldom meet there.
_SERVING = {
    "R": (SOME_ROWS[1:], (40, 48, 64, 65, 96, 128)),
    "L": ((*edges(16384, 32768), 20000, 24576), (65536, 65537, 100000, 131072, 163840)),
    "k": ((512, 1024, 2048),),
}


@dataclass(frozen=True)
class Recipe:
    shape: Shape
    rows: list[Row]
    windows: Windows
    outside: str

    def expand(self, device: torch.device) -> Args:
        count, width, k = (self.shape[name] for name in ("R", "L", "k"))
        bounds = self.windows.expand(count, width, k)
        # Each row's values start at column L here, and are slid to where its window starts.
        distinct = np.zeros((len(self.rows), 2 * width), np.float32)
        for values, row, length in zip(distinct, self.rows, bounds.lengths, strict=False):
            values[width : width + length] = row.values(length, (k,))
        ks, ke = bounds.ks.to(device), bounds.ke.to(device)
        slid = torch.from_numpy(distinct).to(device).unfold(1, width, 1)
        scores = slid[bounds.which.to(device), width - ks]
        scores.masked_fill_(~oracle.window_mask(ks, ke, width), _OUTSIDE[self.outside])
        return {"scores": scores, "ks": ks, "ke": ke, "k": k}

    def families(self) -> Iterator[str]:
        yield from (*self.windows.families(), f"outside: {self.outside}")
        for row in self.rows[: self.shape["R"]]:
            yield from row.families()


@st.composite
def shapes(draw: st.DrawFn, contract: oracle.TopKContract) -> Shape:
    if draw(st.integers(0, 4)) == 4:
        return {axis: draw(size(contract, axis, *classes)) for axis, classes in _SERVING.items()}
    width = draw(size(contract, "L", *WIDTHS, WIDE_WIDTHS))
    return {"R": draw(size(contract, "R", *ROWS)), "L": width, "k": draw(top_k(contract, width))}


@st.composite
def recipes(draw: st.DrawFn, shape: Shape, contract: oracle.TopKContract) -> Recipe:
    edits = (*LOGIT_EDITS, "crowded at the cut", "+inf", *["NaN", "NaN"] * contract.nan_rows)
    distinct = draw(st.lists(rows(edits), min_size=1, max_size=min(max(shape["R"], 1), 4)))
    outside = draw(st.sampled_from(list(_OUTSIDE)))
    return Recipe(shape, distinct, draw(windows(contract, len(distinct))), outside)


def standouts(args: Args, axis: str, fault: Fault) -> Iterator[torch.Tensor]:
    if axis == "L" and len(args["ks"]):
        row = fault.row or 0
        inside = oracle.readable(args)["scores"][row] & ~args["scores"][row].isnan()
        yield from by_interest(args["scores"][row].masked_fill(~inside, -torch.inf), args["k"])
        yield from _windows.around_window(args, len(inside), fault)


def simpler(args: Args) -> Iterator[Args]:
    scores, inside = args["scores"], oracle.readable(args)["scores"]
    for simple in simpler_scores(scores.masked_fill(~inside, -torch.inf)):
        yield {**args, "scores": torch.where(inside, simple, scores)}
    for value in (0, 100):
        yield {**args, "scores": scores.masked_fill(~inside, value)}


OPERATION = Operation(
    name="window_top_k",
    summary="the k largest scores in each row's window",
    arguments=ARGUMENTS,
    contract=oracle.TopKContract,
    shapes=shapes,
    recipes=recipes,
    corners=lambda contract: vast(shapes(contract), contract, "R", "L"),
    work=lambda shape: shape["R"] * (shape["L"] + shape["k"]),
    check=oracle.check,
    excludes=oracle.excludes,
    judge=oracle.judge,
    readable=oracle.readable,
    canonical=_windows.canonical_ids,
    cuts={
        "R": along(ARGUMENTS, "R"),
        "L": lambda args, index: _windows.cut_columns(ARGUMENTS, "L", args, index),
    },
    standouts=standouts,
    simpler=simpler,
    assertions=lambda args, contract: (
        "low = high = scores\n" + _windows.selection_assertions(contract)
    ),
    picture=lambda args, outputs, contract, fault: _windows.selection_picture(
        args, args["scores"][fault.row or 0], outputs[0], contract, fault.row or 0
    ),
    leeway="the tie rule",
    difference=partial(_windows.difference, "the tie rule"),
)
