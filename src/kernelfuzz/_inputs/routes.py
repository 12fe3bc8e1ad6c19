"""What a router has chosen, and which of its experts are on this GPU."""

import numpy as np
from numpy.random import Generator

from kernelfuzz._inputs.choices import choose, pick

_KINDS = ("even", "even", "skewed", "the same for all", "the last ones", "at the edges of blocks")


def choices(rng: Generator, tokens: int, k: int, experts: int, block: int) -> np.ndarray:
    """[tokens, k] ids, distinct for each token. Experts get about whole blocks, in one family."""
    kind, teams = choose(rng, "ids", _KINDS), experts // k
    # Each token takes one team of k experts, so a team's count is that of all its members.
    if kind == "at the edges of blocks":
        counts = rng.choice([0, 1, block - 1, block, block, block + 1, 2 * block], teams)
        team = np.concatenate([np.arange(teams).repeat(counts), np.full(tokens, teams - 1)])
        ids = rng.permutation(team[:tokens])[:, None] * k + np.arange(k)
    else:
        spread = {"even": rng.random(tokens), "skewed": rng.random(tokens) ** 4}
        first = spread.get(kind, np.zeros(tokens)) * experts
        steps = np.arange(k) if kind == "the last ones" else rng.permutation(experts)[:k]
        ids = (first.astype(int)[:, None] + steps) % experts
    names = np.arange(experts)[::-1] if kind == "the last ones" else rng.permutation(experts)
    return np.asarray(names[rng.permuted(ids, axis=1)])


def with_gaps(rng: Generator, ids: np.ndarray) -> np.ndarray:
    """-1 in some slots, as under expert parallelism, or in the last rows, as in a padded batch."""
    kind = choose(rng, "-1 in ids", ("none", "few", "most", "last rows", "last rows", "all"))
    share = {"few": 0.15, "most": 0.8, "all": pick(rng, (0.5, 1))}.get(kind, 0)
    ids = np.where(rng.random(ids.shape) < share, -1, ids)
    if kind == "last rows":
        ids[rng.integers(len(ids) + 1) :] = -1
    return ids


def expert_map(rng: Generator, experts: int, local: int) -> np.ndarray:
    kind = choose(rng, "expert_map", ("one run", "the last ones", "round robin", "shuffled"))
    step = experts // local if kind == "round robin" else 1
    room = experts - (local - 1) * step
    present = (room - 1 if kind == "the last ones" else rng.integers(room)) + step * np.arange(
        local
    )
    made = np.full(experts, -1)
    made[rng.permutation(experts)[:local] if kind == "shuffled" else present] = np.arange(local)
    return made
