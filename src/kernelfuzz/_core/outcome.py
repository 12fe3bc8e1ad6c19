"""What became of one case."""

from dataclasses import dataclass
from typing import Any

from kernelfuzz._core.errors import Fault
from kernelfuzz._core.operation import Power
from kernelfuzz._core.picture import Picture


@dataclass(frozen=True)
class Result:
    """One case as a report records it, to line it up with another run's."""

    input: str  # checksums
    output: str = ""
    canonical: str = ""
    fault: str = ""  # its kind and cause


@dataclass(frozen=True)
class Outcome:
    fault: Fault | None = None
    output: str = ""  # in short, when there is a fault
    skipped: str | None = None  # why nothing was judged
    refusal: str | None = None  # the target raised for the layout, and was judged packed
    power: Power | None = None
    interpreted: bool = False  # it launched a kernel in Triton's interpreter
    compiled: bool = False  # it needed a variant of a kernel that its process had not loaded
    result: Result | None = None
    answer: tuple[Any, Any] | None = None  # a right output and its canonical form, unless large
    picture: Picture | None = None
