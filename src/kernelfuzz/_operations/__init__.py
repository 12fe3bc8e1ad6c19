"""One module per bundled operation, each with its record OPERATION."""

import importlib
import pkgutil

from kernelfuzz import _registry
from kernelfuzz._errors import SetupError, unknown
from kernelfuzz._operation import Operation

NAMES = tuple(m.name for m in pkgutil.iter_modules(__path__) if not m.name.startswith("_"))


def find_operation(name: object) -> Operation:
    if name in NAMES:
        bundled: Operation = importlib.import_module(f"{__name__}.{name}").OPERATION
        return bundled
    if own := _registry.look_up(name):
        return own
    error = unknown("operation", name, [*NAMES, *_registry.DEFINED])
    raise SetupError(f"{error} (list the file that defines your own in tool.kernelfuzz.operations)")
