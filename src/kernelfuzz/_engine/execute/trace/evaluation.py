"""Works out the sizes in an expression without running any of the target's code.

Only numbers, their containers and the shapes of tensors are followed. The rest is UNKNOWN.
"""

import ast
import inspect
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import triton.language as tl

from kernelfuzz._core.trace import Site, Trace
from kernelfuzz._engine.execute.trace.source import Statement, called

UNKNOWN: Any = object()
PLAIN = (int, float, bool, str, type(None))

_OPERATORS: dict[type, Any] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul},
    **{ast.FloorDiv: operator.floordiv, ast.Div: operator.truediv, ast.Mod: operator.mod},
    **{ast.Pow: operator.pow, ast.LShift: operator.lshift, ast.RShift: operator.rshift},
    **{ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.USub: operator.neg},
    **{ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge},
    **{ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Not: operator.not_},
}
_FUNCTIONS: dict[str, Any] = {
    **{"min": min, "minimum": min, "max": max, "maximum": max, "int": int, "abs": abs},
    **dict.fromkeys(("cdiv", "ceil_div"), lambda size, tile: -(-size // tile)),
    "next_power_of_2": lambda size: 1 << (size - 1).bit_length(),
    "constexpr": lambda number: number,
}
_OF_A_TENSOR = {"shape", "ndim", "itemsize", "nbytes"}
_TENSOR_METHODS = {"size", "numel", "stride", "dim", "element_size"}
_MOST_BITS = 64  # of a shift or a power
_MOST_COMPARISONS, _MOST_ITEMS = 256, 64
_SIZES = range(8, 2**24)  # smaller constants are tried anyway, and larger ones are no sizes

Names = Mapping[str, Any]


def value(node: ast.expr, names: Names) -> Any:
    try:
        found = _value(node, names)
    except Exception:  # the target itself may never evaluate it, as after `x is None or`
        return UNKNOWN
    return found.value if type(found) is tl.constexpr else found


def _value(node: ast.expr, names: Names) -> Any:
    match node:
        case ast.Constant(constant):
            return constant
        case ast.Name(name):
            return names.get(name, UNKNOWN)
        case ast.Tuple(items) | ast.List(items):
            return tuple(value(item, names) for item in items)
        case ast.Attribute(owner, name):
            if isinstance(found := value(owner, names), torch.Tensor):
                return getattr(found, name) if name in _OF_A_TENSOR else UNKNOWN
            return UNKNOWN if found is UNKNOWN else inspect.getattr_static(found, name)
        case ast.Subscript(owner, index) if type(found := value(owner, names)) in _CONTAINERS:
            return found[value(index, names)]
        case ast.UnaryOp(how, operand):
            return _apply(_OPERATORS[type(how)], value(operand, names))
        case ast.Compare(left, [ast.Is() | ast.IsNot() as how], [ast.Constant(None)]):
            found = value(left, names)
            return found if found is UNKNOWN else (found is None) == isinstance(how, ast.Is)
        case ast.BinOp(left, ast.Pow() | ast.LShift(), right) if value(right, names) > _MOST_BITS:
            return UNKNOWN
        case ast.BinOp(left, how, right) | ast.Compare(left, [how], [right]):
            return _apply(_OPERATORS[type(how)], value(left, names), value(right, names))
        case ast.BoolOp(how, operands):
            return _either([value(one, names) for one in operands], isinstance(how, ast.Or))
        case ast.IfExp(test, one, other) if type(found := value(test, names)) in PLAIN:
            return value(one if found else other, names)
        case ast.Call(function, arguments, []):
            return _call(function, called(node), [value(one, names) for one in arguments], names)
    return UNKNOWN


_CONTAINERS = (tuple, list, dict, torch.Size)


def _apply(function: Any, *operands: Any) -> Any:
    return function(*operands) if all(type(one) in PLAIN for one in operands) else UNKNOWN


def _either(operands: list[Any], until: bool) -> Any:
    """An operand that settles `and` or `or` does so whatever the others are."""
    for place, operand in enumerate(operands):
        if type(operand) in PLAIN and bool(operand) == until:
            known = all(type(one) in PLAIN for one in operands[:place])
            return operand if known or type(operand) is bool else UNKNOWN
    return _apply(lambda *all_of_them: all_of_them[-1], *operands)


def _call(function: ast.expr, name: str, arguments: list[Any], names: Names) -> Any:
    owner = value(function.value, names) if isinstance(function, ast.Attribute) else None
    if isinstance(owner, torch.Tensor):
        return _apply(getattr(owner, name), *arguments) if name in _TENSOR_METHODS else UNKNOWN
    if name == "len" and isinstance(arguments[0], (torch.Tensor, *_CONTAINERS)):
        return len(arguments[0])
    is_function = owner is None or inspect.ismodule(owner)
    return _apply(_FUNCTIONS[name], *arguments) if is_function else UNKNOWN


def note_comparisons(trace: Trace, place: str, statement: Statement, names: Names) -> None:
    for number, (one, relation, other) in enumerate(statement.pairs):
        left, right = value(one, names), value(other, names)
        if type(left) is type(right) is int and len(trace.comparisons) < _MOST_COMPARISONS:
            trace.comparisons.setdefault(Site(place, number, relation), (left, right))


def constants_in(node: ast.AST, names: Names) -> Iterator[int]:
    """The sizes that an expression spells out, or takes from `names`."""
    found = value(node, names) if isinstance(node, ast.expr) else UNKNOWN
    if type(found) is int or (type(found) in _CONTAINERS and isinstance(node, ast.Name)):
        yield from sizes_among(found)
    else:
        for part in ast.iter_child_nodes(node):
            yield from constants_in(part, names)


def sizes_among(found: Any, depth: int = 3) -> Iterator[int]:
    if type(found) is int and found in _SIZES:
        yield found
    elif type(found) in _CONTAINERS and depth and len(found) <= _MOST_ITEMS:
        for item in found.items() if type(found) is dict else found:
            yield from sizes_among(item, depth - 1)
