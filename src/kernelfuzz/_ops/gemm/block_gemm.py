"""The description of `block_gemm`."""

from collections.abc import Iterator
from functools import partial

import torch
from numpy.random import Generator

from kernelfuzz._core.callbacks import Callback
from kernelfuzz._core.case import Args, bits
from kernelfuzz._core.layout import NEAR_KINDS
from kernelfuzz._core.operation import Shape
from kernelfuzz._inputs import matrices
from kernelfuzz._inputs.choices import choose, pick
from kernelfuzz._inputs.shapes import ROWS_BEFORE
from kernelfuzz._ops.arguments import scalar, tensor
from kernelfuzz._ops.define import operation
from kernelfuzz._ops.gemm import _gemm
from kernelfuzz.oracles import block_gemm as oracle
from kernelfuzz.oracles.formats import FP8


def shapes(rng: Generator, shape: Shape, contract: oracle.BlockGemmContract) -> Shape:
    block = tuple(pick(rng, contract.blocks))
    for axis, size in zip("NK", block, strict=True):
        if ROWS_BEFORE not in shape and rng.random() < 1 / 3:  # a few blocks, or just past them
            past = size * pick(rng, (1, 2, 2, 3, 5)) + pick(rng, (0, 0, 1, 16, size // 2))
            shape[axis] = contract.nearest(axis, past)
    shape = _gemm.in_tiles(rng, shape, contract)
    counts = {"n_blocks": -(-shape["N"] // block[0]), "k_blocks": -(-shape["K"] // block[1])}
    return shape | counts | {"block": block}


def scaled_blocks(
    rng: Generator,
    shape: Shape,
    dtype: torch.dtype,
    contract: oracle.BlockGemmContract,
    device: torch.device,
) -> Args:
    args = matrices.operands(rng, shape, dtype, device)
    if choose(rng, "blocks of K", ("all live", "all live", "one live")) == "one live":
        live = torch.from_numpy(rng.integers(shape["k_blocks"], size=(shape["M"], 1))).to(device)
        own = torch.arange(shape["K"], device=device) // shape["block"][1] == live
        args["a"] = (bits(args["a"]) * own).view(dtype)
    return args | matrices.block_factors(rng, shape, contract.scales == "power_of_two")


def fewer(axis: str, args: Args, index: torch.Tensor, keep: Callback) -> Iterator[Args]:
    """Each new block has the old scale of its first position, or else of its last."""
    size, kept = args["block"]["NK".index(axis)], keep(args, index)
    for end in (0, -1):
        blocks = torch.stack([part[end] for part in torch.split(index, size)]) // size
        if axis == "N":
            yield {**kept, "b_scale": args["b_scale"][blocks]}
        else:
            yield {**kept, **{name: args[name][:, blocks] for name in oracle.SCALES}}


def simpler(args: Args) -> Iterator[Args]:
    for name in ("a", "b", *oracle.SCALES):
        yield {**args, name: torch.ones(args[name].shape).to(args[name].dtype)}


operation(
    "block_gemm",
    summary="an FP8 or int8 GEMM with a scale for each block of weights",
    arguments={
        "a": tensor("M", "K", dtypes=(FP8[0], torch.int8, FP8[1])),
        "b": tensor("N", "K", dtypes="a"),
        "a_scale": tensor("M", "k_blocks", layouts=NEAR_KINDS),
        "b_scale": tensor("n_blocks", "k_blocks", layouts=NEAR_KINDS),
        "block": scalar(tuple, [(128, 128)]),
        "out_dtype": _gemm.SCALARS["out_dtype"],
    },
    outputs=_gemm.OUTPUTS,
    batch="M",
    long_axis="N",
    contract=oracle.BlockGemmContract,
    legal=oracle.check,
    verdict=oracle.ranges,
    inputs=[scaled_blocks],
    shared_inputs=False,
    sizes={**_gemm.SIZES, "K": _gemm.DEPTHS, "n_blocks": None, "k_blocks": None},
    shapes=shapes,
    cost=lambda shape: _gemm.cost(shape) + shape["M"] * shape["N"] * shape["k_blocks"] // 2,
    shrink={"N": partial(fewer, "N"), "K": partial(fewer, "K"), "n_blocks": None, "k_blocks": None},
    priorities=_gemm.ends_of_k,
    simpler=simpler,
)
