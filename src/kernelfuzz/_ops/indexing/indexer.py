"""The description of `indexer`."""

import torch
from numpy.random import Generator

from kernelfuzz._core.case import Args
from kernelfuzz._core.errors import Fault
from kernelfuzz._core.operation import Shape
from kernelfuzz._core.picture import Picture
from kernelfuzz._core.values import literal
from kernelfuzz._inputs.choices import pick
from kernelfuzz._inputs.shapes import ROWS_BEFORE
from kernelfuzz._inputs.windows import top_k
from kernelfuzz._ops.arguments import scalar, tensor
from kernelfuzz._ops.define import operation
from kernelfuzz._ops.indexing import _logits, _windows
from kernelfuzz.oracles import indexer as oracle
from kernelfuzz.oracles.formats import FP8, INDICES


def shapes(rng: Generator, shape: Shape, contract: oracle.IndexerContract) -> Shape:
    rows = _logits.dense_shapes(rng, shape, contract)["M"]
    # In a huge batch, chunks of a row or two would take thousands of launches.
    chunked = "chunk_rows" not in shape and ROWS_BEFORE not in shape
    chunk_rows = max(pick(rng, (rows // 5, rows // 2, rows - 1, rows)), 1) if chunked else None
    return shape | {"k": top_k(rng, contract, shape["N"]), "chunk_rows": chunk_rows}


def script(args: Args, contract: oracle.IndexerContract) -> str:
    if not len(args["q"]):
        return "assert len(out) == 0\n"
    # Rounding to fp32 keeps their order, so it can only excuse.
    low, high = (literal(end.float()) for end in oracle.scores(args, contract))
    return (
        "# The range of each logit, by float64 arithmetic and what rounding can explain.\n"
        f"low = torch.tensor({low}, device=device).float()\n"
        f"high = torch.tensor({high}, device=device).float()\n"
    ) + _windows.selection_script(contract)


def picture(
    args: Args, out: torch.Tensor, contract: oracle.IndexerContract, fault: Fault
) -> Picture:
    (low, high), row = oracle.scores(args, contract), fault.row or 0
    return _windows.selection_picture(args, (low[row] + high[row]) / 2, out, contract, row)


operation(
    "indexer",
    summary="mqa_logits, then window_top_k",
    arguments={
        **_logits.dense_arguments(FP8),
        "k": _windows.K,
        "chunk_rows": scalar(int, keyword=True, least=1),
    },
    outputs={"out": tensor("M", "k", dtypes=INDICES)},
    batch="M",
    long_axis="N",
    contract=oracle.IndexerContract,
    legal=oracle.check,
    verdict=_windows.verdict(
        oracle.judge, script, picture, "the tie rule, or the rounding of the logits"
    ),
    inputs=[_logits.windowed_keys],
    shared_inputs=False,
    sizes=_logits.SIZES,
    shapes=shapes,
    cost=lambda shape: _logits.cost(shape) + shape["M"] * shape["k"],
    shrink={"N": _windows.fewer_columns},
    priorities=_logits.window_edges,
    simpler=_logits.one_head,
)
