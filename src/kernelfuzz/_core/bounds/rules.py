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
    elementwise: bool  # its operands broadcast, and are converted to the dtype of the result
    selects: bool  # it only picks among its operands, so exact operands give an exact result


RULES: dict[str, Rule] = {}


def rule(
    *names: str, elementwise: bool = False, selects: bool = False
) -> Callable[[Function], Function]:
    def register(apply: Function) -> Function:
        RULES.update(dict.fromkeys(names, Rule(apply, elementwise, selects)))
        return apply

    return register
