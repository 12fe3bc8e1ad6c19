"""The operands and bias of a GEMM in 16 bits. Most products are exact, so one wrong term shows."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.random import Generator

from kernelfuzz._core.operation import Shape
from kernelfuzz._inputs.choices import choose, pick

_POOL = 127  # distinct rows: a prime, so that no tile size sees the same row twice

Size = tuple[int, int]
Pair = tuple[np.ndarray, np.ndarray]


def _sparse_integers(rng: Generator, left: Size, right: Size) -> Pair:
    """Their sums stay within about 256, where bf16 holds every integer."""
    kept = rng.random(right) < 96 / right[1]
    kept[:, -1] |= rng.random(right[0]) < 1 / 2
    return rng.integers(-3, 4, left), rng.choice([-2, -1, 1, 2], right) * kept


def _one_lane(rng: Generator, left: Size, right: Size) -> Pair:
    """Each output is one element of b, with all its bits, and some are fp16's subnormals."""
    lanes = left[1] - 1 - np.arange(left[0])[:, None] * pick(rng, (1, 67)) % left[1]
    values = rng.standard_normal(right) * 2.0 ** rng.integers(-20, 12, right)
    return (np.arange(left[1]) == lanes) * rng.choice([-1, 1], (left[0], 1)), values


def _cancelling(rng: Generator, left: Size, right: Size) -> Pair:
    """A large term, a small one and the large one's opposite, which lie in different splits."""
    a, b = np.zeros(left), np.zeros(right)
    large = pick(rng, (16, 64, 256))  # the last one's square overflows fp16
    for lane in rng.integers(left[1], size=3):
        a[:, lane], b[:, lane] = (rng.integers(-3, 4, rows) for rows in (left[0], right[0]))
    a[:, 0], a[:, -1], b[:, 0], b[:, -1] = large, large, large, -large
    return a, b


_FAMILIES: dict[str, Callable[[Generator, Size, Size], Pair]] = {
    "sparse integers": _sparse_integers,
    "one lane": _one_lane,
    "cancelling": _cancelling,
    "small integers": lambda rng, *sizes: (
        rng.integers(-4, 5, sizes[0]),
        rng.integers(-4, 5, sizes[1]),
    ),
    "positive integers": lambda rng, *sizes: (
        rng.integers(3, size=sizes[0]),
        rng.integers(3, size=sizes[1]),
    ),
    "normal": lambda rng, *sizes: (rng.standard_normal(sizes[0]), rng.normal(0, 0.05, sizes[1])),
}


def operands(
    rng: Generator, shape: Shape, dtype: torch.dtype, device: torch.device
) -> dict[str, torch.Tensor]:
    family = _FAMILIES[choose(rng, "a × b", ["sparse integers"] * 3 + [*_FAMILIES])]
    rows, depth = (shape["M"], shape["N"]), shape["K"]
    left, right = ((min(count, _POOL), depth) for count in rows)
    swapped = rng.random() < 1 / 2
    pools = family(rng, right, left)[::-1] if swapped else family(rng, left, right)
    # bf16 reaches far beyond fp16, with ordinary products or not.
    far = (0, 0), (0, 0), (0, 0), (20, -20), (-28, 28), (-20, -20), (12, 12)
    fitting = far[:-1] if shape["out_dtype"] == torch.float16 else far
    shifts = pick(rng, fitting if dtype == torch.bfloat16 else far[:1])
    made = {}
    for name, pool, count, shift in zip("ab", pools, rows, shifts, strict=True):
        values = torch.from_numpy(pool * 2.0**shift).to(dtype).to(device)
        made[name] = values[torch.arange(count, device=device) % _POOL]
    bias = rng.integers(-100, 101, rows[1]) * pick(rng, (1, 1, 2**-6, 8)) * 2.0 ** sum(shifts)
    return made | {"bias": torch.from_numpy(bias)}
