"""The record of `w8a8_gemm`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from hypothesis import strategies as st

from kernelfuzz._core.case import Args, bits
from kernelfuzz._core.operation import Argument, Operation, Shape, along, dtypes
from kernelfuzz._inputs.matrices import W8A8, Matrices
from kernelfuzz._inputs.sizes import TINY_WIDTHS, any_up_to, edges, size
from kernelfuzz._ops.gemm import _gemm
from kernelfuzz.oracles import w8a8_gemm as oracle
from kernelfuzz.oracles.formats import FP8

_FORMATS = (FP8[0], torch.int8, FP8[1])
ARGUMENTS = (
    Argument(name="a", axes=("M", "K"), types=_FORMATS, vast=True),
    Argument(name="b", axes=("N", "K"), types=_FORMATS),
    Argument(name="a_scale", axes=("M", "1"), types=(torch.float32,)),
    Argument(name="b_scale", axes=("N", "1"), types=(torch.float32,)),
    Argument(name="bias", axes=("N",), types=(torch.float32,), optional=True),
    _gemm.OUT_DTYPE,
    *_gemm.OPTIONS,
)
_DEPTHS = (
    TINY_WIDTHS,
    (*edges(64, 128, 256, 512), 48, 96, 144, 160, 272, 384, 400, 640),
    (*edges(1024, 2048, 4096), 1040, 1536, 2880, 3584, 5120, 7168, 8208, 12800, 16384),
    (*range(1001, 16384, 509), *any_up_to(1000)[::8]),
)


@dataclass(frozen=True)
class Recipe:
    shape: Shape
    matrices: Matrices
    per_tensor: Sequence[str]

    def expand(self, device: torch.device) -> Args:
        shape, drawn = self.shape, self.matrices
        sides = list(enumerate(zip("ab", (shape["M"], shape["N"]), strict=True)))
        args = {
            name: drawn.operand(side, rows, shape["K"], shape["dtype"], device)
            for side, (name, rows) in sides
        }
        for side, (name, rows) in sides:
            args[f"{name}_scale"] = drawn.factors(side, rows, name in self.per_tensor).to(device)
        bias = drawn.bias(shape["N"], shape["out_dtype"]).to(device) if shape["biased"] else None
        call = {**args, "bias": bias, **_gemm.scalars(shape)}
        return oracle.reorder(call, True) if "preshuffled" in shape else call

    def families(self) -> Iterator[str]:
        return self.matrices.families()


@st.composite
def shapes(draw: st.DrawFn, contract: oracle.W8A8Contract) -> Shape:
    depths = size(contract, "K", _DEPTHS[1], *_DEPTHS)
    return draw(_gemm.shapes(contract, depths, oracle.SHUFFLED_MULTIPLES)) | {
        "dtype": draw(st.sampled_from(dtypes(OPERATION, contract))),
        "biased": draw(st.booleans()),
    }


def simpler(args: Args) -> Iterator[Args]:
    return _gemm.simpler(args, oracle.reorder, int(bits(torch.ones(1).to(args["a"].dtype))), 1)


OPERATION: Operation = Operation(
    name="w8a8_gemm",
    summary="an int8 or FP8 GEMM with a scale for each token and channel",
    arguments=ARGUMENTS,
    contract=oracle.W8A8Contract,
    dtypes=_FORMATS[:2],
    shapes=shapes,
    recipes=lambda shape, contract: st.builds(
        Recipe, st.just(shape), W8A8, st.just(contract.per_tensor)
    ),
    corners=lambda contract: _gemm.corners(shapes(contract), contract),
    work=_gemm.work,
    check=oracle.check,
    excludes=oracle.excludes,
    judge=oracle.judge,
    cuts={"M": along(ARGUMENTS, "M")}
    | {
        axis: _gemm.in_either_order(
            along(ARGUMENTS, axis), oracle.reorder, oracle.SHUFFLED_MULTIPLES
        )
        for axis in "NK"
    },
    standouts=_gemm.standouts,
    simpler=simpler,
    assertions=lambda args, contract: _gemm.assertions(oracle.answers(args, contract)),
    picture=lambda args, outputs, contract, fault: _gemm.picture(
        oracle.answers(args, contract), outputs[0]
    ),
)
