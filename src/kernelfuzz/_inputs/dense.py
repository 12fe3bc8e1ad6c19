"""Hostile values for a tensor of which nothing is known but its shape and dtype.

Rounding hides a lost term among random ones, so many of these make one term decisive, or every sum
exact. Magnitudes stay where fp32 holds the square of a product of two, and a sum of those, as
kernels take for granted.
"""

from collections.abc import Callable

import numpy as np
import torch
from numpy.random import Generator

from kernelfuzz._core.case import integer_limits, wide
from kernelfuzz._inputs.choices import choose, pick
from kernelfuzz._inputs.rows import draw_row

Shape = tuple[int, int]  # a row is the last axis
_LARGEST = 3e4  # fp16 holds the sum of two
_WIDE_RANGE = (torch.bfloat16, torch.float32, torch.float64)
_POOL = 127  # distinct rows: a prime, so that no tile size sees the same row twice


def edges(rng: Generator, shape: Shape) -> np.ndarray:
    """A mask of one column in each row: at an end, or beside the edge of a tile."""
    rows, width = shape
    tile = 2 ** rng.integers(max(width - 1, 1).bit_length(), size=rows)
    last_tile = (width - 1) // tile * tile
    places = np.stack([tile * 0 + width - 1, tile * 0, last_tile, last_tile - 1, tile - 1, tile])
    which = rng.choice([0, 0, 0, 1, 2, 3, 4, 5], rows)
    return np.asarray(np.arange(width) == places[which, np.arange(rows), None] % width)


def _by_row(rng: Generator, shape: Shape, lowest: float, highest: float) -> np.ndarray:
    return np.asarray(10 ** rng.uniform(lowest, highest, (shape[0], 1)))


def _signs(rng: Generator, shape: Shape) -> np.ndarray:
    return rng.choice([-1.0, 1.0], shape)


def _between_powers(rng: Generator, shape: Shape, lowest: int, highest: int) -> np.ndarray:
    return np.asarray(_signs(rng, shape) * 2 ** rng.uniform(lowest, highest, shape))


def _scores(rng: Generator, shape: Shape) -> np.ndarray:
    """The rows that selection kernels get: ties, crowds and remote tails."""
    edits = ("ties at the cutoff", "crowded at the cutoff", "remote tail")
    rows = [draw_row(rng, edits, (0, 0, 30, -100), smooth=True) for _ in range(min(shape[0], 3))]
    return np.resize([row.values(shape[1], (1, 2, 8)) for row in rows], shape)


def _midpoints(rng: Generator, shape: Shape) -> np.ndarray:
    """Halves, beside a peak that makes a quantiser's scale a power of two."""
    values = rng.integers(-40, 41, shape) / 2
    values = np.where(edges(rng, shape), pick(rng, (127, -127, 448, -448)), values)
    return values * 2.0 ** rng.integers(-6, 3)


