"""Reads a Triton kernel with the arguments of a launch, since nothing can be traced on a GPU.

A branch is followed one way if the launch's scalars settle it, and else both ways. So a line that
is left out cannot have run.
"""

import ast
import functools
import inspect
from collections import ChainMap
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import triton.language as tl
from triton.runtime.jit import KernelInterface

from kernelfuzz._core.trace import Trace
from kernelfuzz._engine.execute.frames import innermost_own
from kernelfuzz._engine.execute.trace.evaluation import (
    PLAIN,
    UNKNOWN,
    constants_in,
    note_comparisons,
    sizes_among,
    value,
)
from kernelfuzz._engine.execute.trace.source import Function, Statement, function_of

_POINTER = object()  # or anything else that is not None
_DEEPEST = 8  # helpers within helpers

Scope = ChainMap[str, Any]


@dataclass
class _Reading(Trace):
    # Those that were followed. Their arguments are kept, so that no id is used again.
    calls: dict[Hashable, dict[str, Any]] = field(default_factory=dict)


def read_launch(kernel: FunctionType, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Trace:
    """With no arguments, every line counts as one that may have run."""
    given = _bound(kernel, args, kwargs) if args or kwargs else {}
    plain = {name: one.value if type(one) is tl.constexpr else one for name, one in given.items()}
    known = ((name, one if type(one) in PLAIN else _POINTER) for name, one in plain.items())
    return _read(kernel, tuple(known))


@functools.lru_cache(maxsize=256)
def _read(kernel: FunctionType, given: tuple[tuple[str, Any], ...]) -> Trace:
    trace, annotations = _Reading(), kernel.__annotations__
    constexprs = [one for name, one in given if "constexpr" in str(annotations.get(name))]
    trace.constants.update(sizes_among(constexprs))
    _enter(trace, kernel, dict(given), _DEEPEST)
    return trace


_parameters = functools.cache(lambda kernel: inspect.signature(kernel).parameters)


def _bound(kernel: FunctionType, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    parameters = _parameters(kernel)
    defaults = {
        name: one.default for name, one in parameters.items() if one.default is not one.empty
    }
    named = {name: one for name, one in kwargs.items() if name in parameters}
    return defaults | dict(zip(parameters, args, strict=False)) | named


def _identity(argument: Any) -> Hashable:
    """A repr would not tell two helpers of one name apart."""
    if isinstance(argument, tuple):
        return tuple(map(_identity, argument))
    return repr(argument) if type(argument) in PLAIN else id(argument)


def _enter(trace: _Reading, kernel: FunctionType, given: dict[str, Any], depth: int) -> None:
    if (call := (kernel, _identity(tuple(given.items())), depth)) in trace.calls:
        return
    trace.calls[call] = given
    code = kernel.__code__
    if depth and innermost_own([(code.co_filename, 0)]) and (function := function_of(code)):
        trace.statements |= function.lines
        _walk(trace, kernel, function, function.tree.body, _globals(kernel).new_child(given), depth)


@functools.cache
def _globals(kernel: FunctionType) -> Scope:
    """Without those that its own names hide."""
    own = (*kernel.__code__.co_varnames, *kernel.__code__.co_freevars)
    return ChainMap(dict.fromkeys(own, UNKNOWN), kernel.__globals__)


@functools.cache
def _constants(kernel: FunctionType, statement: Statement) -> frozenset[int]:
    """They are the same in every launch, and finding them takes most of a reading's time."""
    names = _globals(kernel)
    return frozenset(size for one in statement.expressions for size in constants_in(one, names))


def _walk(
    trace: _Reading,
    kernel: FunctionType,
    function: Function,
    block: list[ast.stmt],
    scope: Scope,
    depth: int,
) -> bool:
    """Whether the block is sure to return."""
    for node in block:
        statement = function.by_node[node]
        trace.reached.add((function.path, node.lineno))
        if isinstance(node, ast.While):
            _forget(node, scope)
        note_comparisons(trace, f"{function.path}:{node.lineno}", statement, scope)
        trace.constants |= _constants(kernel, statement)
        for expression in statement.expressions:
            _follow_calls(trace, expression, scope, depth)
        match node:
            case ast.Return():
                return True
            case ast.If(test, body, orelse) if type(known := value(test, scope)) in PLAIN:
                if _walk(trace, kernel, function, body if known else orelse, scope, depth):
                    return True
            case ast.Assign([ast.Name(name)], new) | ast.AnnAssign(ast.Name(name), _, new) if new:
                scope[name] = value(new, scope)
            case ast.FunctionDef():
                scope[node.name] = UNKNOWN
            case _:
                _forget(node, scope)
                for inner in ("body", "orelse"):
                    _walk(trace, kernel, function, getattr(node, inner, []), scope.copy(), depth)
    return False


def _forget(node: ast.stmt, scope: Scope) -> None:
    scope.update(dict.fromkeys(_assigned(node), UNKNOWN))


@functools.cache
def _assigned(node: ast.stmt) -> list[str]:
    names = (one for one in ast.walk(node) if isinstance(one, ast.Name))
    return [name.id for name in names if isinstance(name.ctx, ast.Store)]


@functools.cache
def _calls(expression: ast.expr) -> list[ast.Call]:
    return [node for node in ast.walk(expression) if isinstance(node, ast.Call)]


def _follow_calls(trace: _Reading, expression: ast.expr, scope: Scope, depth: int) -> None:
    for call in _calls(expression):
        helper = value(call.func, scope)
        if isinstance(helper, KernelInterface) and inspect.isfunction(helper.fn):
            args = [value(one, scope) for one in call.args]
            kwargs = {one.arg or "": value(one.value, scope) for one in call.keywords}
            unpacks = "" in kwargs or any(isinstance(one, ast.Starred) for one in call.args)
            _enter(trace, helper.fn, {} if unpacks else _bound(helper.fn, args, kwargs), depth - 1)
