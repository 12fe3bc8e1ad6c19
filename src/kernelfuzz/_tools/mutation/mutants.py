"""Every mutant of a kernel: one edit at one place."""

import ast
import copy
import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from kernelfuzz._engine.execute.trace.source import called
from kernelfuzz._tools.mutation.edits import edits
from kernelfuzz._tools.mutation.kernels import Kernel, Site

# Hints and assertions compute nothing, and another shape or axis would hardly ever compile. These
# are the positions of the arguments that are left alone for that reason.
_SPARED_ARGUMENTS = {
    **dict.fromkeys(("arange", "zeros", "program_id", "num_programs"), slice(None)),
    **dict.fromkeys(("sum", "cumsum", "max", "min", "argmax", "argmin"), slice(1, None)),
    **dict.fromkeys(("reshape", "broadcast_to", "expand_dims", "permute"), slice(1, None)),
    **dict.fromkeys(("multiple_of", "max_contiguous", "max_constancy"), slice(1, None)),
    "full": slice(1),
}
_SPARED_KEYWORDS = ("axis", "shape", "num_stages", "loop_unroll_factor", "max_num_imprecise_acc")
_SPARED_CALLS = ("assume", "static_assert", "device_assert", "static_print", "device_print")


@dataclass(frozen=True, eq=False)
class Mutant:
    id: str  # it follows from the statement's text, so it stays the same when lines shift
    kernel: Kernel
    site: Site  # only a case that gets here can tell it from the original
    line: int
    kind: str
    before: str
    after: str
    node: ast.AST
    replacement: ast.AST

    def tree(self) -> ast.FunctionDef:
        tree = _replaced(self.kernel.tree, self.node, self.replacement)
        assert isinstance(tree, ast.FunctionDef)
        return tree


def mutants_of(kernels: Iterable[Kernel]) -> list[Mutant]:
    mutants, repeats = [], Counter[str]()
    for kernel in kernels:
        strides = _strides(kernel.tree)
        for path, site in _walk(kernel, (kernel.tree,), kernel.entry):
            node, context = path[-1], _context(path)
            statement = next(n for n in reversed(path) if isinstance(n, ast.stmt))
            heading = "" if statement is kernel.tree else _first_line(statement)
            for kind, replacement in (*_forced(path), *edits(node, strides)):
                before = ast.unparse(context)
                after = ast.unparse(_replaced(context, node, replacement))
                text = "\n".join((kernel.path.name, kernel.tree.name, heading, before, after))
                repeats[text] += 1
                name = hashlib.sha256(f"{text}{repeats[text]}".encode()).hexdigest()[:8]
                line = getattr(node, "lineno", site.line)
                mutants.append(
                    Mutant(name, kernel, site, line, kind, before, after, node, replacement)
                )
    return mutants


def shuffled(mutants: Iterable[Mutant], seed: int) -> list[Mutant]:
    """Any first part of this is a uniform sample, which an edit to the kernel hardly changes."""
    return sorted(mutants, key=lambda m: hashlib.sha256(f"{seed}/{m.id}".encode()).digest())


def _walk(
    kernel: Kernel, path: tuple[ast.AST, ...], site: Site
) -> Iterator[tuple[tuple[ast.AST, ...], Site]]:
    """Each node that may be edited, after its ancestors, and the site that guards it."""
    node = path[-1]
    site = kernel.site(node) if isinstance(node, ast.stmt) else site
    yield path, site
    spared = _spared(node)
    for child in ast.iter_child_nodes(node):
        if child in spared or isinstance(child, ast.Assert) or _is_spared_call(child):
            continue
        if isinstance(node, ast.IfExp) and child is not node.test:
            yield from _walk(kernel, (*path, child), kernel.site(node.test, child is node.body))
        else:
            yield from _walk(kernel, (*path, child), site)


def _is_spared_call(node: ast.AST) -> bool:
    return isinstance(node, ast.Expr) and called(node.value) in _SPARED_CALLS


def _spared(node: ast.AST) -> list[ast.AST | None]:
    match node:
        case ast.FunctionDef():
            return [*node.decorator_list, node.returns]
        case ast.arguments():  # defaults are evaluated on the host
            return [*node.defaults, *node.kw_defaults]
        case ast.Subscript(value=ast.Name(id=name)) if "stride" in name.lower():
            return [node.value, node.slice]
        case ast.Subscript():
            return [node.slice]
        case ast.Call():
            spared = node.args[_SPARED_ARGUMENTS.get(called(node), slice(0))]
            return [*spared, *(k for k in node.keywords if k.arg in _SPARED_KEYWORDS)]
    return []


def _strides(tree: ast.FunctionDef) -> list[str]:
    names = (getattr(node, "arg", None) or getattr(node, "id", "") for node in ast.walk(tree))
    return [
        name for name in dict.fromkeys(names) if "stride" in name.lower().replace("strides", "")
    ]


def _forced(path: tuple[ast.AST, ...]) -> Iterator[tuple[str, ast.AST]]:
    parent = path[-2] if len(path) > 1 else None
    if isinstance(parent, ast.If | ast.IfExp) and path[-1] is parent.test:
        yield from (("branch", ast.Constant(way)) for way in (True, False))


def _context(path: tuple[ast.AST, ...]) -> ast.AST:
    """What to show of an edit: a number or a name alone would not say which one is meant."""
    for node, parent in zip(path[:0:-1], path[-2::-1], strict=True):
        leaf = isinstance(node, ast.Constant | ast.Name | ast.UnaryOp) or called(node) == "float"
        if not leaf or isinstance(parent, ast.If | ast.While | ast.For):
            return node
    return path[0]


def _first_line(statement: ast.stmt) -> str:
    return ast.unparse(statement).partition("\n")[0]


def _replaced(root: ast.AST, node: ast.AST, replacement: ast.AST) -> ast.AST:
    """A copy, made by telling `deepcopy` that the node has been copied already."""
    replacement = ast.copy_location(copy.deepcopy(replacement), node)
    return copy.deepcopy(root, {id(node): replacement})
