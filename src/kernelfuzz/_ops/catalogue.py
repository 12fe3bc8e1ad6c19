"""Finds an operation by its name. Each bundled one is a module in the folder of its family."""

import importlib

from kernelfuzz._core.errors import SetupError, unknown
from kernelfuzz._core.imports import import_source
from kernelfuzz._core.operation import Operation
from kernelfuzz._ops import registry
from kernelfuzz._ops.registry import FAMILIES

NAMES = tuple(FAMILIES)


def bundled_operation(name: str) -> Operation:
    if name not in FAMILIES:
        raise unknown("bundled operation", name, NAMES)
    if name not in registry.BUNDLED:
        importlib.import_module(f"{FAMILIES[name]}.{name}")
    return registry.BUNDLED[name]


def find_operation(name: object) -> Operation:
    """For a name that has been opened. Every case asks, so it seeks no new namesake."""
    if isinstance(name, str) and name in FAMILIES and name not in registry.DEFINED:
        return bundled_operation(name)
    if own := registry.look_up(name):
        return own
    error = unknown("operation", name, [*NAMES, *registry.DEFINED])
    raise SetupError(f"{error} (list the file that defines your own in tool.kernelfuzz.operations)")


def named_operation(name: object) -> Operation:
    """For a name from a user, who may have defined one with the name of a bundled operation."""
    return registry.look_up(name) or find_operation(name)


def open_operation(op: str, *targets: str) -> Operation:
    """`op` is a name, or file.py:name or module:name. A target's module may define it too."""
    source, _, name = op.rpartition(":")
    if source:
        import_source(source)
    registry.offer(*targets)
    return named_operation(name)
