"""The decorator that gives a function its contract."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from kernelfuzz._core import axes
from kernelfuzz._core.callbacks import name_of
from kernelfuzz._core.contract import Contract, overlap
from kernelfuzz._core.errors import SetupError, unknown
from kernelfuzz._core.operation import Operation
from kernelfuzz._ops.catalogue import bundled_operation, named_operation
from kernelfuzz._ops.registry import FIRST_RELEASE

Function = TypeVar("Function", bound=Callable[..., Any])
_ATTRIBUTE = "_kernelfuzz_declaration"


@dataclass(frozen=True)
class Declaration:
    op: str
    terms: Mapping[str, Any]
    accepts: Callable[..., object] | None = None
    contract: Contract | None = None  # unless the operation is still to be inferred


def target(
    op: str | Callable[..., Any], *, accepts: Callable[..., object] | None = None, **terms: Any
) -> Callable[[Function], Function]:
    """Declare that a function implements `op`, under a contract other than the default.

    `op` is a name, or the reference that the function will be fuzzed against.
    `terms` promise more, narrow the inputs or state a convention; docs/operations.md lists them.
    `accepts` is called like the target, and narrows the inputs to those for which it is true.
    """
    if isinstance(op, str):
        is_adapter = sys._getframe(1).f_globals.get("__name__", "").startswith(f"{__package__}.")
        operation = bundled_operation(op) if is_adapter else named_operation(op)
        declared = Declaration(op, terms, accepts, contract_of(operation, terms))
    else:
        declared = Declaration(operation_name(op), terms, accepts)

    def declare(function: Function) -> Function:
        if declaration(function):
            raise SetupError(f"{function.__name__} has a contract already; wrap it to give another")
        setattr(function, _ATTRIBUTE, declared)
        return function

    return declare


def operation_name(reference: Callable[..., Any]) -> str:
    """That of the operation which is inferred from it. It stays, whatever is bundled later."""
    name = name_of(reference)
    name = name if name.isidentifier() else "reference"
    return f"{name}_reference" if name in FIRST_RELEASE else name


def contract_of(op: Operation, terms: Mapping[str, Any]) -> Contract:
    contract = op.contract.declare(terms)
    labels = [label for a in op.tensors for label in a.axes if not axes.is_leading(label)]
    sized = [*op.variables, *labels, *(a.name for a in op.arguments if a.types == (int,))]
    given = {axes.spelling(axis): allowed for axis, allowed in contract.sizes.items()}
    for what, names, known in (
        ("axis", given, dict.fromkeys(sized)),
        ("option", contract.options, [a.name for a in op.arguments if a.keyword]),
        (
            "dtype",
            map(str, contract.dtypes),
            [str(dtype) for dtype in (op.tensors or op.arguments)[0].types],
        ),
    ):
        for name in names:
            if name not in known:
                raise unknown(f"{op.name} {what}", name, known or ["none"])
    sizes: dict[str, Sequence[int]] = {}
    for name, allowed in (_by_variable(*item) for item in given.items()):
        sizes[name] = overlap(name)(sizes.get(name, ()), allowed)
    return replace(contract, sizes=sizes)


def _by_variable(label: str, allowed: Sequence[int]) -> tuple[str, Sequence[int]]:
    """Sizes of "K/32" as sizes of K, which is what gets drawn."""
    axis = axes.parse(label)
    if len(axis.variables) != 1 or axis.variables == (label,) or axis.rounds_up:
        return label, allowed
    (name,) = axis.variables
    solved = [axis.solve(name, size, {}) for size in allowed[:4096]]
    whole = [size for size in solved if size is not None]
    if not whole:
        raise SetupError(f"contract term sizes allows nothing for {label!r}")
    if len(allowed) > 4096 and isinstance(allowed, range) and len(whole) > 1:
        step = whole[1] - whole[0]
        return name, range(whole[0], whole[0] + step * len(whole) * len(allowed) // 4096, step)
    return name, tuple(whole)


def declaration(function: object) -> Declaration | None:
    return getattr(function, _ATTRIBUTE, None)
