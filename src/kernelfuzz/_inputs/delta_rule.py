"""Tokens for the gated delta rule.

Its bound grows with the number of writes that meet in a state. So most inputs have few of those:
sparse keys, few tokens that write, or a decay that soon forgets.
"""

import numpy as np
from numpy.random import Generator

from kernelfuzz._inputs.choices import choose, pick

Size = tuple[int, ...]
_KEYS = ("one-hot", "one-hot", "two columns", "two columns", "dense")
_QUERIES = ("like the keys", "the token's key", "an earlier key", "dense")
_NORMS = ([1.0], [0.5, 1])
# At 1e-3 the eps counts, and at 300 a square overflows fp16.
_RAW_NORMS = ([0.5, 3, 10], [0, 1e-3, 2e-3, 1], [1.0, 300])
_BETAS = ("any", "any", "ones", "small", "few writes", "few writes", "few writes")
_GATES = ("none", "slow", "slow", "as in a model", "as in a model", "fast", "strong", "resets")


def columns(rng: Generator, width: int) -> np.ndarray:
    """Those in which sparse keys lie. The last one is where a tile ends."""
    count = pick(rng, (1, 2, 4, 16, width, width))
    return np.append(rng.permutation(width)[: count - 1], width - 1)


def one_hot(rng: Generator, size: Size, among: np.ndarray) -> np.ndarray:
    signs = rng.choice([-1.0, 1.0], (*size[:-1], 1))
    return np.where(np.arange(size[-1]) == rng.choice(among, signs.shape), signs, 0)


def _unit(rng: Generator, size: Size, kind: str, among: np.ndarray) -> np.ndarray:
    if kind == "one-hot":
        return one_hot(rng, size, among)
    if kind == "dense":
        x = rng.standard_normal(size)
    else:
        x = one_hot(rng, size, among) + one_hot(rng, size, among) * rng.random((*size[:-1], 1))
    # Rounding must not make it longer than 1.
    return np.asarray(x / np.linalg.norm(x, axis=-1, keepdims=True).clip(1e-9) * (1 - 2**-8))


def queries_and_keys(rng: Generator, size: Size, l2norm: bool) -> tuple[np.ndarray, np.ndarray]:
    kind, among = choose(rng, "keys", _KEYS), columns(rng, size[-1])
    k = _unit(rng, size, kind, among)
    match choose(rng, "queries", _QUERIES):
        case "the token's key":
            q = k
        case "an earlier key":
            q = np.roll(k, pick(rng, (1, 2, 16, 64)), 0)
        case other:
            q = _unit(rng, size, "dense" if other == "dense" else kind, among)
    norms = pick(rng, _RAW_NORMS if l2norm else _NORMS)
    return q * rng.choice(norms, (*size[:-1], 1)), k * rng.choice(norms, (*size[:-1], 1))


def betas(rng: Generator, size: Size, longest: int) -> np.ndarray:
    match choose(rng, "beta", _BETAS):
        case "ones":
            return np.ones(size)
        case "small":
            return rng.random(size) / 16
        case "few writes":
            writes = rng.random(size) < 4 / max(longest, 1)
            return np.where(writes, rng.uniform(0.25, 1.5, size).clip(0, 1), 0)
    return rng.random(size)


def gates(rng: Generator, size: Size) -> np.ndarray:
    match choose(rng, "g", _GATES):
        case "none":
            return np.zeros(size)
        case "slow":  # a state in 16 bits would not move
            return -rng.uniform(1e-3, 2e-3, size)
        case "as in a model":  # each head has a rate of its own
            return np.asarray(-np.exp(rng.uniform(-6, 1, size[1:])) * rng.exponential(1, size))
        case "fast":
            return -rng.uniform(0, 2, size)
        case "strong":  # the inverse of a chunk's decay overflows
            return -rng.uniform(0, pick(rng, (8, 64)), size)
    return np.where(rng.random(size) < 1 / 16, -128, -rng.uniform(0, 0.05, size))
