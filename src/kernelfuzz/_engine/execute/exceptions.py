"""What an exception out of a target means: a fault, a full device, or a set-up problem."""

import traceback

import torch
from triton.runtime.errors import InterpreterError

from kernelfuzz._core.errors import Failure, SetupError, one_line
from kernelfuzz._core.shortage import is_out_of_memory
from kernelfuzz._engine.execute.devices import synchronize
from kernelfuzz._engine.execute.fences import NoRoom
from kernelfuzz._engine.execute.frames import own_line

OUT_OF_MEMORY = "out of memory"
_NO_GPU = ("cuda", "active drivers", "nvidia driver", "hip gpus")  # in torch's and Triton's words


def explain(error: BaseException, device: torch.device) -> Exception:
    interpreted = isinstance(error, InterpreterError)
    # Each kernel and helper wraps the error anew, and so holds only its own part of the stack.
    frames = traceback.extract_tb(error.__traceback__)
    while isinstance(error, InterpreterError) and error.__cause__:
        error = error.__cause__
        frames += traceback.extract_tb(error.__traceback__)
    if isinstance(error, Failure):
        return error
    try:
        synchronize(device)
    except RuntimeError as sticky:  # the context is lost, and the process with it
        return Failure("crash", "faults on the GPU", one_line(sticky))
    if is_out_of_memory(error):
        return NoRoom(OUT_OF_MEMORY)

    place, source = own_line(frames)
    told = f"{one_line(error)} ({place}: {source})" if place else one_line(error)
    if isinstance(error, ImportError):
        return SetupError(f"the target cannot import what it needs: {told}")
    if interpreted and not _compiler_would_refuse(error, frames[-1]):
        return SetupError(
            f"{told}; if that is no mistake, Triton's interpreter cannot run this kernel: use a GPU"
        )
    said = source if isinstance(error, AssertionError) and "is_cuda" in source else str(error)
    if device.type == "cpu" and any(word in said.lower() for word in _NO_GPU):
        return SetupError(f"the target seems to need a GPU: {told}")
    where = f" at {place or 'the GPU'}" if place or device.type != "cpu" else ""
    return Failure("error", f"raises {type(error).__name__}{where}", told)


def _compiler_would_refuse(error: BaseException, frame: traceback.FrameSummary) -> bool:
    """The interpreter shares the compiler's checks of shapes, and its static assertions."""
    shared = "/triton/language/" in frame.filename or frame.filename.endswith("triton/_utils.py")
    return frame.name == "_new_static_assert" or (shared and isinstance(error, ValueError))
