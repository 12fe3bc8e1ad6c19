"""The source of the target's functions, as the statements that a call can reach."""

import ast
import functools
import linecache
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType

from kernelfuzz._core.trace import Relation

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_RELATIONS: dict[type, Relation] = {
    **dict.fromkeys((ast.Lt, ast.LtE), "<"),
    **dict.fromkeys((ast.Gt, ast.GtE), ">"),
    ast.Eq: "=",
}
_OF_TWO_SIZES = {"min", "max", "minimum", "maximum", "cdiv", "ceil_div", "divmod"}

# What is compared or divided, with the relation that makes the test true, or "" if it is none.
Pair = tuple[ast.expr, Relation, ast.expr]


@dataclass(frozen=True, eq=False)
class Statement:
    """Without the blocks inside it, which are statements of their own."""

    node: ast.stmt
    expressions: tuple[ast.expr, ...]
    pairs: tuple[Pair, ...]


@dataclass(frozen=True, eq=False)
class Function:
    path: str
    tree: ast.FunctionDef
    by_line: dict[int, Statement]
    by_node: dict[ast.stmt, Statement]
    lines: frozenset[tuple[str, int]]  # of the statements that are worth reaching


@functools.cache
def _definitions(path: str) -> dict[int, ast.FunctionDef]:
    """By the line on which their code objects start."""
    try:
        module = ast.parse("".join(linecache.getlines(path)))
    except (SyntaxError, ValueError, RecursionError):
        return {}
    trees = (node for node in ast.walk(module) if isinstance(node, ast.FunctionDef))
    return {min([tree.lineno, *(d.lineno for d in tree.decorator_list)]): tree for tree in trees}


def definition(code: CodeType) -> ast.FunctionDef | None:
    """None for a lambda, a comprehension, or a function without a source file."""
    tree = _definitions(code.co_filename).get(code.co_firstlineno)
    return tree if tree and tree.name == code.co_name else None


def function_of(code: CodeType) -> Function | None:
    return _function(code.co_filename, tree) if (tree := definition(code)) else None


@functools.cache
def _function(path: str, tree: ast.FunctionDef) -> Function:
    by_node, by_line = {node: _statement(node) for node in _inside(tree)}, dict[int, Statement]()
    for node, statement in by_node.items():
        last = max((one.end_lineno or 0 for one in statement.expressions), default=node.lineno)
        for line in range(node.lineno, last + 1):
            by_line.setdefault(line, statement)
    lines = frozenset((path, node.lineno) for node in by_node if _does_work(node))
    return Function(path, tree, by_line, by_node, lines)


def _inside(parent: ast.AST) -> Iterator[ast.stmt]:
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.stmt):
            yield node
        if not isinstance(node, (ast.expr, *_DEFINITIONS)):
            yield from _inside(node)


def is_docstring(node: ast.AST) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _does_work(node: ast.stmt) -> bool:
    """No legal input is meant to reach a `raise`, and a declaration never runs."""
    declares = isinstance(node, ast.AnnAssign) and node.value is None
    idle = isinstance(node, ast.Raise | ast.Assert | ast.Pass | ast.Global | ast.Nonlocal)
    return not (declares or idle or is_docstring(node) or isinstance(node, _DEFINITIONS))


def _statement(node: ast.stmt) -> Statement:
    own = tuple(one for one in ast.iter_child_nodes(node) if isinstance(one, ast.expr))
    parts = (part for expression in own for part in ast.walk(expression))
    return Statement(node, own, tuple(pair for part in parts for pair in _pairs(part)))


def _pairs(node: ast.AST) -> Iterator[Pair]:
    match node:
        case ast.Compare(left, [ast.In() | ast.NotIn()], [ast.Tuple(items) | ast.List(items)]):
            yield from ((left, "", item) for item in items)
        case ast.Compare(left, operators, others):
            relations = (_RELATIONS.get(type(one), "") for one in operators)
            yield from zip([left, *others], relations, others, strict=False)
        case ast.BinOp(left, ast.Mod() | ast.FloorDiv(), right):
            yield left, "", right
        case ast.Call(_, [left, right]) if called(node) in _OF_TWO_SIZES:
            yield left, "", right
        case ast.Call(_, [_, stop, step]) if called(node).endswith("range"):
            yield stop, "", step


def called(node: ast.AST) -> str:
    """The last name of the function that this calls, or ""."""
    function = getattr(node, "func", None)
    return getattr(function, "attr", getattr(function, "id", ""))
