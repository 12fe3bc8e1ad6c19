"""Finds the target's own line in a stack that also passes through libraries and the engine."""

import functools
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from traceback import StackSummary
from types import FrameType

_NOT_THE_TARGET = (
    *(f"-packages/{library}/" for library in ("torch", "numpy")),
    *("/triton/language/", "/triton/runtime/", "/triton/compiler/", "/triton/_utils.py"),
    *("<frozen", "/kernelfuzz/_engine/execute/", "/kernels/_interpreter"),
)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + "/"  # installed packages may lie below it


def innermost_own(frames: Iterable[tuple[str, object]]) -> str:
    """The first of these files and lines that is the target's, as "name.py:line", or ""."""
    return next((f"{name}:{line}" for path, line in frames if (name := _own_name(path))), "")


def running_line() -> str:
    """That place in the caller's stack, found quickly enough to note it at every load."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not _own_name(frame.f_code.co_filename):
        frame = frame.f_back
    return f"{_own_name(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else ""


@functools.cache
def _own_name(path: str) -> str:
    standard = path.startswith(_STANDARD_LIBRARY) and "-packages/" not in path
    return "" if standard or any(part in path for part in _NOT_THE_TARGET) else Path(path).name


def own_line(stack: StackSummary) -> tuple[str, str]:
    """That place in a Python stack, and the source that stands there."""
    for frame in reversed(stack):
        if place := innermost_own([(frame.filename, frame.lineno)]):
            return place, frame.line or ""
    return "", ""
