"""Signs of life that the worker shares with its parent, to tell a hang from a compiler."""

import gc
import linecache
import mmap
import re
import sys
import threading
import time
import traceback
from types import CodeType

import numpy as np

from kernelfuzz._engine.execute.frames import innermost_own

TICK = 0.1

_FIELDS = np.dtype(
    [
        ("beats", np.int64),  # rises with each call, and with progress in the interpreter
        ("limit", np.float64),  # seconds allowed between beats; 0 outside the target
        ("compiling", np.bool_),
        ("place", "S200"),  # where the main thread was last seen
        ("configs", "S16384"),  # of the case's autotuned kernels, as JSON, in case it is lost
    ]
)
SIZE = _FIELDS.itemsize

# A thread that is in one of these is building a kernel or waiting for a process that is.
_BUILDERS = (
    "/triton/compiler/",
    "/triton/runtime/autotuner",
    "/triton/runtime/build",
    "/torch/_inductor/compile_fx",
    "/torch/_dynamo/convert_frame",
    "/torch/utils/cpp_extension",
    "/tvm_ffi/cpp/",
    "/tvm_ffi/utils/lockfile",
    "/file_baton.py",  # torch's lock, and aiter's
    "/filelock/",
    "/fasteners/",
    "/portalocker/",
    "<frozen importlib",
)
_AUTOTUNER_AT_REST = "run"
# A lock of a library's own making: a function that uses one of these, at a line that waits.
_LOCKING = frozenset({"flock", "lockf", "O_EXCL"})
_WAITING = re.compile(r"\b(flock|lockf|sleep)\(")


def open_heartbeat(descriptor: int) -> np.ndarray:
    return np.ndarray((), _FIELDS, mmap.mmap(descriptor, SIZE))


def _stack_of(thread: int) -> list[tuple[CodeType, int]]:
    # In Python 3.11, making a frame object can start a collection, which can let the other thread
    # run on and free that frame. The crash would be blamed on the target.
    collecting = gc.isenabled()
    gc.disable()
    try:
        frames = traceback.walk_stack(sys._current_frames()[thread])
        return [(frame.f_code, line) for frame, line in frames]
    finally:
        if collecting:
            gc.enable()


def _is_building(stack: list[tuple[CodeType, int]]) -> bool:
    innermost, line = stack[0]
    locks = not _LOCKING.isdisjoint(innermost.co_names)
    if locks and _WAITING.search(linecache.getline(innermost.co_filename, line or 0)):
        return True
    return any(
        builder in code.co_filename and code.co_name != _AUTOTUNER_AT_REST
        for code, _ in stack
        for builder in _BUILDERS
    )


def keep_looking(heartbeat: np.ndarray) -> None:
    """Note, from a thread, what the main thread is doing. If that holds the GIL, the note stays."""
    main = threading.get_ident()

    def look() -> None:
        while True:
            time.sleep(TICK / 2)
            stack = _stack_of(main)
            heartbeat["compiling"] = _is_building(stack)
            heartbeat["place"] = innermost_own(
                (code.co_filename, line) for code, line in stack
            ).encode()

    threading.Thread(target=look, daemon=True).start()
