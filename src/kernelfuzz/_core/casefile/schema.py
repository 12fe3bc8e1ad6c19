"""What a case file may hold."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from annotated_types import Interval, MaxLen

from kernelfuzz._core.case import Sanitizer
from kernelfuzz._core.layout import Count, Layout

# Format 2 adds `shared_inputs`, `bundled`, `configs`, `sanitizer` and layout keys. A case that
# needs none of them is still written in format 1, which older releases open too.
FORMAT = 2
FORMAT_2_KEYS = frozenset({"order", "gaps", "shared_axes", "heads_first"})


@dataclass(frozen=True)
class TensorEntry:
    dtype: str = ""
    shape: list[Count] | None = None
    layout: Layout = field(default_factory=Layout)
    stored: str | None = None
    data: None = None  # it is taken out first, as it may be megabytes of numbers


@dataclass(frozen=True)
class Call:
    args: dict[str, Any]


@dataclass(frozen=True)
class Document:
    op: str
    args: dict[str, Any]
    format: Annotated[int, Interval(ge=1)] = 1
    after: Annotated[list[Call], MaxLen(1000)] = field(default_factory=list)
    repeats: Annotated[int, Interval(ge=1, le=10_000)] = 1
    shared_inputs: bool = False
    bundled: bool | None = None  # which operation is meant, where two may have its name
    configs: dict[str, str] = field(default_factory=dict)
    sanitizer: Sanitizer = ""
    found: dict[str, Any] = field(default_factory=dict)
    note: Any = None
