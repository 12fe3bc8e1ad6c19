"""What became of one case."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kernelfuzz._core.errors import Fault
from kernelfuzz._core.picture import Picture
from kernelfuzz._core.trace import Configs, Trace
from kernelfuzz._core.verdict import Power, Sharpness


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
    outputs: Mapping[str, str] = field(default_factory=dict)  # in short, when there is a fault
    families: frozenset[str] = frozenset()  # the kinds of input that it held, as "group: name"
    sharpness: Sharpness | None = None
    skipped: str | None = None  # why nothing was judged
    refusal: str | None = None  # the target raised for the layout, and was judged packed
    power: Power | None = None
    interpreted: bool = False  # it launched a kernel in Triton's interpreter
    # The variants of Triton kernels that it launched, by hash, with the bytes of their code.
    variants: Mapping[str, int] = field(default_factory=dict)
    compiled: int = 0  # those bytes that no earlier case of the search needed; 1 for another build
    compile_seconds: float = 0  # for the kernels that derive its bounds
    result: Result | None = None
    answer: tuple[Any, Any] | None = None  # a right output and its canonical form, unless large
    picture: Picture | None = None
    configs: Configs = field(default_factory=dict)  # with which its autotuned kernels ran
    trace: Trace | None = None
