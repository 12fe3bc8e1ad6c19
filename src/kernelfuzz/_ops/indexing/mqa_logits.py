"""The description of `mqa_logits`."""

import torch
from numpy.random import Generator

from kernelfuzz._core.operation import Shape
from kernelfuzz._ops.arguments import tensor
from kernelfuzz._ops.define import operation
from kernelfuzz._ops.indexing import _logits
from kernelfuzz.oracles import mqa_logits as oracle
from kernelfuzz.oracles.formats import FP8


def shapes(rng: Generator, shape: Shape, contract: oracle.LogitsContract) -> Shape:
    packed = shape["q.dtype"] == torch.uint8
    if packed:  # D counts bytes, and MXFP4 has two elements in each
        shape["D"] = contract.nearest("D", min(shape["D"], 64))
    exponents = dict.fromkeys(("q_exponents", "kv_exponents"), packed or None)
    return _logits.dense_shapes(rng, shape, contract) | exponents


operation(
    "mqa_logits",
    summary="the sparse-attention indexer's FP8 logits",
    arguments={
        **_logits.dense_arguments((*FP8, torch.uint8)),
        "clean_logits": _logits.CLEAN,
        "q_exponents": tensor("M", "H", "groups", dtypes=[torch.uint8], keyword=True),
        "kv_exponents": tensor("N", "groups", dtypes=[torch.uint8], keyword=True),
    },
    outputs={"out": tensor("M", "N")},
    batch="M",
    long_axis="N",
    contract=oracle.LogitsContract,
    legal=oracle.check,
    verdict=oracle.ranges,
    inputs=[_logits.windowed_keys],
    shared_inputs=False,
    sizes={**_logits.SIZES, "groups": None},
    shapes=shapes,
    cost=_logits.cost,
    shrink={"groups": None},
    priorities=_logits.window_edges,
    simpler=_logits.one_head,
)
