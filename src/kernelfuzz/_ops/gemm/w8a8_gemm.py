"""The description of `w8a8_gemm`."""

from collections.abc import Iterator
from functools import partial

import torch
from numpy.random import Generator

from kernelfuzz._core.case import Args, bits
from kernelfuzz._core.operation import Shape
from kernelfuzz._inputs import matrices
from kernelfuzz._ops.arguments import tensor
from kernelfuzz._ops.define import operation
from kernelfuzz._ops.gemm import _gemm
from kernelfuzz.oracles import w8a8_gemm as oracle
from kernelfuzz.oracles.formats import FP8


def scaled_matrices(
    rng: Generator,
    shape: Shape,
    dtype: torch.dtype,
    contract: oracle.W8A8Contract,
    device: torch.device,
) -> Args:
    args = {
        **matrices.operands(rng, shape, dtype, device),
        **matrices.factors(rng, shape, contract.per_tensor),
        "bias": matrices.bias(rng, shape["N"], shape["out_dtype"]),
    }
    return oracle.reorder(args, True) if shape["preshuffled"] else args


def simpler(args: Args) -> Iterator[Args]:
    return _gemm.simpler(args, oracle.reorder, int(bits(torch.ones(1).to(args["a"].dtype))), 1)


def unshuffled(args: Args) -> torch.Tensor | None:
    return oracle.reorder(args, False)["b"] if args.get("preshuffled") else None


operation(
    "w8a8_gemm",
    summary="an int8 or FP8 GEMM with a scale for each token and channel",
    arguments={
        "a": tensor("M", "K", dtypes=(FP8[0], torch.int8, FP8[1])),
        "b": tensor("N", "K", dtypes="a", decode=unshuffled),
        "a_scale": tensor("M", 1),
        "b_scale": tensor("N", 1),
        "bias": tensor("N", optional=True),
        **_gemm.SCALARS,
    },
    outputs=_gemm.OUTPUTS,
    batch="M",
    long_axis="N",
    contract=oracle.W8A8Contract,
    legal=oracle.check,
    verdict=oracle.ranges,
    inputs=[scaled_matrices],
    shared_inputs=False,
    sizes={**_gemm.SIZES, "K": _gemm.DEPTHS},
    shapes=partial(_gemm.shapes, oracle.SHUFFLED_MULTIPLES),
    cost=_gemm.cost,
    shrink=_gemm.in_either_order(oracle.reorder, oracle.SHUFFLED_MULTIPLES),
    priorities=_gemm.ends_of_k,
    simpler=simpler,
)
