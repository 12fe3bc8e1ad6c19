"""From a target's name to its function and contract, and back."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from triton.runtime.jit import KernelInterface

from kernelfuzz._core.contract import Contract
from kernelfuzz._core.errors import SetupError, unknown
from kernelfuzz._core.imports import import_function, source_of
from kernelfuzz._core.operation import Operation
from kernelfuzz._engine.execute import packing
from kernelfuzz._ops.adapter import Adapter, adapters
from kernelfuzz._ops.declare import Declaration, contract_of, declaration
from kernelfuzz._ops.registry import DEFINED, FAMILIES


class Unavailable(SetupError):
    """The target needs a library or a device that this machine lacks."""


class OtherOperation(SetupError):
    """The target does not implement the operation that was asked for."""


@dataclass(frozen=True)
class Target:
    function: Callable[..., Any]
    contract: Contract
    accepts: Callable[..., object] | None
    library: str  # the upstream library and its version, for an adapter


def load_target(op: Operation, name: str, device: str, rivals: Sequence[Operation] = ()) -> Target:
    """Import a target. This runs the user's code, so it belongs in the worker.

    `rivals` are other operations that a bare function might be meant for.
    """
    try:
        return _load(op, name, device, rivals)
    except OtherOperation:
        if any(_fits(rival, name) for rival in rivals):  # no mistake, so one reason does for all
            raise OtherOperation("cases of other operations than the target's") from None
        raise


def _fits(op: Operation, name: str) -> bool:
    if ":" not in name:
        return op.bundled and name in adapters(op.name)
    function = _import_function(name)
    if declared := _declaration(function):
        return declared.op == op.name
    return not _misfit(op, function, op.contract())


def _load(op: Operation, name: str, device: str, rivals: Sequence[Operation]) -> Target:
    library = ""
    if ":" in name:
        function = _import_function(name)
        if op.bundled and op.name in DEFINED:
            source = DEFINED[op.name].source
            raise OtherOperation(
                f"{name} goes with the {op.name} of {source}, not with the bundled one"
                f" (name that as {source}:{op.name}, or after --operations)"
            )
    else:
        adapter = find_adapter(op, name)
        if reason := adapter.why_unavailable(device) or adapter.import_library():
            raise Unavailable(f"{name} cannot run here: {reason}")
        function, library = adapter.function, adapter.version()
    declared = _declaration(function) or Declaration(op.name, {})
    if declared.op != op.name:
        raise OtherOperation(f"{name} is declared for {declared.op}, not {op.name}")
    contract = declared.contract or contract_of(op, declared.terms)
    if device.partition(":")[0] not in contract.devices:
        raise Unavailable(f"{name} cannot run here: its contract leaves out {device}")
    if misfit := _misfit(op, function, contract):
        raise OtherOperation(f"{name} has the wrong signature: {misfit}")
    if not _declaration(function):
        _check_rivals(op, name, function, rivals)
    return Target(function, contract, declared.accepts, library)


def find_adapter(op: Operation, name: str) -> Adapter:
    known = adapters(op.name) if op.bundled else {}
    if not known:
        own = f"your own {op.name}" if op.name in FAMILIES else op.name
        raise OtherOperation(f"{own} has no bundled kernel: give a target, as file.py:function")
    if name not in known:
        error = unknown(f"{op.name} target", name, known)
        raise OtherOperation(f"{error} (yours is module:function or file.py:function)")
    return known[name]


def name_of(function: Callable[..., Any]) -> str:
    """The name by which a worker finds `function`. One that it cannot import is packed for it."""
    if not callable(function):
        raise SetupError(f"a target is a function or a name, not {type(function).__name__}")
    inner = function.func if isinstance(function, functools.partial) else function
    module = inspect.getmodule(inner)
    source = source_of(vars(module)) if getattr(module, "__file__", None) else __name__
    name = getattr(inner, "__name__", type(inner).__name__)
    if source != __name__ and getattr(module, name, None) is function:
        return f"{source}:{name}"
    label = name.strip("<>") if inner is function else f"partial of {name.strip('<>')}"
    return packing.pack(function, f"{source}:<{label}>")


def _declaration(function: Callable[..., Any]) -> Declaration | None:
    """A partial has the contract of its function, unless it was given its own."""
    inner = function.func if isinstance(function, functools.partial) else None
    return declaration(function) or (_declaration(inner) if inner else None)


def _import_function(name: str) -> Callable[..., Any]:
    if packing.is_packed(name):
        packed: Callable[..., Any] = packing.unpack(name)
        return packed
    if name.rpartition(":")[2].startswith("<"):
        raise SetupError(f"{name} exists only inside its test: run that with --fuzz-replay CASE")
    function = import_function(name)
    if isinstance(function, KernelInterface):
        raise SetupError(f"{name} is a Triton kernel: give the Python function that launches it")
    return function


def _misfit(op: Operation, function: Callable[..., Any], contract: Contract) -> str:
    """Why the function cannot take the operation's arguments, or ""."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # a compiled function shows none
        return ""
    named = [*(one.name for one in op.arguments if one.by_name), *contract.options]
    try:
        signature.bind(*op.positional, **dict.fromkeys(named))
    except TypeError:
        passed = ", ".join([*op.positional, *(f"{name}=…" for name in named)])
        return f"it takes {signature}, but {op.name} passes ({passed})"
    return ""


def _check_rivals(
    op: Operation, name: str, function: Callable[..., Any], rivals: Sequence[Operation]
) -> None:
    """Operations that take equally many arguments are told apart by names."""
    rivals = [rival for rival in rivals if len(rival.positional) == len(op.positional)]
    if not rivals:
        return
    parameters = inspect.signature(function).parameters

    def likeness(one: Operation) -> tuple[bool, int]:
        same = sum(a == b for a, b in zip(one.positional, parameters, strict=False))
        return name.endswith(f":{one.name}"), same

    best = max(rivals, key=likeness)
    if likeness(best) > likeness(op):
        raise OtherOperation(f"{name} looks like {best.name}, not {op.name}")
    if likeness(best) == likeness(op):
        either = " or ".join(sorted([op.name, best.name]))
        raise SetupError(f"{name} could be {either}: give it one operation's cases, or a contract")
