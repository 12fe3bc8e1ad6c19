"""Kernels as syntax trees, and the places in them that a run can reach."""

import ast
import functools
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from kernelfuzz._core.errors import SetupError, one_line
from kernelfuzz._engine.execute.trace.source import is_docstring


class Site(NamedTuple):
    """A statement, or one way out of a test."""

    path: Path
    line: int
    column: int
    way: bool | None = None


@dataclass(frozen=True)
class Kernel:
    """A jitted function: one that is launched, or a helper."""

    path: Path
    tree: ast.FunctionDef

    def site(self, node: ast.stmt | ast.expr, way: bool | None = None) -> Site:
        return Site(self.path, node.lineno, node.col_offset, way)

    @property
    def entry(self) -> Site:
        return self.site(self.tree)

    def sites(self) -> Iterator[Site]:
        for node in ast.walk(self.tree):
            if isinstance(node, ast.stmt) and node is not self.tree and not is_docstring(node):
                yield self.site(node)
            if isinstance(node, ast.If | ast.IfExp | ast.While):
                yield from (self.site(node.test, way) for way in (True, False))


def functions_in(path: Path) -> list[Kernel]:
    try:
        module = ast.parse(path.read_bytes(), path.name)
    except (OSError, SyntaxError, ValueError) as error:
        raise SetupError(f"cannot read {path} as Python: {one_line(error)}") from error
    return [Kernel(path, node) for node in ast.walk(module) if isinstance(node, ast.FunctionDef)]


def is_jitted(kernel: Kernel) -> bool:
    names = (ast.unparse(decorator).partition("(")[0] for decorator in kernel.tree.decorator_list)
    return any(name.rpartition(".")[2] == "jit" for name in names)


def kernels_behind(reached: Collection[Site], sources: Collection[Path]) -> list[Kernel]:
    """Those that ran and those that they name, in `sources` or else in every file that ran."""
    paths = sorted({*sources, *(site.path for site in reached)})
    functions = [function for path in paths for function in functions_in(path)]
    found = [function for function in functions if function.entry in reached]
    for kernel in found:  # it grows
        found += [
            other
            for other in functions
            if other.tree.name in _names(kernel) and other not in found and is_jitted(other)
        ]
    wanted = [kernel for kernel in found if not sources or kernel.path in sources]
    return sorted(wanted, key=lambda kernel: kernel.entry)


@functools.cache
def _names(kernel: Kernel) -> set[str]:
    return {getattr(node, "id", getattr(node, "attr", "")) for node in ast.walk(kernel.tree)}
