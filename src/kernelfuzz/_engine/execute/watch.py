"""What the interpreter's hooks know about the call in progress."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from kernelfuzz._engine.execute.memory import Placed
from kernelfuzz._engine.execute.schedules import Schedule
from kernelfuzz._engine.execute.suspicions import Suspicions


@dataclass
class Watch:
    placed: Sequence[Placed] = ()
    windows: Mapping[str, torch.Tensor] = field(default_factory=dict)
    reads_padding: bool = False
    on_progress: Callable[[], None] = lambda: None
    # Work beyond these counts is no longer a sign of life, or an endless loop would pass for one.
    launches_left: int = 0
    accesses_per_program: int = 0
    # What `torch.empty` has returned, by address: the size and bits of an element.
    poisoned: Mapping[int, tuple[int, int]] = field(default_factory=dict)
    finds_conflicts: bool = False  # which takes the grid's order
    schedule: Schedule | None = None
    longest: int = 0  # the accesses of any one program in the grid's order

    steps: int = 0  # of arithmetic: a measure of time that is the same on every machine
    accesses: int = 0  # since a program last started
    forges_pointers: bool = False
    launches: Counter[str] = field(default_factory=Counter)  # by kernel
    suspicions: Suspicions = field(default_factory=Suspicions)