FAMILIES: dict[str, Callable[[Generator, Shape], np.ndarray]] = {
    "normal": lambda rng, shape: rng.standard_normal(shape),
    "small integers": lambda rng, shape: rng.integers(-4, 5, shape),
    "positive integers": lambda rng, shape: rng.integers(1, 5, shape),
    "powers of two": lambda rng, shape: _signs(rng, shape) * 2.0 ** rng.integers(-3, 4, shape),
    "ones": lambda rng, shape: np.ones(shape),
    "all equal": lambda rng, shape: np.ones(shape) * rng.normal(0, 3, (shape[0], 1)),
    "one-hot": lambda rng, shape: np.arange(shape[1]) == rng.integers(shape[1], size=(shape[0], 1)),
    "one-hot at an edge": lambda rng, shape: edges(rng, shape) * _signs(rng, shape),
    "a spike at an edge": lambda rng, shape: (
        rng.standard_normal(shape) + edges(rng, shape) * pick(rng, (20, 100, -100, 300, 3000))
    ),
    "some zero rows": lambda rng, shape: (
        rng.standard_normal(shape) * (rng.random((shape[0], 1)) < 0.5)
    ),
    "near eps": lambda rng, shape: rng.standard_normal(shape) * _by_row(rng, shape, -5, -2),
    "wide": lambda rng, shape: rng.normal(0, pick(rng, (4, 10, 30, 100)), shape),
    "large": lambda rng, shape: rng.standard_normal(shape) * _by_row(rng, shape, 2, 4),
    "any magnitude": lambda rng, shape: _signs(rng, shape) * 10 ** rng.uniform(-7, 4, shape),
    "a common offset": lambda rng, shape: (
        rng.standard_normal(shape) + pick(rng, (10, -10, 100, -100, 1000, -1e4))
    ),
    "negative": lambda rng, shape: -1 - np.abs(rng.normal(0, pick(rng, (1, 30)), shape)),
    "scores": _scores,
    "midpoints": _midpoints,
}
# For the formats with fp32's range. A step through fp16 is finer than bf16's own rounding, and so
# shows only where it overflows or underflows.
BEYOND_FP16: dict[str, Callable[[Generator, Shape], np.ndarray]] = {
    "too large for fp16": lambda rng, shape: _between_powers(rng, shape, 15, 20),
    "too small for fp16": lambda rng, shape: _between_powers(rng, shape, -30, -20),
    "a few too large for fp16": lambda rng, shape: np.where(
        edges(rng, shape), _between_powers(rng, shape, 16, 20), rng.standard_normal(shape)
    ),
}
# Beside a hostile tensor, the others mostly let its terms through as they are.
QUIET = ("normal", "normal", "ones", "small integers", "positive integers", "powers of two")


def values(
    rng: Generator, name: str, shape: list[int], dtype: torch.dtype, hostile: bool = True
) -> torch.Tensor:
    """As float64 or int64, within what `dtype` holds."""
    width, count = shape[-1] if shape else 1, int(np.prod(shape[:-1]))
    if not width * count:
        return wide(torch.zeros(shape, dtype=dtype))
    size = (min(count, _POOL), width)
    if dtype.is_floating_point:
        families = FAMILIES | (BEYOND_FP16 if dtype in _WIDE_RANGE else {})
        family = choose(rng, f"values of {name}", families if hostile else QUIET)
        limit = np.inf if family in BEYOND_FP16 else min(torch.finfo(dtype).max, _LARGEST)
        pool = np.clip(families[family](rng, size).astype(float), -limit, limit)
    else:
        low, high = integer_limits(dtype)
        ranges = {"small": (-4, 4), "any": (-(2**15), 2**15), "zero": (0, 0), "one": (1, 1)}
        least, most = ranges[choose(rng, f"values of {name}", ("any", "small", "any", *ranges))]
        pool = rng.integers(max(low, least), min(high, most) + 1, size)
    return torch.from_numpy(pool)[torch.arange(count) % _POOL].view(shape)


def related(rng: Generator, name: str, other: torch.Tensor) -> torch.Tensor:
    """Another tensor's finite values, as float64. Each row keeps its magnitudes."""
    made = other.double().nan_to_num(0, 0, 0)
    kinds = ("another's", "another's, negated", "another's, shuffled", "another's, shuffled")
    kind = choose(rng, f"values of {name}", kinds)
    if kind == "another's, shuffled" and made.ndim:
        return made[..., torch.from_numpy(rng.permutation(made.shape[-1]))]
    return -made if kind == "another's, negated" else made


def within_domain(made: torch.Tensor, example: torch.Tensor) -> torch.Tensor:
    """What an example suggests that a kernel may count on stays so: scales are positive,
    probabilities add up to 1, and a mask's infinities stay where they are."""
    example = example.double()
    finite = example[example.isfinite()]
    if finite.numel() and finite.min() >= 0:
        made = made.abs()
        if finite.min() > 0:
            made = torch.where(made == 0, finite.median(), made)
        sums = example.sum(-1, keepdim=True)
        if example.ndim and example.shape[-1] > 1 and ((sums - 1).abs() < 1e-2).all():
            made = (made / made.sum(-1, keepdim=True)).nan_to_num(1 / made.shape[-1])
    return torch.where(example.isfinite(), made, example)
