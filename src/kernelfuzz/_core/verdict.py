"""How an operation says what a right answer is."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Protocol

import torch

from kernelfuzz._core.callbacks import Callback
from kernelfuzz._core.case import Args

# By name: what a target returned, and then the arguments that it has to update.
Outputs = Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Range:
    """Each element of `output` lies from `low` to `high`, or equals `low` if there is no `high`.

    `where` masks the elements that are specified. Without it, NaN stands for an unspecified one.
    `rows` lets a verdict judge a large output in pieces, along its first axis.
    """

    output: str
    low: torch.Tensor
    high: torch.Tensor | None = None
    _: KW_ONLY
    where: torch.Tensor | None = None
    rows: slice | None = None
    expected: torch.Tensor | None = None  # the value to show; by default, the middle
    cause: str = ""  # what to call a finite value that is out of range
    invalid: str = ""  # and one that is NaN or infinite


@dataclass(frozen=True)
class Verdict:
    """Each function gets, by name, whichever it asks for of the arguments, the outputs, `args`,
    `outputs` and `contract`.

    `judge` returns or yields a `Range` for each output, or raises `Failure`, or asserts. The
    message, picture and reproducer follow from ranges, so the rest is for other verdicts.
    """

    judge: Callback
    _: KW_ONLY
    # The outputs without what is left open in them, to compare two runs bit for bit.
    canonical: Callback | None = None
    # Lines of plain torch that assert that `out` is right. `call(**changes)` gives another output.
    # `usual_checks()` gives the lines that follow from the ranges.
    script: Callback | None = None
    # Gets the `fault` of an `output` that is out of range, and gives fields to replace in it.
    explain: Callback | None = None
    # Also gets the `fault`, and the outputs of all the case's `calls`. None leaves it to ranges.
    picture: Callback | None = None
    # How two right answers can differ, and how the canonical outputs `one` and `other` do.
    leeway: str = "rounding"
    difference: Callback | None = None
    # A test that makes calls of its own through `trial`, and the arguments of such a call, from
    # its `copies` and `call_seed`.
    repeated: Callback | None = None
    restage: Callback | None = None


@dataclass(frozen=True)
class Power:
    """What a statistical pass could have seen."""

    draws: int
    bias: float  # the smallest shift of probability that was likely to be caught


@dataclass(frozen=True)
class Sharpness:
    """What a pass within bounds could have seen."""

    elements: int = 0
    too_wide: int = 0  # of those: their bounds could show nothing
    share: float = 0  # the largest error over its bound

    def plus(self, other: "Sharpness") -> "Sharpness":
        counts = self.elements + other.elements, self.too_wide + other.too_wide
        return Sharpness(*counts, max(self.share, other.share))


class Trial(Protocol):
    """One case's access to the target, for verdicts that need many calls."""

    contract: Any
    alpha: float  # the chance with which this case may accuse a correct target
    effort: float  # what it may spend; 1 is a few tenths of a second
    spent: float  # counted in elements and calls, never by a clock

    def call(self, args: Args) -> Outputs: ...

    def takes(self, args: Args) -> bool:
        """Whether these arguments are inside the target's contract."""
