"""The record of `indexer`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from hypothesis import strategies as st

from kernelfuzz._core.case import Args
from kernelfuzz._core.errors import Fault, SetupError
from kernelfuzz._core.operation import Argument, Operation, Shape, dtypes
from kernelfuzz._core.picture import Picture
from kernelfuzz._core.values import literal
from kernelfuzz._inputs.corners import vast
from kernelfuzz._inputs.quantised import HEAD_SIZES
from kernelfuzz._inputs.sizes import option
from kernelfuzz._inputs.windows import top_k
from kernelfuzz._ops.indexing import _windows, mqa_logits
from kernelfuzz.oracles import indexer as oracle
from kernelfuzz.oracles import mqa_logits as logits_oracle
from kernelfuzz.oracles.formats import FP8
from kernelfuzz.oracles.window_top_k import excludes_windows

ARGUMENTS = (
    *mqa_logits.positional(FP8),
    Argument(name="k", types=(int,)),
    Argument(name="chunk_rows", types=(int,), keyword=True),
)
_LEEWAY = "the tie rule, or the rounding of the logits"


@st.composite
def shapes(draw: st.DrawFn, contract: oracle.IndexerContract) -> Shape:
    shape = draw(mqa_logits.dense_shapes(dtypes(OPERATION, contract), contract))
    shape["k"] = draw(top_k(contract, shape["N"]))
    if draw(option(contract, "chunk_rows")):
        rows = shape["M"]
        shape["chunk_rows"] = max(draw(st.sampled_from((rows // 5, rows // 2, rows - 1, rows))), 1)
    return shape


def check(args: Args) -> None:
    logits_oracle.check(args)
    if args.get("chunk_rows") == 0:
        raise SetupError("chunk_rows should be at least 1")


def assertions(args: Args, contract: oracle.IndexerContract) -> str:
    parts = list(logits_oracle.answers(args, contract.accumulator_bits))
    if not parts:
        return "assert len(out) == 0\n"
    answer = logits_oracle.joined(parts)
    # Rounding to fp32 keeps their order, so it can only excuse.
    low, high = (literal(answer.logits + sign * answer.bound) for sign in (-1, 1))
    return (
        "# The range of each logit, by float64 arithmetic and what rounding can explain.\n"
        f"low = torch.tensor({low}, device=device).float()\n"
        f"high = torch.tensor({high}, device=device).float()\n"
    ) + _windows.selection_assertions(contract)


def picture(
    args: Args, outputs: Sequence[torch.Tensor], contract: oracle.IndexerContract, fault: Fault
) -> Picture:
    answer = logits_oracle.joined(list(logits_oracle.answers(args, contract.accumulator_bits)))
    row = fault.row or 0
    return _windows.selection_picture(args, answer.logits[row], outputs[0], contract, row)


OPERATION: Operation = Operation(
    name="indexer",
    summary="mqa_logits, then window_top_k",
    arguments=ARGUMENTS,
    contract=oracle.IndexerContract,
    dtypes=FP8[:1],
    usual_sizes=HEAD_SIZES,
    shapes=shapes,
    recipes=mqa_logits.recipes,
    # Chunks of a row or two would take thousands of launches.
    corners=lambda contract: vast(shapes(replace(contract, options=())), contract, "M", "N"),
    work=lambda shape: mqa_logits.work(shape) + shape["M"] * shape["k"],
    check=check,
    excludes=excludes_windows,
    judge=oracle.judge,
    canonical=_windows.canonical_ids,
    cuts=mqa_logits.cuts(ARGUMENTS),
    standouts=mqa_logits.standouts,
    simpler=mqa_logits.simpler_queries,
    assertions=assertions,
    picture=picture,
    leeway=_LEEWAY,
    difference=partial(_windows.difference, _LEEWAY),
)
