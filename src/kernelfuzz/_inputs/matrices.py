"""A GEMM's operands, scales and bias.

Most are small integers under power-of-two scales, thinned out until their sums fit an FP8 tensor
core. Their product is then exact on any hardware and at any K, so that one wrong term shows.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.random import Generator

from kernelfuzz._core.operation import Shape
from kernelfuzz._inputs.choices import choose, note, pick
from kernelfuzz._inputs.quantised import vectors
from kernelfuzz.oracles._dots import TENSOR_CORE_BITS
from kernelfuzz.oracles.mxfp4_gemm import HIGHEST_PAIR

_POOL = 127  # distinct rows: a prime, so that no tile size sees the same row twice
# The mean size of a product, in the families that are kept exact.
_THINNED = {"small integers": 5, "positive integers": 4, "ones": 2.3}
_ROOM = 0.8 * 2 ** (TENSOR_CORE_BITS - 1)

_PAIRS = (
    *[("small integers", "small integers")] * 4,
    *[("positive integers", "positive integers")] * 2,
    ("ones", "small integers"),
    ("one lane", "every code"),
    ("every code", "one lane"),
    ("last lanes", "small integers"),
    ("normal", "normal"),
    ("extreme", "extreme"),
    ("largest", "largest"),
    ("every code", "every code"),
)

Scales = Callable[[Generator, int], np.ndarray]
_SCALES: dict[str, Scales] = {
    "powers of two": lambda rng, count: 2.0 ** rng.integers(-2, 3, count),
    "ones": lambda rng, count: np.ones(count),
    "tiny powers of two": lambda rng, count: 2.0 ** rng.integers(-16, -8, count),
    "any": lambda rng, count: np.exp(rng.uniform(-1, 1, count) + pick(rng, (-9, -4, 0))),
    "some zeros": lambda rng, count: rng.integers(3, size=count).astype(float),
}


def _opposed(rng: Generator, groups: int) -> np.ndarray:
    """Past the range of fp16, yet with ordinary products."""
    return np.outer([1, -1], rng.integers(-40, 41, groups))


def _lowest(rng: Generator, groups: int) -> np.ndarray:
    return np.array([-126, 110])[:: pick(rng, (1, -1))]


# MXFP4's scales: how far the exponents vary, and what a's and b's vary around.
_EXPONENTS: dict[str, tuple[int, Callable[[Generator, int], np.ndarray]]] = {
    "close": (1, lambda rng, groups: np.zeros(2, int)),
    "ones": (0, lambda rng, groups: np.zeros(2, int)),
    "spread": (8, lambda rng, groups: np.full(2, -4)),
    "opposed": (1, _opposed),
    "lowest": (1, _lowest),
}


def operands(
    rng: Generator, shape: Shape, dtype: torch.dtype, device: torch.device
) -> dict[str, torch.Tensor]:
    """`a` and `b`. K counts elements."""
    pair, depth, made = pick(rng, _PAIRS), shape["K"], {}
    note("a × b", " × ".join(pair))
    for name, family, rows in zip("ab", pair, (shape["M"], shape["N"]), strict=True):
        pool = vectors(family, rng, (min(rows, _POOL), depth), dtype)
        if name == "b" and pair[0] in _THINNED:
            share = _ROOM / (_THINNED[pair[0]] * depth)
            if share < 1 and dtype.is_floating_point:
                pool *= torch.from_numpy(rng.random(pool.shape, np.float32) < share)
        made[name] = pool.to(device)[torch.arange(rows, device=device) % _POOL].view(dtype)
    return made


def factors(rng: Generator, shape: Shape, per_tensor: Sequence[str]) -> dict[str, torch.Tensor]:
    """A scale for each row of `a` and of `b`."""
    family, made = _SCALES[choose(rng, "scales", ["powers of two"] * 3 + [*_SCALES])], {}
    for name, rows in zip("ab", (shape["M"], shape["N"]), strict=True):
        drawn = family(rng, 1 if name in per_tensor or rng.random() < 0.15 else rows)
        made[f"{name}_scale"] = torch.from_numpy(drawn).expand(rows)[:, None]
    return made


def block_factors(rng: Generator, shape: Shape, only_powers: bool) -> dict[str, torch.Tensor]:
    """A scale for each block. Those that are powers of two mostly differ from every neighbour."""
    kinds = ["unlike their neighbours"] * 3 + ["powers of two", "tiny", "far apart", "opposed"]
    kind, made = choose(rng, "scales", kinds + ["any"] * 2 * (not only_powers)), {}
    blocks = shape["k_blocks"]
    opposed = rng.integers(-20, 21, blocks) * (kind == "opposed")
    for name, rows, sign in (("a", shape["M"], 1), ("b", shape["n_blocks"], -1)):
        powers: np.ndarray = rng.integers(-2, 3, (rows, blocks))
        if kind == "unlike their neighbours":
            down, along = (rng.integers(1, 3, count).cumsum() for count in (rows, blocks))
            powers = (down[:, None] + (2 if name == "a" else 1) * along) % 5 - 2
        elif kind == "any":
            powers = rng.uniform(-2, 2, (rows, blocks)) + pick(rng, (-12, -6, 0))
        powers = powers * (4 if kind == "far apart" else 1) - 13 * (kind == "tiny")
        made[f"{name}_scale"] = torch.from_numpy(2.0 ** (powers + sign * opposed))
    return made


def exponents(rng: Generator, shape: Shape, groups: int, lowest: int) -> dict[str, torch.Tensor]:
    """MXFP4's scales."""
    spread, centres = _EXPONENTS[choose(rng, "scales", ["close"] * 3 + [*_EXPONENTS])]
    made = {}
    for name, centre, rows in zip(
        "ab", centres(rng, groups), (shape["M"], shape["N"]), strict=True
    ):
        drawn = 127 + centre + rng.integers(-spread, spread + 1, (rows, groups))
        # Where a contract raises one side's scales, the other side's have to make room.
        drawn = drawn.clip(lowest, HIGHEST_PAIR - lowest)
        made[f"{name}_scale"] = torch.from_numpy(drawn.astype(np.uint8))
    return made


def bias(rng: Generator, columns: int, dtype: torch.dtype) -> torch.Tensor:
    """The output's dtype holds these values, so a target may cast them to that."""
    most = int(1 / torch.finfo(dtype).eps) if rng.random() < 0.5 else 100
    unit = pick(rng, (1, 1, 2**-6, 8 if dtype == torch.float16 else 2**12))
    return torch.from_numpy(rng.integers(-most, most + 1, columns) * unit * min(1024 / most, 1))
