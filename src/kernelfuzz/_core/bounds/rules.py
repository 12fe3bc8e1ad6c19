"""The table of rules, by the name of the aten operator."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Rule:
    """`apply` takes a Step and the operator's arguments, with a Ball for each tensor.

    It returns a Ball for each result, or NotImplemented for arguments that it does not cover.
    """

    apply: Callable[..., Any]
    elementwise: bool = False  # its operands broadcast, and are converted to the result's dtype
    selects: bool = False  # it rounds nothing, so exact operands give an exact result
    by_rows: bool = False  # it has one operand, whose elements it mixes only along `dim`


RULES: dict[str, Rule] = {}


def rule(
    *names: str, elementwise: bool = False, selects: bool = False, by_rows: bool = False
) -> Callable[[Function], Function]:
    def register(apply: Function) -> Function:
        RULES.update(dict.fromkeys(names, Rule(apply, elementwise, selects, by_rows)))
        return apply

    return register
