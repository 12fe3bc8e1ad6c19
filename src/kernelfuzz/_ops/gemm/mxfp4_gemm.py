"""The record of `mxfp4_gemm`."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from hypothesis import strategies as st

from kernelfuzz._core.case import Args
from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.operation import Argument, Operation, Shape, along, take
from kernelfuzz._inputs.matrices import MXFP4, Matrices
from kernelfuzz._inputs.sizes import edges, size
from kernelfuzz._ops.gemm import _gemm
from kernelfuzz.oracles import mxfp4_gemm as oracle
from kernelfuzz.oracles.formats import MX_GROUP

ARGUMENTS = (
    Argument(name="a", axes=("M", "K/2"), types=(torch.uint8,), vast=True),
    Argument(name="b", axes=("N", "K/2"), types=(torch.uint8,)),
    Argument(name="a_scale", axes=("M", "K/32"), types=(torch.uint8,)),
    Argument(name="b_scale", axes=("N", "K/32"), types=(torch.uint8,)),
    _gemm.OUT_DTYPE,
    *_gemm.OPTIONS,
)
_GROUPS = (
    (1, 2, 3, 4, 5, 6),
    (*edges(8, 16, 32), 10, 12, 18, 24, 43),
    (*edges(64, 128), 90, 131, 134, 224, 256, 400),
)
_GROUP_BYTES = MX_GROUP // 2
_SHUFFLED_BYTES = (oracle.SHUFFLED_MULTIPLES[0], oracle.SHUFFLED_MULTIPLES[1] // 2)
_TWO_ONES = 0x22


@dataclass(frozen=True)
class Recipe:
    shape: Shape
    matrices: Matrices
    lowest_scale: int

    def expand(self, device: torch.device) -> Args:
        shape, drawn, groups = self.shape, self.matrices, self.shape["K"] // MX_GROUP
        sides = list(enumerate(zip("ab", (shape["M"], shape["N"]), strict=True)))
        args = {
            name: drawn.operand(side, rows, shape["K"], torch.uint8, device)
            for side, (name, rows) in sides
        }
        for side, (name, rows) in sides:
            args[f"{name}_scale"] = drawn.exponents(side, rows, groups, self.lowest_scale).to(
                device
            )
        call = args | _gemm.scalars(shape)
        return oracle.reorder(call, True) if "preshuffled" in shape else call

    def families(self) -> Iterator[str]:
        return self.matrices.families()


def shapes(contract: oracle.MXFP4Contract) -> st.SearchStrategy[Shape]:
    for shape in contract.shapes:
        if shape[2] % MX_GROUP:
            raise SetupError(f"shapes holds {shape}, but K counts elements, in groups of 32")
    depths = size(contract, "K/32", *_GROUPS).map(
        lambda groups: 2 * contract.nearest("K/2", groups * _GROUP_BYTES)
    )
    return _gemm.shapes(contract, depths, oracle.SHUFFLED_MULTIPLES)


def cut_groups(args: Args, index: torch.Tensor) -> Iterator[Args]:
    pairs = (index[:, None] * _GROUP_BYTES + torch.arange(_GROUP_BYTES)).flatten()
    yield take(ARGUMENTS, take(ARGUMENTS, args, "K/32", index), "K/2", pairs)


OPERATION = Operation(
    name="mxfp4_gemm",
    summary="a GEMM of packed FP4 values with a scale for each 32",
    arguments=ARGUMENTS,
    contract=oracle.MXFP4Contract,
    dtypes=(torch.uint8,),
    shapes=shapes,
    recipes=lambda shape, contract: st.builds(
        Recipe, st.just(shape), MXFP4, st.just(contract.lowest_scale)
    ),
    corners=lambda contract: _gemm.corners(shapes(contract), contract),
    work=_gemm.work,
    check=oracle.check,
    excludes=oracle.excludes,
    judge=oracle.judge,
    cuts={
        "M": along(ARGUMENTS, "M"),
        "N": _gemm.in_either_order(along(ARGUMENTS, "N"), oracle.reorder, _SHUFFLED_BYTES),
        "K/32": _gemm.in_either_order(cut_groups, oracle.reorder, _SHUFFLED_BYTES),
    },
    standouts=_gemm.standouts,
    simpler=lambda args: _gemm.simpler(args, oracle.reorder, _TWO_ONES, 127),
    assertions=lambda args, contract: _gemm.assertions(oracle.answers(args, contract)),
    picture=lambda args, outputs, contract, fault: _gemm.picture(
        oracle.answers(args, contract), outputs[0]
    ),
)
