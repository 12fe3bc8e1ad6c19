"""Rewrites a kernel's Python where the compiler reads it otherwise than Python does.

    written               run
    f(x)                  callee(f)(x)
    a and b               combine(lambda: a, lambda: b, until=False)
    not a                 negate(a)
    stride.to(tl.int64)   require_tensor("kernel", "stride", stride).to(tl.int64)
    assert a              nothing, as in a kernel that is not compiled for debugging
    any statement         reach(), and then the statement

Finding the callee at each call is what makes every way of importing a function work.
"""

import ast
import functools
import sys
from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import Any

import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as nvidia_libdevice
from triton.runtime import interpreter

from kernelfuzz._core.trace import Line
from kernelfuzz._engine.execute.interpreter_scalars import require_tensor
from kernelfuzz.kernels._interpreter_hooks import Setter

_HELPERS = "_as_compiled"  # Triton copies its interpreter's globals into each kernel's module
REACHED: set[Line] = set()


def patch_syntax(put: Setter) -> None:
    helpers = (callee, combine, negate, reach, require_tensor)
    put(interpreter, _HELPERS, SimpleNamespace(**{f.__name__: f for f in helpers}))
    tritons = interpreter.FunctionRewriter.ast_transformer
    both = SimpleNamespace(visit=lambda tree: _Rewriter().visit(tritons.visit(tree)))
    put(interpreter.FunctionRewriter, "ast_transformer", both)


def callee(function: Any) -> Any:
    if function is min or function is max:
        return functools.partial(_extreme, function)
    if type(function) is not FunctionType:
        return function
    if function.__module__ == libdevice.__name__:  # empty functions, for a backend to replace
        function = getattr(nvidia_libdevice, function.__name__, None) or _missing(function)
    elif tl.core.is_builtin(function):  # imported by name, before the launch patched its module
        function = getattr(sys.modules[function.__module__], function.__name__, function)
    if tl.core.is_builtin(function):
        return functools.partial(function, _semantic=interpreter.interpreter_semantic)
    return function


def combine(*operands: Callable[[], Any], until: bool) -> Any:
    """A constant may end the evaluation early, but tensors are combined lane by lane."""
    masks = []
    for operand in operands:
        value = operand()
        if isinstance(value, tl.tensor):
            masks.append(value.to(tl.int1))
        elif bool(value) == until:
            return value
    if not masks:
        return value
    return functools.reduce(lambda a, b: a | b if until else a & b, masks)


def negate(value: Any) -> Any:
    return ~value.to(tl.int1) if isinstance(value, tl.tensor) else not value


def reach() -> None:
    """A tracer would double the interpreter's time."""
    frame = sys._getframe(1)
    REACHED.add((frame.f_code.co_filename, frame.f_lineno))


def _extreme(builtin: Any, *values: Any, **options: Any) -> Any:
    if not any(isinstance(value, tl.tensor) for value in values):
        return builtin(*values, **options)
    of_two = tl.minimum if builtin is min else tl.maximum
    return functools.reduce(functools.partial(of_two, **options), values)


def _missing(function: Any) -> Any:
    raise NotImplementedError(f"the interpreter lacks libdevice's {function.__name__}")


def _helper(name: str, place: ast.expr, *args: ast.expr, **constants: bool) -> ast.Call:
    function = ast.Attribute(ast.Name(_HELPERS, ast.Load()), name, ast.Load())
    keywords = [ast.keyword(key, ast.Constant(value)) for key, value in constants.items()]
    return ast.copy_location(ast.Call(function, list(args), keywords), place)


def _marked(block: list[ast.stmt]) -> list[ast.stmt]:
    def mark(line: int) -> ast.stmt:
        return ast.increment_lineno(ast.parse(f"{_HELPERS}.reach()"), line - 1).body[0]

    return [one for statement in block for one in (mark(statement.lineno), statement)]


class _Rewriter(ast.NodeTransformer):
    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        self._function = node
        node.body = _marked([self.visit(statement) for statement in node.body])
        return node

    def visit_If(self, node: ast.If | ast.For | ast.While) -> ast.AST:
        self.generic_visit(node)
        node.body, node.orelse = _marked(node.body), _marked(node.orelse)
        return node

    visit_For = visit_While = visit_If

    def visit_With(self, node: ast.With) -> ast.AST:
        self.generic_visit(node)
        node.body = _marked(node.body)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        match node.func:
            case ast.Attribute(value=ast.Name() as name) if self._is_as_given(name):
                names = (ast.Constant(self._function.name), ast.Constant(name.id))
                node.func.value = _helper("require_tensor", name, *names, name)
        node.func = _helper("callee", node.func, node.func)
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        nothing = ast.arguments([], [], None, [], [], None, [])
        operands = (ast.Lambda(nothing, self.visit(value)) for value in node.values)
        return _helper("combine", node, *operands, until=isinstance(node.op, ast.Or))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return _helper("negate", node, node.operand) if isinstance(node.op, ast.Not) else node

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        return ast.copy_location(ast.Pass(), node)

    def _is_as_given(self, name: ast.Name) -> bool:
        """Whether it is a parameter that no earlier line assigns to."""
        return any(name.id == arg.arg for arg in self._function.args.args) and not any(
            isinstance(other, ast.Name)
            and isinstance(other.ctx, ast.Store)
            and other.id == name.id
            and other.lineno < name.lineno
            for other in ast.walk(self._function)
        )
