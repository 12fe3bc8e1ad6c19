"""Finds an operation by its name. Each bundled one is a module in the folder of its family."""

import importlib

from kernelfuzz._core.errors import SetupError, unknown
from kernelfuzz._core.imports import import_source
from kernelfuzz._core.operation import Operation
from kernelfuzz._ops import registry
from kernelfuzz._ops.registry import FAMILIES

NAMES = tuple(FAMILIES)


def find_operation(name: object) -> Operation:
    if isinstance(name, str) and name in FAMILIES:
        if name not in registry.BUNDLED:
            importlib.import_module(f"{FAMILIES[name]}.{name}")
        return registry.BUNDLED[name]
    if own := registry.look_up(name):
        return own
    error = unknown("operation", name, [*NAMES, *registry.DEFINED])
    raise SetupError(f"{error} (list the file that defines your own in tool.kernelfuzz.operations)")


def open_operation(op: str, *targets: str) -> Operation:
    """`op` is a name, or file.py:name or module:name. A target's module may define it too."""
    source, _, name = op.rpartition(":")
    if source:
        import_source(source)
    registry.offer(*targets)
    return find_operation(name)
