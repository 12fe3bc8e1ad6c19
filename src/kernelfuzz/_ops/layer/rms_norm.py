"""The description of `rms_norm`."""

import numpy as np
import torch
from numpy.random import Generator

from kernelfuzz._core.case import Args
from kernelfuzz._core.contract import Contract
from kernelfuzz._core.operation import Shape
from kernelfuzz._inputs import dense
from kernelfuzz._inputs.choices import choose, pick
from kernelfuzz._ops.arguments import scalar, tensor
from kernelfuzz._ops.define import operation
from kernelfuzz._ops.layer._rows import HALVES, HIDDEN_SIZES, POOL, repeated, with_a_width
from kernelfuzz.oracles import rms_norm as oracle
from kernelfuzz.oracles._steps import StepsContract


def shapes(rng: Generator, shape: Shape, contract: Contract) -> Shape:
    shape = with_a_width(rng, shape, contract, HIDDEN_SIZES)
    return shape if shape["weight"] else shape | {"weight_offset": None}


def rows(rng: Generator, shape: Shape, dtype: torch.dtype, device: torch.device) -> Args:
    """Noise hides a lost square, so in many rows one element decides the mean, or eps does."""
    size = (min(shape["T"], POOL), shape["D"])
    noise, other = rng.standard_normal((2, *size))
    spike = dense.edges(rng, size) * pick(rng, (30, -300, 3000)) * np.sqrt(size[1] / 64)
    near_eps = np.sqrt(shape["eps"]) * 2 ** rng.uniform(-2, 2, (size[0], 1))
    families = {
        "noise": (noise, other),
        "a spike": (noise + spike.clip(-3e4, 3e4), other),
        "a spike in the residual": (noise, other + spike.clip(-3e4, 3e4)),
        "near eps": (noise * near_eps, other * near_eps),
        "cancelling": (100 * noise + other, -100 * noise),
        "integers": tuple(rng.integers(-128, 129, (2, *size))),
    }
    x, residual = families[choose(rng, "rows", families)]
    # Beside an offset of 1, bf16 would lose most of a small weight.
    weight = rng.standard_normal(size[1]) * pick(rng, (1, 1, 2**-8, 2**-11))
    weight += pick(rng, (0, 1)) * (not shape["weight_offset"])
    x, residual = (repeated(pool, shape["T"], dtype, device) for pool in (x, residual))
    return {"x": x, "weight": weight, "residual": residual}


operation(
    "rms_norm",
    summary="divides each row by its root mean square, perhaps after adding it to a residual",
    arguments={
        "x": tensor("T", "D", dtypes=HALVES, overwritten=True, when="residual"),
        "weight": tensor("D", dtypes="x", optional=True),
        "eps": scalar(float, [1e-6, 1e-5, 1e-6, 1e-5, 1e-3, 1e-8, 1e-12], least=1e-20, most=1),
        "residual": tensor("T", "D", dtypes="x", updated=True, keyword=True),
        "weight_offset": scalar(float, [1], keyword=True, least=-16, most=16),
    },
    outputs={
        "out": tensor("T", "D", dtypes="x"),
        "new_residual": tensor("T", "D", dtypes="x", when="residual"),
    },
    batch="T",
    contract=StepsContract,
    legal=oracle.check,
    verdict=oracle.ranges,
    inputs=[rows],
    shapes=shapes,
)
