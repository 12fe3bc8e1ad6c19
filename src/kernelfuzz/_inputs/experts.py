"""A router's logits and correction biases."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.random import Generator

from kernelfuzz._core.operation import Shape
from kernelfuzz._inputs.choices import choose, pick, some
from kernelfuzz._inputs.rows import LOGIT_EDITS, Values, assignment, batch, draw_row

# Where a sigmoid saturates, loses its digits to a sum with 1, and underflows.
_OFFSETS = (*[0] * 8, -3, -6, -12, -30, -95, -200, -200, 8, 20, 100)

# Each gives [groups, size], or what broadcasts to it.
_BIASES: dict[str, Callable[[Generator, tuple[int, int]], np.ndarray]] = {
    "zero": lambda rng, shape: np.zeros(1),
    "small": lambda rng, shape: rng.normal(0, pick(rng, (0.01, 0.1, 0.3)), shape),
    "negative": lambda rng, shape: -pick(rng, (1, 2, 50)) - rng.random(shape) * pick(rng, (0, 0.5)),
    "large and close": lambda rng, shape: (
        pick(rng, (8, 100, 1000, -1000)) + rng.random(shape) * pick(rng, (0.01, 0.2))
    ),
    "dominant": lambda rng, shape: rng.normal(0, 10, shape),
    "few levels": lambda rng, shape: rng.integers(-1, 2, shape) / 2,
    "one for each group": lambda rng, shape: rng.integers(-2, 2, (shape[0], 1)) / 4,
    "alike in all groups": lambda rng, shape: rng.normal(0, 0.2, shape[1]),
}


def _tie_groups(rng: Generator, groups: Values) -> None:
    groups[rng.random(len(groups)) < 0.6] = groups[groups.max(1).argmax()]


def _tie_inside(rng: Generator, groups: Values) -> None:
    """Some groups hold their best value twice."""
    tied = rng.random(len(groups)) < 0.5
    neighbour = (groups.argmax(1) + 1) % groups.shape[1]
    groups[tied, neighbour[tied]] = groups.max(1)[tied]


def _lone_stars(rng: Generator, groups: Values) -> None:
    """The best experts stand alone in their groups, which therefore lose."""
    lonely = groups.max(1) >= np.median(groups.max(1))
    groups[lonely[:, None] & (groups < groups.max(1, keepdims=True))] -= 6


_GROUP_EDITS: dict[str, Callable[[Generator, Values], None]] = {
    "as they come": lambda rng, groups: None,
    "tied": _tie_groups,
    "ties inside": _tie_inside,
    "lone stars": _lone_stars,
}


def experts(
    rng: Generator, shape: Shape, dtype: torch.dtype, contract: Any, device: torch.device
) -> dict[str, torch.Tensor]:
    tokens, count, groups = shape["T"], shape["E"], shape.get("groups", 1)
    edits, limit = (*LOGIT_EDITS, *["NaN"] * contract.nan_rows), torch.finfo(dtype).max
    grouping = choose(rng, "grouping", _GROUP_EDITS) if "groups" in shape else "as they come"
    distinct = []
    for _ in some(rng, min(tokens, 6)):
        values = draw_row(rng, edits, _OFFSETS, any_magnitude=False).values(count, (shape["k"],))
        with np.errstate(all="ignore"):
            _GROUP_EDITS[grouping](rng, values.reshape(groups, -1))
        distinct.append(np.clip(values, -limit, limit, out=values, where=np.isfinite(values)))
    made = {"logits": batch(distinct, assignment(rng, len(distinct), tokens), device)}
    if shape.get("bias", True):
        size = (groups, count // groups)
        drawn = _BIASES[choose(rng, "biases", ("zero", "small", "negative", *_BIASES))](rng, size)
        made["bias"] = torch.from_numpy(drawn + np.zeros(size)).flatten()
    return made
