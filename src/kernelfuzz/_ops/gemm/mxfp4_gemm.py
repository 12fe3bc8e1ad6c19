"""The description of `mxfp4_gemm`."""

from functools import partial
from typing import Any

import torch
from numpy.random import Generator

from kernelfuzz._core.callbacks import Callback
from kernelfuzz._core.case import Args
from kernelfuzz._core.operation import Shape
from kernelfuzz._inputs import matrices
from kernelfuzz._inputs.sizes import edges
from kernelfuzz._ops.arguments import tensor
from kernelfuzz._ops.define import operation
from kernelfuzz._ops.gemm import _gemm
from kernelfuzz.oracles import mxfp4_gemm as oracle
from kernelfuzz.oracles.formats import MX_GROUP, from_e2m1, from_e8m0

_GROUPS = (
    (1, 2, 3, 4, 5, 6),
    (*edges(8, 16, 32), 10, 12, 18, 24, 43),
    (*edges(64, 128), 90, 131, 134, 224, 256, 400),
)
_SHUFFLED_BYTES = (oracle.SHUFFLED_MULTIPLES[0], oracle.SHUFFLED_MULTIPLES[1] // 2)
_TWO_ONES, _UNIT_SCALE = 0x22, 127
_BYTES = [torch.uint8]


def scaled_matrices(
    rng: Generator, shape: Shape, contract: oracle.MXFP4Contract, device: torch.device
) -> Args:
    args = {
        **matrices.operands(rng, shape, torch.uint8, device),
        **matrices.exponents(rng, shape, shape["K"] // MX_GROUP, contract.lowest_scale),
    }
    return oracle.reorder(args, True) if shape["preshuffled"] else args


def decoded(name: str, values_of: Callback, args: Args) -> Any:
    return values_of((oracle.reorder(args, False) if args.get("preshuffled") else args)[name])


operation(
    "mxfp4_gemm",
    summary="a GEMM of packed FP4 values with a scale for each 32",
    arguments={
        "a": tensor("M", "K/2", dtypes=_BYTES, decode=partial(decoded, "a", from_e2m1)),
        "b": tensor("N", "K/2", dtypes=_BYTES, decode=partial(decoded, "b", from_e2m1)),
        "a_scale": tensor(
            "M", "K/32", dtypes=_BYTES, decode=partial(decoded, "a_scale", from_e8m0)
        ),
        "b_scale": tensor(
            "N", "K/32", dtypes=_BYTES, decode=partial(decoded, "b_scale", from_e8m0)
        ),
        **_gemm.SCALARS,
    },
    outputs=_gemm.OUTPUTS,
    batch="M",
    long_axis="N",
    contract=oracle.MXFP4Contract,
    legal=oracle.check,
    verdict=oracle.ranges,
    inputs=[scaled_matrices],
    shared_inputs=False,
    sizes={**_gemm.SIZES, "K": [[MX_GROUP * count for count in counts] for counts in _GROUPS]},
    shapes=partial(_gemm.shapes, oracle.SHUFFLED_MULTIPLES),
    cost=_gemm.cost,
    shrink=_gemm.in_either_order(oracle.reorder, _SHUFFLED_BYTES),
    priorities=_gemm.ends_of_k,
    simpler=lambda args: _gemm.simpler(args, oracle.reorder, _TWO_ONES, _UNIT_SCALE),
)
