"""Vectors of narrow numbers; and the indexer's queries and keys, with their weights and scales.

Most are small integers under power-of-two scales. Their result is exact on any hardware, so the
smallest slip shows; the error bound of other inputs has to allow for FP8 tensor cores.
"""

from collections.abc import Callable

import numpy as np
import torch
from numpy.random import Generator

from kernelfuzz._inputs.choices import choose, note, pick
from kernelfuzz.oracles.formats import MX_GROUP, NAN_CODE

Shape = tuple[int, int]
_POOL = 1021  # distinct keys: a prime, so that no tile size sees the same key twice


def _cast(values: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
    if dtype == torch.uint8:
        nearest = np.searchsorted([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5], np.abs(values))
        codes = (nearest + 8 * (values < 0)).astype(np.uint8)
        return torch.from_numpy(codes[:, 0::2] | codes[:, 1::2] << 4)
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return (
        torch.from_numpy(values).float().clamp(limits.min, limits.max).to(dtype).view(torch.uint8)
    )


def _every_code(rng: Generator, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
    """Consecutive vectors step each lane through all the codes."""
    codes = torch.arange(256, dtype=torch.uint8)
    if dtype.is_floating_point:
        codes = codes[~codes.view(dtype).float().isnan()]
        codes = codes[rng.permutation(len(codes))]
    lanes = shape[1] // 2 if dtype == torch.uint8 else shape[1]
    return codes[(np.arange(shape[0])[:, None] + rng.integers(256, size=lanes)) % len(codes)]


def _one_lane(rng: Generator, shape: Shape) -> np.ndarray:
    lane = (np.arange(shape[0]) + rng.integers(shape[1]))[:, None] % shape[1]
    return np.asarray((np.arange(shape[1]) == lane) * rng.choice([-1.0, 1.0], (shape[0], 1)))


_VECTORS: dict[str, Callable[[Generator, Shape], np.ndarray]] = {
    "small integers": lambda rng, shape: rng.integers(-4, 5, shape),
    "positive integers": lambda rng, shape: rng.integers(0, 5, shape),
    "ones": lambda rng, shape: np.ones(shape),
    "one lane": _one_lane,
    "last lanes": lambda rng, shape: (
        rng.integers(1, 4, shape) * (np.arange(shape[1]) >= shape[1] - pick(rng, (1, 2, 32)))
    ),
    "largest": lambda rng, shape: np.broadcast_to(rng.choice([448, -448], (shape[0], 1)), shape),
    "normal": lambda rng, shape: rng.normal(0, pick(rng, (0.05, 1, 100)), shape),
    "extreme": lambda rng, shape: rng.choice([448, -448, 2**-9, -(2**-9), 0, -0.0, 1], shape),
}
_PAIRS = (
    *[("small integers", "small integers")] * 4,
    ("positive integers", "positive integers"),
    ("ones", "small integers"),
    *[("one lane", "every code"), ("every code", "one lane")] * 2,
    ("normal", "normal"),
    ("extreme", "extreme"),
    ("every code", "every code"),
)
_WEIGHTS: dict[str, Callable[[Generator, Shape], np.ndarray]] = {
    "signed integers": lambda rng, shape: rng.choice([-3, -2, -1, 1, 2, 3], shape),
    "one head": _one_lane,
    "ones": lambda rng, shape: np.ones(shape),
    "negative": lambda rng, shape: -rng.integers(1, 4, shape),
    "normal": lambda rng, shape: np.round(rng.standard_normal(shape), 6),
}


def _in_runs(rng: Generator, count: int) -> np.ndarray:
    """Neighbours share a scale, so that the winners lie close together."""
    run = pick(rng, (32, 128, 256, count // 2 + 1))
    levels = 2.0 ** rng.integers(-2, 3, count // run + 1)
    levels[rng.integers(len(levels))] = 2**8
    return levels.repeat(run)[:count]


def _extreme(rng: Generator, count: int) -> np.ndarray:
    """Logits then lie beyond any finite sentinel, or within any epsilon."""
    return np.asarray(2.0 ** (rng.integers(-2, 3, count) + pick(rng, (-28, 22))))


_SCALES: dict[str, Callable[[Generator, int], np.ndarray]] = {
    "powers of two": lambda rng, count: 2.0 ** rng.integers(-2, 3, count),
    "ones": lambda rng, count: np.ones(count),
    "any": lambda rng, count: np.exp(rng.uniform(-1, 1, count) + pick(rng, (-9, 0, 5))),
    "in runs": _in_runs,
    "extreme": _extreme,
    "some zeros": lambda rng, count: rng.integers(3, size=count),
}


def vectors(family: str, rng: Generator, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
    """Rows of bytes. `shape` counts elements."""
    if family == "every code":
        return _every_code(rng, shape, dtype)
    return _cast(_VECTORS[family](rng, shape).astype(float), dtype)


def _pooled(family: str, rng: Generator, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
    pool = vectors(family, rng, (min(shape[0], _POOL), shape[1]), dtype)
    return pool[torch.arange(shape[0]) % _POOL]


def indexer_operands(
    rng: Generator, rows: int, heads: int, size: int, used: torch.Tensor, dtype: torch.dtype
) -> dict[str, torch.Tensor]:
    """`size` counts elements. The keys that are not `used` are poison."""
    pair = pick(rng, _PAIRS)
    note("q × kv", " × ".join(pair))
    q = _pooled(pair[0], rng, (rows * heads, size), dtype)
    q, kv = q.view(rows, heads, q.shape[1]), _pooled(pair[1], rng, (len(used), size), dtype)
    scaling = choose(rng, "scales", ("powers of two", "in runs", "extreme", *_SCALES))
    scales = torch.from_numpy(_SCALES[scaling](rng, len(used))).float()
    # max and relu can swallow a NaN, so some cases get a finite poison.
    finite = rng.random() < 1 / 4
    kv[~used], scales[~used] = (0x77, 2.0**40) if finite else (NAN_CODE[dtype], torch.nan)
    weighting = choose(rng, "weights", ("signed integers", "signed integers", *_WEIGHTS))
    weights = torch.from_numpy(_WEIGHTS[weighting](rng, (rows, heads))).float()
    if scaling == "extreme":  # they hold the queries' own scales
        weights *= pick(rng, (2**-10, 2**10))
    made = {"q": q.view(dtype), "kv": kv.view(dtype), "kv_scale": scales, "weights": weights}
    spread = 10 if pair[0] == "extreme" else 1
    for name in ("q", "kv") if dtype == torch.uint8 else ():  # MXFP4's, one for each group
        shape = (*made[name].shape[:-1], size // MX_GROUP)
        drawn = rng.integers(127 - spread, 128 + spread, shape, dtype=np.uint8)
        made[f"{name}_exponents"] = torch.from_numpy(drawn)
    return made


# What every implementation takes. A contract's `sizes` may name others.
HEAD_SIZES = {"H": (8, 16, 32, 64), "D": (32, 64, 128)}
