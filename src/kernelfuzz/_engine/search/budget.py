"""How long a run may take."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

DEFAULT_ALPHA = 1e-6
# After `wall_seconds`, the case in progress and the failures in hand get this long.
GRACE_SECONDS = 10
# What --time allows for loading a target, if it is not longer itself.
LOADING_SECONDS = 120


@dataclass(frozen=True)
class Budget:
    """A run ends at whichever limit it meets first."""

    cases: float = math.inf
    seconds: float = math.inf  # searching, with compiling and shrinking aside
    wall_seconds: float = math.inf  # everything
    shrink_seconds: float = 30  # for each finding, with compiling aside
    # Whatever is running when the grace ends is given up. Otherwise it is waited for, as a
    # library's first build can take longer than a whole budget.
    strict: bool = False

    @property
    def loading_seconds(self) -> float:
        return max(self.wall_seconds, LOADING_SECONDS) if self.strict else math.inf


BUDGETS = {
    "quick": Budget(cases=500, seconds=5, wall_seconds=60, shrink_seconds=10),
    "default": Budget(cases=10_000, seconds=30, wall_seconds=90),
    "long": Budget(seconds=600, wall_seconds=3600, shrink_seconds=120),
}


@dataclass(frozen=True)
class Shard:
    """One of `count` parts of a seed's cases, numbered from 1."""

    number: int
    count: int

    def __str__(self) -> str:
        return f"{self.number}/{self.count}"


WHOLE = Shard(1, 1)


def timer(seconds: float, excused: Callable[[], float] = lambda: 0) -> Callable[[], bool]:
    """Tells whether `seconds` have passed, not counting what `excused` has grown by."""
    deadline = time.monotonic() - excused() + seconds
    return lambda: time.monotonic() - excused() >= deadline
