"""The decorator that gives a function its contract."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from kernelfuzz._core.errors import SetupError, unknown

if TYPE_CHECKING:
    from kernelfuzz._core.contract import Contract

Function = TypeVar("Function", bound=Callable[..., Any])
_ATTRIBUTE = "_kernelfuzz_declaration"


@dataclass(frozen=True)
class Declaration:
    op: str
    contract: "Contract"
    accepts: Callable[..., object] | None = None


def target(
    op: str, *, accepts: Callable[..., object] | None = None, **terms: Any
) -> Callable[[Function], Function]:
    """Declare that a function implements `op`, under a contract other than the default.

    `terms` promise more, narrow the inputs or state a convention; docs/operations.md lists them.
    `accepts` is called like the target, and narrows the inputs to those for which it is true.
    """
    from kernelfuzz._ops.catalogue import find_operation

    operation = find_operation(op)
    contract = operation.contract.declare(terms)
    arguments = operation.arguments
    sized = [axis for a in arguments for axis in a.axes] + [
        a.name for a in arguments if int in a.types
    ]
    for what, names, known in (
        ("axis", contract.sizes, dict.fromkeys(sized)),
        ("option", contract.options, [a.name for a in arguments if a.keyword]),
        ("dtype", map(str, contract.dtypes), [str(dtype) for dtype in arguments[0].types]),
    ):
        for name in names:
            if name not in known:
                raise unknown(f"{op} {what}", name, known or ["none"])

    def declare(function: Function) -> Function:
        if declaration(function):
            raise SetupError(f"{function.__name__} has a contract already; wrap it to give another")
        setattr(function, _ATTRIBUTE, Declaration(op, contract, accepts))
        return function

    return declare


def declaration(function: object) -> Declaration | None:
    return getattr(function, _ATTRIBUTE, None)
