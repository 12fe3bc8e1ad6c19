"""The description of `act_and_mul`."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from numpy.random import Generator

from kernelfuzz._core.case import Args
from kernelfuzz._core.operation import Shape
from kernelfuzz._inputs import dense
from kernelfuzz._inputs.choices import choose, pick
from kernelfuzz._ops.arguments import scalar, tensor
from kernelfuzz._ops.define import operation
from kernelfuzz._ops.layer._rows import HALVES, POOL, repeated, with_a_width
from kernelfuzz.oracles import act_and_mul as oracle
from kernelfuzz.oracles.act_and_mul import ACTIVATIONS, ActivationContract

_INTERMEDIATE_SIZES = (256, 352, 768, 1408, 2048, 2880, 3420, 4864, 11008, 14336, 18944, 28672)


def shapes(rng: Generator, shape: Shape, contract: ActivationContract) -> Shape:
    shape = with_a_width(rng, shape, contract, _INTERMEDIATE_SIZES)
    activation = pick(rng, [one for one in ("silu", *ACTIVATIONS) if one in contract.activations])
    return shape | {"activation": activation} | ({} if activation == "silu" else {"alpha": None})


def gates_and_ups(rng: Generator, shape: Shape, dtype: torch.dtype, device: torch.device) -> Args:
    size, limit = (min(shape["T"], POOL), shape["D"]), shape["limit"] or 7

    def any_bits() -> np.ndarray:
        patterns = torch.from_numpy(rng.integers(-(2**15), 2**15, size, dtype=np.int16))
        return patterns.view(dtype).double().nan_to_num(1, 2, -3).numpy()

    families: dict[str, Callable[[], np.ndarray]] = {
        "noise": lambda: rng.normal(0, pick(rng, (1, 3)), size),
        "where the GELUs differ": lambda: rng.uniform(-4.5, -1.5, size),
        "where exp overflows": lambda: rng.uniform(-1, 1, size) * pick(rng, (24, 130)),
        "around the limit": lambda: rng.choice([-limit, limit], size) * rng.uniform(0.7, 1.5, size),
        "shared values": lambda: dense.values(rng, "x", list(size), dtype).numpy(),
        "any bits": any_bits,
        # As up, they show the activation itself.
        "powers of two": lambda: rng.choice([-2, -0.5, 0.25, 1, 1, 4], size),
    }
    gate = families[choose(rng, "gates", list(families)[:-1])]()
    ups = ("powers of two", "powers of two", "noise", "noise", "around the limit", "shared values")
    up = families[choose(rng, "ups", ups)]()
    pool = np.stack([gate, up], 2 if shape["interleaved"] else 1).reshape(size[0], 2 * size[1])
    return {"x": repeated(pool, shape["T"], dtype, device)}


def narrower(args: Args, index: torch.Tensor) -> Iterator[Args]:
    """Each gate keeps its up."""
    x, index = args["x"], index.to(args["x"].device)
    if args.get("interleaved"):
        yield {**args, "x": x.unflatten(1, (-1, 2))[:, index].flatten(1)}
    else:
        yield {**args, "x": x.unflatten(1, (2, -1))[:, :, index].flatten(1)}


def simpler(args: Args) -> Iterator[Args]:
    """With ups of 1, the output is the activation."""
    x = args["x"].clone()
    x[:, slice(1, None, 2) if args.get("interleaved") else slice(x.shape[1] // 2, None)] = 1
    yield {**args, "x": x}


operation(
    "act_and_mul",
    summary="multiplies the activation of each gate by its up value, as SwiGLU and GeGLU do",
    arguments={
        "x": tensor("T", "2*D", dtypes=HALVES),
        "activation": scalar(str, ACTIVATIONS),
        # 16 bits hold these, so it does not matter in which precision a kernel clamps.
        "limit": scalar(float, [7, 7, 10, 1.5], keyword=True, least=2**-8, most=2**15),
        "alpha": scalar(float, [1.702, 1.702, 0.5], keyword=True, least=2**-8, most=2**8),
        "beta": scalar(float, [1, 1, -0.5], keyword=True, least=-8, most=8),
        "interleaved": scalar(bool, [True], keyword=True),
    },
    outputs={"out": tensor("T", "D", dtypes="x")},
    batch="T",
    contract=ActivationContract,
    legal=oracle.check,
    verdict=oracle.ranges,
    inputs=[gates_and_ups],
    shared_inputs=False,
    shapes=shapes,
    shrink={"D": narrower},
    simpler=simpler,
)
