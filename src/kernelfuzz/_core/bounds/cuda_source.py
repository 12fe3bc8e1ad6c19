"""Writes a traced chain of elementwise steps as a CUDA function of one element."""

import math
import struct
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node, Proxy


def _literal(number: float) -> str:
    if isinstance(number, int) or math.isfinite(number):
        return f"({int(number) if isinstance(number, bool) else number})"
    return f"__longlong_as_double({struct.unpack('q', struct.pack('d', number))[0]}LL)"


_INFINITY = _literal(math.inf)


def _maximum(a: str, b: str) -> str:
    return f"({a} > {b} || {a} != {a} ? {a} : {b})"  # torch passes NaN on, and fmax does not


def _minimum(a: str, b: str) -> str:
    return f"({a} < {b} || {a} != {a} ? {a} : {b})"


def _clamp(x: str, min: str | None = None, max: str | None = None) -> str:
    x = x if min is None else _maximum(x, min)
    return x if max is None else _minimum(x, max)


def _nan_to_num(
    x: str,
    nan: str = "0.0",
    posinf: str = _literal(torch.finfo(torch.float64).max),
    neginf: str = _literal(torch.finfo(torch.float64).min),
) -> str:
    infinite = f"{x} > 0 ? {posinf} : {neginf}"
    return f"{x} != {x} ? {nan} : ::fabs({x}) == {_INFINITY} ? ({infinite}) : {x}"


def _view(x: str, dtype: torch.dtype) -> str:
    cast = {torch.int64: "__double_as_longlong", torch.float64: "__longlong_as_double"}[dtype]
    return f"{cast}({x})"


_OPERATORS = {
    "mul": "*", "div": "/", "truediv": "/", "and": "&", "or": "|",
    "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!=",
}  # fmt: skip
_SAME_NAME = (
    "exp", "exp2", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "sin", "cos", "tanh",
    "erf", "erfc", "atan", "asin", "acos", "asinh", "atanh", "floor", "ceil", "trunc",
)  # fmt: skip
# By the name of torch's function or method, with its arguments.
EXPRESSIONS: dict[str, Callable[..., str]] = {
    **{name: f"{{}} {sign} {{}}".format for name, sign in _OPERATORS.items()},
    **{name: f"::{name}({{}})".format for name in _SAME_NAME},
    "add": lambda a, b, alpha="1": f"{a} + {alpha} * {b}",
    "sub": lambda a, b, alpha="1": f"{a} - {alpha} * {b}",
    "addcmul": "{} + {} * {}".format,
    "neg": "-{}".format,
    "abs": "::fabs({})".format,
    "square": "{0} * {0}".format,
    "sigmoid": "1 / (1 + ::exp(-{}))".format,
    "maximum": _maximum,
    "minimum": _minimum,
    "clamp": _clamp,
    "invert": "!{}".format,
    "logical_not": "!{}".format,
    "isnan": "{0} != {0}".format,
    "isinf": f"::fabs({{}}) == {_INFINITY}".format,
    "isfinite": f"::fabs({{}}) < {_INFINITY}".format,
    "nan_to_num": _nan_to_num,
    "where": "{} ? {} : {}".format,
    "masked_fill": "{1} ? {2} : {0}".format,
    "zeros_like": lambda x: "0.0",
    "full_like": "T({1})".format,
    "expand_as": "{0}".format,
    "double": "T({})".format,
    "float": "T(float({}))".format,  # every output of a kernel is float64
    "view": _view,
}


class CudaSource:
    """Gives each step a variable. A placeholder named n is a number, and any other a tensor."""

    def __init__(self, graph: Graph) -> None:
        inputs = [node for node in graph.nodes if node.op == "placeholder"]
        self.tensors = [node.name for node in inputs if node.target != "n"]
        self.numbers = [node.name for node in inputs if node.target == "n"]
        self._variables: dict[Node, str] = {node: node.name for node in inputs}
        self._lines: list[str] = []
        for node in graph.nodes:
            if node.op != "placeholder":
                self._add(node)

    def variable(self, proxy: Proxy) -> str:
        return self._variables[proxy.node]

    def _operand(self, operand: Any) -> Any:
        if isinstance(operand, Node):
            return self._variables[operand]
        return _literal(operand) if isinstance(operand, int | float) else operand

    def _add(self, node: Node) -> None:
        is_method = isinstance(node.target, str)
        name = node.target if isinstance(node.target, str) else node.target.__name__
        args = [self._operand(each) for each in node.args]
        kwargs = {key: self._operand(each) for key, each in node.kwargs.items()}
        if is_method and name == "where":  # x.where(condition, y)
            args[:2] = args[1], args[0]
        variable = self._variables[node] = f"v{len(self._lines)}"
        self._lines.append(f"auto {variable} = {EXPRESSIONS[name.rstrip('_')](*args, **kwargs)};")
        if name.endswith("_") and name not in ("and_", "or_"):  # in place, so under every name
            for other, held in self._variables.items():
                if held == args[0]:
                    self._variables[other] = variable

    def function(self, name: str, outputs: list[str]) -> str:
        parameters = [f"T {each}" for each in (*self.tensors, *self.numbers)]
        parameters += [f"T& out_{each}" for each in outputs]
        body = "\n".join([*self._lines, *(f"out_{each} = {each};" for each in outputs)])
        return f"template <typename T> void {name}({', '.join(parameters)}) {{\n{body}\n}}"
