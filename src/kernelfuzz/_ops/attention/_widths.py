"""Fits the heads of a merge or a cache write to what a case may cost, or to a huge batch."""

import math
from collections.abc import Mapping

from numpy.random import Generator

from kernelfuzz._core.contract import Contract
from kernelfuzz._core.operation import Shape
from kernelfuzz._inputs.choices import pick
from kernelfuzz._inputs.sizes import MANY_ROWS

# Those of models, and some that no vector or tile divides.
HEAD_SIZES = (
    (64, 128, 128, 256),
    (8, 16, 32, 64),
    (24, 40, 48, 72, 80, 96, 112, 120, 160, 192),
    (320, 384, 512, 576, 640),  # wider than most kernels' tile
    (1, 2, 3, 4, 7, 12, 20, 33, 36, 65, 100, 129, 130, 257),
)
_WIDE_MODELS = ((32, 128), (40, 128), (96, 128), (128, 128), (128, 192), (48, 256), (16, 512))


def as_in_a_model(rng: Generator, shape: Shape, contract: Contract, heads: str) -> Shape:
    """Drawn apart, many heads would seldom be wide ones too, and only those fill several tiles."""
    count, size = pick(rng, _WIDE_MODELS)
    allowed = contract.allows(heads, count) and contract.allows("D", size)
    if rng.random() < 1 / 6 and allowed and shape["T"] <= MANY_ROWS[-1]:
        return shape | {heads: count, "D": size, "T": contract.nearest("T", min(shape["T"], 3))}
    return shape


def narrowed(shape: Shape, contract: Contract, axes: tuple[str, ...], most: int) -> Shape:
    """Halves the longest of these axes while it can, until their product is at most `most`."""
    shape = dict(shape)
    while math.prod(shape[axis] for axis in axes) > most:
        halves = {axis: _below(contract, axis, shape[axis]) for axis in axes}
        if not (shorter := [axis for axis in axes if halves[axis] < shape[axis]]):
            break
        longest = max(shorter, key=lambda axis: shape[axis])
        shape[longest] = halves[longest]
    return shape


def _below(contract: Contract, axis: str, size: int) -> int:
    half = contract.nearest(axis, -(-size // 2))
    return half if half < size else contract.nearest(axis, 1)


def widened(shape: Shape, contract: Contract, wanted: Mapping[str, tuple[int, int]]) -> Shape:
    """Each axis gets its usual size. Then some get their largest, until 2¹⁶ rows pass 2³²."""
    shape = shape | {axis: contract.nearest(axis, usual) for axis, (usual, _) in wanted.items()}
    for axis, (_, largest) in wanted.items():
        if math.prod(shape[axis] for axis in wanted) <= 2**16 + 2**8:
            shape[axis] = contract.nearest(axis, largest)
    return shape


def cost(shape: Shape, heads: str) -> int:
    """Many kernels launch a program for each head, and the interpreter's time goes by those."""
    return int(shape["T"] * (2 * shape[heads] * shape["D"] + 192 * (shape[heads] - 1)) + 1)
