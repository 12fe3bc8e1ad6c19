"""The description of `merge_states`."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.random import Generator

from kernelfuzz._core.case import Args
from kernelfuzz._core.operation import Shape
from kernelfuzz._inputs import states
from kernelfuzz._inputs.choices import pick
from kernelfuzz._inputs.shapes import ROWS_BEFORE
from kernelfuzz._ops.arguments import tensor
from kernelfuzz._ops.attention._widths import HEAD_SIZES, as_in_a_model, cost, narrowed, widened
from kernelfuzz._ops.define import operation
from kernelfuzz.oracles import merge_states as oracle


def shapes(rng: Generator, shape: Shape, contract: oracle.MergeContract) -> Shape:
    if ROWS_BEFORE in shape:
        return widened(shape, contract, {"H": (128, 128), "D": (512, 576)})
    shape = as_in_a_model(rng, shape, contract, "H")
    room = pick(rng, (2**18, 2**20, 2**24)) // max(shape["T"], 1)
    return narrowed(shape, contract, ("H", "D"), room)


def two_states(
    rng: Generator, shape: Shape, dtype: torch.dtype, contract: oracle.MergeContract
) -> Args:
    rows = shape["T"], shape["H"]
    a_lse, b_lse = states.lse_pairs(rng, rows, both_empty=contract.empty_rows != "none")
    a, b = states.value_pairs(rng, (*rows, shape["D"]), dtype)
    for values, lse in ((a, a_lse), (b, b_lse)):
        values[torch.from_numpy(np.isneginf(lse))] = 0
    return {"a": a, "a_lse": a_lse, "b": b, "b_lse": b_lse}


def simpler(args: Args) -> Iterator[Args]:
    """An output that is one weight, and then lse that have no common offset."""
    for one, other in (("a", "b"), ("b", "a")):
        ones = args[f"{one}_lse"].isfinite()[..., None].expand_as(args[one]).to(args[one].dtype)
        yield {**args, one: ones.contiguous(), other: torch.zeros_like(ones)}
    top = torch.maximum(args["a_lse"], args["b_lse"]).nan_to_num(neginf=0)
    yield {**args, "a_lse": args["a_lse"] - top, "b_lse": args["b_lse"] - top}


operation(
    "merge_states",
    summary="merges the attention of two disjoint sets of keys, by their log-sum-exps",
    arguments={
        "a": tensor("T", "H", "D", dtypes=[torch.bfloat16, torch.float16]),
        "a_lse": tensor("T", "H"),
        "b": tensor("T", "H", "D", dtypes="a"),
        "b_lse": tensor("T", "H"),
    },
    outputs={"out": tensor("T", "H", "D", dtypes="a"), "lse": tensor("T", "H")},
    batch="T",
    long_axis="T",
    contract=oracle.MergeContract,
    legal=oracle.check,
    verdict=oracle.ranges,
    inputs=[two_states],
    shared_inputs=False,
    sizes={
        "H": ((1, 2, 4, 8), (1, 2, 3, 5, 6, 7), (12, 14, 16, 17, 28, 32, 33, 40, 64, 65, 96, 128)),
        "D": HEAD_SIZES,
    },
    shapes=shapes,
    cost=lambda shape: cost(shape, "H"),
    simpler=simpler,
)
