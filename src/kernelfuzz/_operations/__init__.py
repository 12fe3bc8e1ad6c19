"""One module per operation, each with its record OPERATION."""

import importlib
import pkgutil

from kernelfuzz._errors import unknown
from kernelfuzz._operation import Operation

NAMES = tuple(m.name for m in pkgutil.iter_modules(__path__) if not m.name.startswith("_"))


def find_operation(name: object) -> Operation:
    if name not in NAMES:
        raise unknown("operation", name, NAMES)
    operation: Operation = importlib.import_module(f"{__name__}.{name}").OPERATION
    return operation
