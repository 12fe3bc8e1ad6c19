"""Finds the target's own line in a stack that also passes through libraries and the engine."""

import sysconfig
from collections.abc import Iterable
from pathlib import Path
from traceback import StackSummary

_NOT_THE_TARGET = (
    *(f"-packages/{library}/" for library in ("torch", "numpy")),
    *("/triton/language/", "/triton/runtime/", "/triton/compiler/", "/triton/_utils.py"),
    *("<frozen", "/kernelfuzz/_engine/execute/", "/kernels/_interpreter"),
)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + "/"  # installed packages may lie below it


def innermost_own(frames: Iterable[tuple[str, object]]) -> str:
    """The first of these files and lines that is the target's, as "name.py:line", or ""."""
    for path, line in frames:
        standard = path.startswith(_STANDARD_LIBRARY) and "-packages/" not in path
        if not standard and not any(part in path for part in _NOT_THE_TARGET):
            return f"{Path(path).name}:{line}"
    return ""


def own_line(stack: StackSummary) -> tuple[str, str]:
    """That place in a Python stack, and the source that stands there."""
    for frame in reversed(stack):
        if place := innermost_own([(frame.filename, frame.lineno)]):
            return place, frame.line or ""
    return "", ""
