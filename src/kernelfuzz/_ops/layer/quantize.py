"""The description of `quantize`."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from numpy.random import Generator

from kernelfuzz._core.case import Args
from kernelfuzz._core.operation import Shape
from kernelfuzz._inputs import dense
from kernelfuzz._inputs.choices import choose, pick
from kernelfuzz._inputs.shapes import ROWS_BEFORE
from kernelfuzz._ops.arguments import scalar, tensor
from kernelfuzz._ops.define import operation
from kernelfuzz._ops.layer._rows import HALVES, HIDDEN_SIZES, POOL, repeated, with_a_width
from kernelfuzz.oracles import quantize as oracle
from kernelfuzz.oracles.quantize import Q_MAX, QuantizeContract


def shapes(rng: Generator, shape: Shape, contract: QuantizeContract) -> Shape:
    shape = with_a_width(rng, shape, contract, HIDDEN_SIZES)
    kinds = contract.usable_granularities
    kind = pick(rng, [*kinds, *["group"] * ("group" in kinds)])
    if shape["scale"] and "tensor" in kinds and rng.random() < 1 / 3:
        kind, shape = "tensor", shape | {"ceiling": None, "power_of_two": None}
    else:
        shape["scale"] = None
    width, group = shape["D"], contract.nearest("group", shape["group"] or 128)
    if kind == "tensor":
        shape |= {"T": contract.nearest("T", max(shape["T"], 1))}
    elif kind == "token" and ("group" not in kinds or contract.allows("group", width)):
        width = group = contract.nearest("group", width)
    else:  # a tall batch stays narrow, and a huge one keeps its width
        group = contract.nearest("group", min(group, width)) if shape["T"] > 2**13 else group
        fitting = (contract.nearest("D", (-(-width // group) + n) * group) for n in range(64))
        width = next((one for one in fitting if one % group == 0), width)
        group = group if width % group == 0 else width
    if ROWS_BEFORE in shape and width != shape["D"] and contract.allows("group", shape["D"]):
        width = group = shape["D"]
    chosen = {"D": width, "group": None if kind == "tensor" else group}
    return shape | chosen | {"dtype": pick(rng, contract.out_dtypes)}


def _beside_codes(rng: Generator, size: tuple[int, int], dtype: torch.dtype) -> np.ndarray:
    """Values on the format's codes, on the midpoints between them, and just beside those."""
    codes = torch.arange(127, dtype=torch.uint8).view(dtype).double().numpy()
    below = rng.integers(pick(rng, (9, 126, 126)), size=size)  # FP8's first eight are subnormal
    part = rng.choice([0, 0.25, 0.75, 0.5, 0.5, 0.45, 0.55], size)
    return np.asarray((codes[below] + part * np.diff(codes)[below]) * rng.choice([-1, 1], size))


def groups(rng: Generator, shape: Shape, device: torch.device) -> Args:
    """Each group has a size of its own, so that a neighbour's scale cannot pass for its own."""
    tokens, width, dtype, half = shape["T"], shape["D"], shape["dtype"], shape["x.dtype"]
    group, q_max = shape["group"] or width, Q_MAX[dtype][0]
    count = tokens * width // group
    size = (min(count, POOL), group)
    if choose(rng, "groups", ("shared values", "beside codes")) == "shared values":
        pool, powers = dense.values(rng, "x", list(size), half).numpy(), (-2, 2)
    else:
        peak = np.where(dense.edges(rng, size), rng.choice([-q_max, q_max], size), 0)
        pool = np.where(peak, peak, _beside_codes(rng, size, dtype))
        powers = pick(rng, ((-10, 4), (-10, 4), (-24, -12)))
    sizes = 2.0 ** rng.integers(*powers, (size[0] if shape["group"] else 1, 1))
    zeros = rng.random((size[0], 1)) < pick(rng, (0, 0, 0.3))
    x = repeated(np.where(zeros, 0, pool * sizes), count, half, device).view(tokens, width)
    if shape["scale"]:  # some saturate
        scale = np.abs(pool * sizes).max() / q_max * pick(rng, (1, 1, 1 / 2, 0.9, 0.01, 3.3))
        return {"x": x, "scale": [[np.clip(scale, 2**-20, 2**20)]]}
    if not shape["group"]:  # the largest magnitude is in one row alone
        row = pick(rng, (0, -1, -1, int(rng.integers(tokens))))
        kept = x[row].clone()
        x /= 2
        x[row] = kept
    return {"x": x}


def narrower(
    args: Args, index: torch.Tensor, keep: Callable[[Args, torch.Tensor], Args]
) -> Iterator[Args]:
    """The kept columns in groups of the same size, as one group, and as two."""
    kept, width = keep(args, index), len(index)
    for group in dict.fromkeys((args["group"], width, width // 2)) if args["group"] else [None]:
        if group is None or (group and width % group == 0):
            yield {**kept, "group": group}


operation(
    "quantize",
    summary="quantises to FP8 or int8, with a scale for each group, each token or the tensor",
    arguments={
        "x": tensor("T", "D", dtypes=HALVES),
        "group": scalar(int, optional=True, least=1),
        "dtype": scalar(torch.dtype, list(Q_MAX)),
        "scale": tensor(1, 1, keyword=True, fixed=True, least=2**-20, most=2**20),
        "ceiling": scalar(float, [1200, 48, 3, 0.5], keyword=True, least=2**-20),
        "power_of_two": scalar(bool, [True], keyword=True),
    },
    outputs={
        "q": tensor("T", "D", dtypes="dtype"),
        "scales": tensor("T", "D/group", when="group"),
        "tensor_scale": tensor(1, 1, when="not group"),
    },
    batch="T",
    contract=QuantizeContract,
    legal=oracle.check,
    verdict=oracle.ranges,
    inputs=[groups],
    shared_inputs=False,
    sizes={"group": ((128,), (16, 32, 64, 128, 256), (1, 2, 3, 4, 8, 13, 24, 48, 96, 192, 512))},
    shapes=shapes,
    # Many kernels launch a program for each group, and the interpreter's time goes by those.
    cost=lambda s: s["T"] * (2 * s["D"] + 192 * (s["D"] // (s["group"] or s["D"]))) + 1,
    shrink={"D": narrower},
)
