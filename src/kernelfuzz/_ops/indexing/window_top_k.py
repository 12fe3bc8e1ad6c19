"""The description of `window_top_k`."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.random import Generator

from kernelfuzz._core.case import Args
from kernelfuzz._core.errors import Fault
from kernelfuzz._core.operation import Shape
from kernelfuzz._core.picture import Picture
from kernelfuzz._inputs.choices import choose, some
from kernelfuzz._inputs.rows import FLOAT, LOGIT_EDITS, draw_row
from kernelfuzz._inputs.scores import by_interest, simpler_scores
from kernelfuzz._inputs.sizes import ROWS, SOME_ROWS, WIDE_WIDTHS, WIDTHS, edges, size
from kernelfuzz._inputs.windows import top_k, windows
from kernelfuzz._ops.arguments import tensor
from kernelfuzz._ops.define import operation
from kernelfuzz._ops.indexing import _windows
from kernelfuzz.oracles import window_top_k as oracle
from kernelfuzz.oracles.formats import INDICES

_OUTSIDE = {"winners": float(FLOAT.max), "NaN": np.nan, "+inf": np.inf}
# A decode step in service: a batch of long contexts, under a k that models use. Libraries keep
# paths for this alone, and three sizes that are drawn apart would seldom meet there.
_SERVING = {
    "R": (SOME_ROWS[1:], (40, 48, 64, 65, 96, 128)),
    "L": ((*edges(16384, 32768), 20000, 24576), (65536, 65537, 100000, 131072, 163840)),
    "k": ((512, 1024, 2048),),
}


def shapes(rng: Generator, shape: Shape, contract: oracle.TopKContract) -> Shape:
    if rng.random() < 1 / 5:
        return shape | {axis: size(rng, contract, axis, *some) for axis, some in _SERVING.items()}
    return shape | {"k": top_k(rng, contract, shape["L"])}


def windowed_rows(
    rng: Generator, shape: Shape, contract: oracle.TopKContract, device: torch.device
) -> Args:
    count, width, k = (shape[name] for name in ("R", "L", "k"))
    edits = (*LOGIT_EDITS, "crowded at the cutoff", "+inf", *["NaN", "NaN"] * contract.nan_rows)
    rows = [draw_row(rng, edits) for _ in some(rng, min(count, 4))]
    bounds = windows(rng, contract, len(rows), count, width, k)
    # Each row's values start at column L here, and are slid to where its window starts.
    distinct = np.zeros((len(rows), 2 * width), np.float32)
    for values, row, length in zip(distinct, rows, bounds.lengths, strict=True):
        values[width : width + length] = row.values(length, (k,))
    ks, ke = bounds.ks.to(device), bounds.ke.to(device)
    slid = torch.from_numpy(distinct).to(device).unfold(1, width, 1)
    scores = slid[bounds.which.to(device), width - ks]
    scores.masked_fill_(
        ~oracle.window_mask(ks, ke, width), _OUTSIDE[choose(rng, "outside", _OUTSIDE)]
    )
    return {"scores": scores, "ks": ks, "ke": ke}


def priorities(args: Args, axis: str, row: int) -> Iterator[torch.Tensor]:
    if axis == "L" and len(args["ks"]):
        inside = oracle.in_window(args)[row] & ~args["scores"][row].isnan()
        yield from by_interest(args["scores"][row].masked_fill(~inside, -torch.inf), args["k"])
        yield from _windows.around_window(args, len(inside), row)


def simpler(args: Args) -> Iterator[Args]:
    scores, inside = args["scores"], oracle.in_window(args)
    for simple in simpler_scores(scores.masked_fill(~inside, -torch.inf)):
        yield {**args, "scores": torch.where(inside, simple, scores)}
    for value in (0, 100):
        yield {**args, "scores": scores.masked_fill(~inside, value)}


def script(contract: oracle.TopKContract) -> str:
    return "low = high = scores\n" + _windows.selection_script(contract)


def picture(args: Args, out: torch.Tensor, contract: oracle.TopKContract, fault: Fault) -> Picture:
    row = fault.row or 0
    return _windows.selection_picture(args, args["scores"][row], out, contract, row)


operation(
    "window_top_k",
    summary="the k largest scores in each row's window",
    arguments={
        "scores": tensor("R", "L", readable=oracle.in_window),
        **_windows.bounds("R", "L"),
        "k": _windows.K,
    },
    outputs={"out": tensor("R", "k", dtypes=INDICES)},
    batch="R",
    long_axis="L",
    contract=oracle.TopKContract,
    verdict=_windows.verdict(oracle.judge, script, picture, "the tie rule"),
    inputs=[windowed_rows],
    shared_inputs=False,
    sizes={"R": ROWS, "L": (*WIDTHS, WIDE_WIDTHS)},
    shapes=shapes,
    shrink={"L": _windows.fewer_columns},
    priorities=priorities,
    simpler=simpler,
)
