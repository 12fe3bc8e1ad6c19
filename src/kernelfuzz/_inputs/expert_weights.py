"""Tokens, and the weights of experts.

Dense noise would hide a lost term behind the roundings between two products. So most rows of the
weights have only a few elements, and most values need no rounding at any step.
"""

import numpy as np
import torch
from numpy.random import Generator

from kernelfuzz._inputs.choices import choose, pick

_POOL = 127  # distinct tokens: a prime, so that no tile size sees the same token twice
_SIGNED = (-2, -1, 1, 2)

Size = tuple[int, int, int]
Made = dict[str, torch.Tensor]


def _lanes(rng: Generator, shape: tuple[int, ...], depth: int) -> np.ndarray:
    """Mostly they run through all lanes. One in eight is at an end, where tiles are ragged."""
    lanes = np.resize(rng.permutation(depth), shape)
    ends = rng.choice([depth - 1, depth - 1, 0, (depth - 1) // 64 * 64], shape)
    return np.where(rng.random(shape) < 1 / 8, ends, lanes)


def _sparse(
    rng: Generator, size: Size, count: int, unit: float, device: torch.device
) -> torch.Tensor:
    """Each row has up to `count` small multiples of `unit`."""
    shape, made = (*size[:2], 1), torch.zeros(size, dtype=torch.float32, device=device)
    for _ in range(count):  # one at a time, so that a lane drawn twice ends alike on every device
        lanes, values = _lanes(rng, shape, size[2]), rng.choice(_SIGNED, shape) * unit
        made.scatter_(2, *(torch.from_numpy(t).to(device) for t in (lanes, values.astype("f4"))))
    return made


def _dense(rng: Generator, size: Size, values: np.ndarray, device: torch.device) -> torch.Tensor:
    """A run of `values` of prime length, repeated."""
    run, count = rng.choice(values, 65521).astype("f4"), int(np.prod(size))
    return torch.from_numpy(run).to(device).repeat(-(-count // len(run)))[:count].view(size)


def _tokens(pool: np.ndarray, count: int, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(pool).to(device)[torch.arange(count, device=device) % _POOL]


def in_16_bits(
    rng: Generator, tokens: int, size: Size, dtype: torch.dtype, device: torch.device
) -> Made:
    """`size` is (E, I, D). Every step of every expert stays within fp16's range, if x is fp16."""
    (experts, inner, width), few = size, (min(tokens, _POOL), size[2])
    kind = choose(rng, "experts", ("integers",) * 4 + ("one lane", "curved", "curved", "normal"))
    count, back = pick(rng, (1, 2, 4, 8)), (experts, width, inner)
    down = _sparse(rng, back, pick(rng, (1, 2, 4, 8)), 2**-4, device)
    if kind == "integers":  # gates are multiples of 32, which an activation passes or zeroes
        x = rng.integers(-3, 4, few).astype(float)
        gate, up = (_sparse(rng, size, count, unit, device) for unit in (32, 2**-4))
    elif kind == "one lane":
        x = (np.arange(width) == _lanes(rng, (few[0], 1), width)) * rng.choice(_SIGNED, few)
        gate = _dense(rng, size, np.array([-128, 0, 32, 32, 64]), device)
        up = _dense(rng, size, np.arange(-7, 8) / 4, device)
    elif kind == "curved":  # each output shows one activation
        x = rng.integers(-16, 17, few) / 4 if rng.random() < 2 / 3 else rng.normal(0, 2, few)
        gate, up = (_sparse(rng, size, 1, 1, device) for _ in "gu")
        down = _sparse(rng, back, 1, 1, device)
    else:
        x, noise = rng.standard_normal(few), rng.standard_normal(4096)
        gate, up = (_dense(rng, size, noise / width**0.5, device) for _ in "gu")
        down = _dense(rng, back, noise / inner**0.5, device)
    if dtype == torch.bfloat16:  # beyond fp16's range in the tokens and in between, and back
        shift = 2.0 ** pick(rng, (0, 0, 0, 18, -18))
        in_x = max(shift, 1)  # smaller tokens would need gates above the largest legal weight
        x, gate, up, down = x * in_x, gate / in_x, up * (shift / in_x), down / shift
    return {"x": _tokens(x, tokens, device), "w1": torch.cat([gate, up], 1), "w2": down}


def in_fp8(
    rng: Generator,
    tokens: int,
    size: Size,
    block: tuple[int, int],
    dtype: torch.dtype,
    device: torch.device,
) -> Made:
    """Each group of x holds a 7, which is 448 times a power of two, so quantising loses nothing."""
    (experts, inner, width), (bn, bk) = size, block
    groups = (min(tokens, _POOL), width // bk)
    x = rng.integers(-7, 8, (*groups, bk)).astype(float)
    np.put_along_axis(x, _lanes(rng, (*groups, 1), bk), rng.choice([-7, 7], (*groups, 1)), 2)
    if choose(rng, "x", ("exact in FP8",) * 3 + ("normal",)) == "normal":
        x = rng.normal(0, 2, x.shape).clip(-7, 7)
    x *= 2.0 ** rng.integers(-2, 1, (*groups, 1)) * (rng.random((*groups, 1)) > 0.1)

    count, code = pick(rng, (1, 1, 2, 4)), 2.0 ** pick(rng, (-3, 0, 4, 7))
    gate, up = (_sparse(rng, size, count, code * unit, device) for unit in (1, 2**-3))
    down = _sparse(rng, (experts, width, inner), pick(rng, (1, 2, 4)), code, device)
    kind = choose(rng, "scales", ("powers of two",) * 3 + ("any", "tiny", "far apart"))
    shapes = (experts, 2 * inner // bn, width // bk), (experts, width // bn, inner // bk)
    powers = (rng.uniform(-2, 1, s) if kind == "any" else rng.integers(-2, 2, s) for s in shapes)
    first, second = (2.0**power / code for power in powers)
    if kind == "tiny":  # as checkpoints give their dead experts; the activation underflows
        first[rng.random(experts) < 1 / 2] *= 2.0**-76
    elif kind == "far apart" and dtype == torch.bfloat16:  # one scale for a row would lose groups
        shift = 2.0 ** (20 * rng.integers(2, size=groups[1]))
        x, first = x * shift[:, None], first / shift
    return {
        "x": _tokens(x.reshape(-1, width), tokens, device),
        "w1": torch.cat([gate, up], 1),
        "w2": down,
        "w1_scale": torch.from_numpy(first),
        "w2_scale": torch.from_numpy(second / 8),
    }


def routing_weights(rng: Generator, tokens: int, k: int) -> np.ndarray:
    kind = choose(rng, "weights", ("powers of two",) * 3 + ("some zeros", "softmax", "scaled"))
    if kind in ("softmax", "scaled"):
        shares = np.exp(rng.normal(0, pick(rng, (1, 4)), (tokens, k)))
        return np.asarray(shares / shares.sum(1, keepdims=True) * (2.5 if kind == "scaled" else 1))
    powers = 2.0 ** -rng.permuted(np.tile(np.arange(k) % 7, (tokens, 1)), axis=1)
    powers *= 2.0 ** -rng.integers(2, size=(tokens, 1))
    return np.asarray(powers * (rng.random((tokens, k)) > 0.3 * (kind == "some zeros")))
