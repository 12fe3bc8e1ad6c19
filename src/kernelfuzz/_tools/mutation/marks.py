"""Makes a kernel tell what it reaches, and how its loops go.

A tracer would double the interpreter's time, and would not see the two ways of `a if test else b`.
"""

import ast
from dataclasses import dataclass, field
from typing import Any

from kernelfuzz._core.errors import Failure
from kernelfuzz._engine.execute.trace.source import called
from kernelfuzz._tools.mutation.kernels import Kernel, Site

# A mutant's loop is endless once it has made this many times the passes of the case's longest
# unmutated loop, and this many more. A clock would take far longer, and depend on the load.
_TIMES_LONGER, _PASSES_MORE = 10, 200


@dataclass
class Trace:
    """What one case did in the kernels."""

    sites: set[Site] = field(default_factory=set)
    longest_loop: int = 0
    retyped: set[tuple[Site, str]] = field(default_factory=set)  # variables, by their loops
    seconds: float = 0.0  # of the processor


class Marks:
    """What marked code calls, under the name `_kernelfuzz`. It knows sites by their numbers."""

    def __init__(self) -> None:
        self.trace = Trace()
        self.unmutated: Trace | None = None
        self._sites: list[Site] = []
        self._loops: dict[int, tuple[int, dict[str, Any]]] = {}

    def number(self, site: Site) -> int:
        self._sites.append(site)
        return len(self._sites) - 1

    def reach(self, site: int) -> None:
        self.trace.sites.add(self._sites[site])

    def test(self, if_true: int, if_false: int, value: object) -> bool:
        self.reach(if_true if value else if_false)
        return bool(value)

    def enter(self, loop: int, variables: dict[str, Any]) -> None:
        self._loops[loop] = 0, _dtypes(variables)

    def repeat(self, loop: int, variables: dict[str, Any]) -> None:
        passes, dtypes = self._loops[loop]
        self._loops[loop] = passes + 1, dtypes
        site, trace, unmutated = self._sites[loop], self.trace, self.unmutated
        trace.longest_loop = max(trace.longest_loop, passes + 1)
        now = _dtypes(variables)
        retyped = {(site, name) for name in dtypes if now.get(name) != dtypes[name]}
        trace.retyped |= retyped
        if unmutated is None:
            return
        where = f"the loop at {site.path.name}:{site.line}"
        # The interpreter lets this pass, but the compiler does not.
        for _, name in retyped - unmutated.retyped:
            raise Failure("error", "does not compile", f"{name} changes its type in {where}")
        if passes > _TIMES_LONGER * unmutated.longest_loop + _PASSES_MORE:
            raise Failure("hang", "does not return", f"{where} goes on after {passes} passes")


def _dtypes(variables: dict[str, Any]) -> dict[str, Any]:
    return {name: value.dtype for name, value in variables.items() if hasattr(value, "handle")}


def add_marks(kernel: Kernel, marks: Marks) -> None:
    """Changes the kernel's tree in place."""

    def reach(statement: ast.stmt) -> list[ast.stmt]:
        return ast.parse(f"_kernelfuzz.reach({marks.number(kernel.site(statement))})").body

    def marked(statement: ast.stmt) -> list[ast.stmt]:
        before = reach(statement)
        unrolled = isinstance(statement, ast.For) and called(statement.iter) == "static_range"
        if isinstance(statement, ast.For | ast.While) and not unrolled:
            loop = marks.number(kernel.site(statement))
            before += ast.parse(f"_kernelfuzz.enter({loop}, locals())").body
            statement.body += ast.parse(f"_kernelfuzz.repeat({loop}, locals())").body
        return [*before, statement]

    # Inner blocks come first, so that marks are not marked in their turn.
    for node in reversed(list(ast.walk(kernel.tree))):
        if isinstance(node, ast.If | ast.IfExp | ast.While):
            ways = [marks.number(kernel.site(node.test, way)) for way in (True, False)]
            method = ast.Attribute(ast.Name("_kernelfuzz", ast.Load()), "test", ast.Load())
            node.test = ast.Call(method, [*map(ast.Constant, ways), node.test], [])
        for block in ("body", "orelse"):
            if isinstance(statements := getattr(node, block, None), list):
                setattr(node, block, [new for old in statements for new in marked(old)])
    kernel.tree.body[:0] = reach(kernel.tree)
