"""The small mistakes that can be made at one node of a kernel's syntax tree."""

import ast
import copy
import re
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from typing import Any, TypeVar

from kernelfuzz._engine.execute.trace.source import called

Edits = Iterator[tuple[str, ast.AST]]  # the kind of mistake, and what takes the node's place
Node = TypeVar("Node", bound=ast.AST)

_COMPARISONS = {
    **{ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt},
    **{ast.Eq: ast.NotEq, ast.NotEq: ast.Eq},
}
_OPERATORS = {
    **{ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Add, ast.Div: ast.Mult},
    **{ast.FloorDiv: ast.Mod, ast.Mod: ast.FloorDiv, ast.BitXor: ast.BitOr},
    **{ast.LShift: ast.RShift, ast.RShift: ast.LShift},
}
_PAIRS = (("min", "max"), ("minimum", "maximum"), ("argmin", "argmax"), ("floor", "ceil"))
_OPPOSITES = {one: other for pair in _PAIRS for one, other in (pair, pair[::-1])}
NARROWER = {
    **{"float64": "float32", "float32": "float16"},
    **{"int64": "int32", "int32": "int16", "uint64": "uint32", "uint32": "uint16"},
}
_ACCUMULATING = ("dot", "sum", "cumsum", "exp", "exp2", "sigmoid", "rsqrt")


def edits(node: ast.AST, strides: Sequence[str]) -> Edits:
    """`strides` are the names in this function that hold one."""
    if isinstance(node, ast.Call):
        yield from _call(node)
    elif isinstance(node, ast.stmt):
        yield from _statement(node)
    else:
        yield from _operation(node)
        yield from _operand(node, strides)


def _with(node: Node, **fields: Any) -> Node:
    changed = copy.copy(node)
    vars(changed).update(fields)
    return changed


def _plus(node: ast.expr, step: int) -> ast.expr:
    return ast.BinOp(node, ast.Add() if step > 0 else ast.Sub(), ast.Constant(abs(step)))


def _operation(node: ast.AST) -> Edits:
    match node:
        case ast.Compare(ops=ops):
            for i, op in enumerate(ops):
                if other := _COMPARISONS.get(type(op)):
                    yield "comparison", _with(node, ops=[*ops[:i], other(), *ops[i + 1 :]])
            if [type(op) for op in ops] == [ast.Lt]:
                yield "off by one", _with(node, comparators=[_plus(node.comparators[0], -1)])
        case ast.BinOp(op=ast.BitAnd() | ast.BitOr(), left=left, right=right):
            yield from (("dropped term", left), ("dropped term", right))
        case ast.BoolOp(values=values):
            yield from (("dropped term", value) for value in values)
        case ast.BinOp(op=op) if type(op) in _OPERATORS:
            yield "arithmetic", _with(node, op=_OPERATORS[type(op)]())
        case ast.UnaryOp(operand=operand) if not isinstance(operand, ast.Constant):
            yield "dropped term", operand


def _operand(node: ast.AST, strides: Sequence[str]) -> Edits:
    match node:
        case ast.Constant(value=bool()):
            pass
        case ast.Constant(value=int(value)):
            yield "off by one", ast.Constant(value + 1)
            if value:
                yield "off by one", ast.Constant(value - 1)
        case ast.Constant(value=float(value)):
            yield "constant", ast.Constant(2 * value or 1.0)
        case ast.Name(id=name, ctx=ast.Load()) if name in strides:
            yield "stride", ast.Constant(1)
            others = [other for other in strides if other != name]
            siblings = [
                other for other in others if other[:-1] == name[:-1]
            ]  # stride_am, stride_ak
            for likest in get_close_matches(name, siblings or others, n=1, cutoff=0):
                yield "stride", _with(node, id=likest)
        case ast.Subscript(value=ast.Name(id=name), slice=ast.Constant(value=int(axis))):
            if "stride" in name.lower():
                yield "stride", _with(node, slice=ast.Constant(axis - 1 if axis else 1))
        case ast.arg(annotation=ast.Attribute(attr="int64") as wide):
            yield "narrower type", _with(node, annotation=_with(wide, attr="int32"))


def _statement(node: ast.stmt) -> Edits:
    match node:
        case ast.AugAssign(target=target, op=op, value=value):
            yield "dropped statement", ast.Pass()
            yield "dropped term", ast.Assign([target], value, lineno=node.lineno)
            if type(op) in _OPERATORS:
                yield "arithmetic", _with(node, op=_OPERATORS[type(op)]())
        case ast.Expr(value=ast.Call()) | ast.Return(value=None):
            yield "dropped statement", ast.Pass()


def _call(node: ast.Call) -> Edits:
    name, args = called(node), node.args

    def with_arg(index: int, value: ast.expr) -> ast.Call:
        return _with(node, args=[*args[:index], value, *args[index + 1 :]])

    if name in ("load", "store") or name.startswith("atomic_"):
        yield from _unmasked(node, 1 if name == "load" else 3 if name == "atomic_cas" else 2)
    elif name == "where" and len(args) == 3:
        yield from (("branch", with_arg(0, ast.Constant(way))) for way in (True, False))
    elif name in ("range", "static_range") and args:
        stop = min(len(args), 2) - 1
        yield from (("off by one", with_arg(stop, _plus(args[stop], by))) for by in (1, -1))
    elif name == "cdiv" and len(args) == 2:
        yield "off by one", ast.BinOp(args[0], ast.FloorDiv(), args[1])
    elif name == "float" and args and re.search("inf|nan", ast.unparse(args[0])):
        yield "constant", ast.Constant(0.0)
    elif name in ("to", "cast") and args and isinstance(args[-1], ast.Attribute):
        if args[-1].attr in NARROWER and not any(k.arg == "bitcast" for k in node.keywords):
            narrow = _with(args[-1], attr=NARROWER[args[-1].attr])
            yield "narrower type", with_arg(len(args) - 1, narrow)
    elif name in _ACCUMULATING:
        # An accumulator that was declared narrower would not compile, so its value is rounded.
        yield "narrower type", ast.Call(ast.Name("_narrowed", ast.Load()), [node], [])
    elif name in _OPPOSITES:
        field = "attr" if isinstance(node.func, ast.Attribute) else "id"
        yield "arithmetic", _with(node, func=_with(node.func, **{field: _OPPOSITES[name]}))
        if name in ("minimum", "maximum") and args:
            yield "dropped term", args[0]


def _unmasked(node: ast.Call, position: int) -> Edits:
    keywords = [k for k in node.keywords if k.arg not in ("mask", "other", "boundary_check")]
    if len(node.args) > position or len(keywords) < len(node.keywords):
        yield "dropped mask", _with(node, args=node.args[:position], keywords=keywords)
