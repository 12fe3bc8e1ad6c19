"""A GEMM's operands, scales and bias.

Most are small integers under power-of-two scales, thinned out until their sums fit an FP8 tensor
core. Their product is then exact on any hardware and at any K, so that one wrong term shows.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from hypothesis import strategies as st
from numpy.random import Generator

from kernelfuzz._inputs.quantised import vectors
from kernelfuzz._inputs.rows import SEEDS, pick
from kernelfuzz.oracles._dots import TENSOR_CORE_BITS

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


@dataclass(frozen=True)
class Matrices:
    pair: tuple[str, str]
    scales: str
    seed: int

    def operand(
        self, side: int, rows: int, depth: int, dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        """`depth` counts elements."""
        rng = np.random.default_rng([self.seed, side])
        pool = vectors(self.pair[side], rng, (min(rows, _POOL), depth), dtype)
        if side == 1 and self.pair[0] in _THINNED:
            share = _ROOM / (_THINNED[self.pair[0]] * depth)
            if share < 1 and dtype.is_floating_point:
                pool *= torch.from_numpy(rng.random(pool.shape, np.float32) < share)
        return pool.to(device)[torch.arange(rows, device=device) % _POOL].view(dtype)

    def factors(self, side: int, rows: int, per_tensor: bool) -> torch.Tensor:
        rng = np.random.default_rng([self.seed, 2, side])
        drawn = _SCALES[self.scales](rng, 1 if per_tensor or rng.random() < 0.15 else rows)
        return torch.from_numpy(drawn).float().expand(rows).contiguous()[:, None]

    def exponents(self, side: int, rows: int, groups: int, lowest: int) -> torch.Tensor:
        spread, centres = _EXPONENTS[self.scales]
        centre = centres(np.random.default_rng([self.seed, 3]), groups)[side]
        rng = np.random.default_rng([self.seed, 4, side])
        drawn = 127 + centre + rng.integers(-spread, spread + 1, (rows, groups))
        return torch.from_numpy(np.maximum(drawn, lowest).astype(np.uint8))

    def bias(self, columns: int, dtype: torch.dtype) -> torch.Tensor:
        """The output's dtype holds these values, so a target may cast them to that."""
        rng = np.random.default_rng([self.seed, 5])
        most = int(1 / torch.finfo(dtype).eps) if rng.random() < 0.5 else 100
        unit = pick(rng, (1, 1, 2**-6, 8 if dtype == torch.float16 else 2**12))
        values = rng.integers(-most, most + 1, columns) * unit * min(1024 / most, 1)
        return torch.from_numpy(values).float()

    def families(self) -> Iterator[str]:
        yield f"a × b: {' × '.join(self.pair)}"
        yield f"scales: {self.scales}"


def _matrices(scales: list[str]) -> st.SearchStrategy[Matrices]:
    plain_first = st.sampled_from([scales[0]] * 3 + scales)
    return st.builds(Matrices, st.sampled_from(_PAIRS), plain_first, SEEDS)


W8A8, MXFP4 = _matrices(list(_SCALES)), _matrices(list(_EXPONENTS))
