"""Pairs of attention states, each an output with its log-sum-exp, that show a wrong merge."""

import numpy as np
import torch
from numpy.random import Generator

from kernelfuzz._inputs import dense
from kernelfuzz._inputs.choices import choose, pick

Rows = tuple[int, int]  # tokens and heads

# Where the larger lse of a pair lies. exp overflows fp16 at 11 and fp32 at 89, and finite numbers
# that stand in for -inf lie from -10,000 down.
_LEVELS = {
    "usual": (0, 3, 8),
    "negative": (-5, -20, -50),
    "beyond exp": (12, 80, 90, 130, 800, -90, -105, -150, -800),
    "sunken": (-1.1e4, -3e4, -6e4, -7e4, -1.1e5, -1.1e6),
    "raised": (1.1e4, 7e4, 1.1e6),
}
_EMPTY = ("none", "none", "none", "some heads", "some heads", "some tokens", "a", "b")


def lse_pairs(rng: Generator, rows: Rows, both_empty: bool) -> tuple[np.ndarray, np.ndarray]:
    levels = choose(rng, "lse", ("usual", "usual", "usual", *_LEVELS, "any", "any"))
    every = [level for some in _LEVELS.values() for level in some]
    top = rng.choice(_LEVELS.get(levels, every), rows) + rng.normal(0, pick(rng, (0, 1, 1)), rows)
    gaps = {
        "none": np.zeros(rows),
        "tiny": 10 ** rng.uniform(-4, -1, rows),
        "small": rng.uniform(0, 3, rows),
        "faint": rng.uniform(3, 18, rows),
        # A weight underflows, and the exponential of the difference overflows.
        "vast": rng.choice([20, 50, 88, 90, 104, 130, 800, 3e4], rows),
    }
    kind = choose(rng, "gap between the lse", ("small", "small", *gaps, "any", "any", "any"))
    gap = gaps.get(kind, np.choose(rng.integers(len(gaps), size=rows), list(gaps.values())))
    a_is_lower = rng.random(rows) < 1 / 2
    a_lse, b_lse = top - gap * a_is_lower, top - gap * ~a_is_lower

    empty = choose(rng, "empty states", _EMPTY)
    whole = (rows[0], 1) if empty == "some tokens" else rows
    a_empty, b_empty = (
        rng.random(whole) < (1 / 3 if empty.startswith("some") else empty == side) for side in "ab"
    )
    if both_empty and rng.random() < 1 / 2:
        neither = rng.random(whole) < 1 / 3
        a_empty, b_empty = a_empty | neither, b_empty | neither
    else:
        b_empty &= ~a_empty
    return np.where(a_empty, -np.inf, a_lse), np.where(b_empty, -np.inf, b_lse)


def value_pairs(
    rng: Generator, shape: tuple[int, int, int], dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """They repeat after a prime number of heads, each of which has weights of its own."""
    size = (min(shape[0] * shape[1], 251), shape[2])
    a, b = rng.standard_normal((2, *size))
    limits = torch.finfo(dtype)
    kinds = ("normal", "normal", "apart", "apart", "equal", "opposite", "largest", "least", "any")
    match choose(rng, "values", kinds):
        case "apart":  # each output is one side's weight, however faint, times one value
            of_a = rng.random(size) < 1 / 2
            a, b = a * of_a, b * ~of_a
        case "equal":  # the weights have to add up to 1
            b = a
        case "opposite":  # a rounding before the sum is not hidden by the one after it
            b = -a
        case "largest":  # a sum overflows unless it is normalised first, or kept in fp32
            a, b = rng.uniform(0.6, 1, (2, *size)) * np.sign(a) * min(limits.max, 1e30)
        case "least":
            a, b = (side * max(limits.smallest_normal, 1e-30) for side in (a, b))
        case "any":
            a, b = (dense.values(rng, name, list(size), dtype).numpy() for name in "ab")
    heads = torch.arange(shape[0] * shape[1]) % max(size[0], 1)
    first, second = (torch.from_numpy(side).to(dtype)[heads].view(shape) for side in (a, b))
    return first, second
