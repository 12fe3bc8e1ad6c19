"""What one call did inside the target's own code."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Line = tuple[str, int]  # a file, and the first line of a statement in it
Configs = Mapping[str, str]  # for each autotuned kernel by its name, one configuration as text
Relation = Literal["<", "=", ">", ""]


class Site(NamedTuple):
    """A comparison or a division in the source."""

    statement: str
    number: int  # among those of its statement
    relation: Relation  # that makes it true


@dataclass
class Trace:
    comparisons: dict[Site, tuple[int, int]] = field(default_factory=dict)  # the two integers
    constants: set[int] = field(default_factory=set)  # in the statements that ran, and constexprs
    statements: set[Line] = field(default_factory=set)  # of the functions that ran
    reached: set[Line] = field(default_factory=set)
    # The configurations of its autotuned kernels, each with the kernel's name.
    offered: set[tuple[str, str]] = field(default_factory=set)
    tried: set[tuple[str, str]] = field(default_factory=set)


def config_text(config: Any) -> str:
    values = config.all_kwargs().items()
    return ", ".join(f"{name}={one}" for name, one in values if (name, one) != ("num_ctas", 1))
