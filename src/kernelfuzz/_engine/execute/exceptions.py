"""What an exception out of a target means: a fault, a full device, or a set-up problem."""

import traceback

import torch
import triton
from torch._ops import _OpNamespace
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.errors import InterpreterError

from kernelfuzz._core.errors import Failure, SetupError, Skip, one_line
from kernelfuzz._core.shortage import is_out_of_memory
from kernelfuzz._engine.execute.devices import synchronize
from kernelfuzz._engine.execute.frames import own_line

OUT_OF_MEMORY = "out of memory"
# In the words of torch, Triton and the libraries that are built on them.
_NO_GPU = ("cuda", "rocm", "active drivers", "nvidia driver", "hip gpus", "platform")
# The driver's words for a library that was built for another GPU, or for a newer driver.
_NO_BINARY = ("no kernel image is available", "PTX was compiled with an unsupported toolchain")
# Where they ask about the device. Whatever goes wrong in there has nothing to do with the input.
_DEVICE_QUERIES = ("/torch/cuda/", "/triton/runtime/driver.py", "/platforms/", "pynvml")


def explain(error: BaseException, device: torch.device) -> Exception:
    interpreted = isinstance(error, InterpreterError)
    # Each kernel and helper wraps the error anew, and so holds only its own part of the stack.
    frames = traceback.extract_tb(error.__traceback__)
    while isinstance(error, InterpreterError) and error.__cause__:
        error = error.__cause__
        frames += traceback.extract_tb(error.__traceback__)
    if isinstance(error, Failure):
        return error
    if any(words in str(error) for words in _NO_BINARY):
        return SetupError(f"the target was not built for this GPU or driver: {one_line(error)}")
    try:
        synchronize(device)
    except RuntimeError as sticky:  # the context is lost, and the process with it
        return Failure("crash", "faults on the GPU", one_line(sticky))
    if is_out_of_memory(error):
        return Skip(OUT_OF_MEMORY)

    place, source = own_line(frames)
    told = f"{one_line(error)} ({place}: {source})" if place else one_line(error)
    if isinstance(error, ImportError):
        return SetupError(f"the target cannot import what it needs: {told}")
    if interpreted and not _compiler_would_refuse(error, frames[-1]):
        return SetupError(
            f"{told}; if that is no mistake, Triton's interpreter cannot run this kernel: use a GPU"
        )
    if isinstance(error, AttributeError) and isinstance(error.obj, _OpNamespace):
        return SetupError(f"the target's library has not loaded its compiled operators: {told}")
    if library := _without_triton(error):
        return SetupError(
            f"{library} has switched Triton off, as it does when it finds no GPU: {told}"
        )
    if device.type == "cpu" and _misses_a_gpu(error, frames, source):
        return SetupError(f"the target seems to need a GPU: {told}")
    where = f" at {place or 'the GPU'}" if place or device.type != "cpu" else ""
    cause = f"raises {type(error).__name__}{where}"
    deliberate = bool(frames) and _is_deliberate(error, frames[-1])
    return Failure("error", cause, told, deliberate=deliberate)


def _is_deliberate(error: BaseException, frame: traceback.FrameSummary) -> bool:
    """Whether a check of the target's own refused the input."""
    own = bool(own_line(traceback.StackSummary.from_list([frame]))[0])
    stated = isinstance(error, AssertionError) or (frame.line or "").startswith("raise ")
    static = frame.name == "_new_static_assert" or isinstance(error, CompileTimeAssertionFailure)
    return (own and stated) or static


def _misses_a_gpu(error: BaseException, frames: traceback.StackSummary, source: str) -> bool:
    said = source if isinstance(error, AssertionError) and "is_cuda" in source else str(error)
    asked = any(query in frame.filename for frame in frames for query in _DEVICE_QUERIES)
    return asked or any(word in said.lower() for word in _NO_GPU)


def _without_triton(error: BaseException) -> str:
    """The library that raised, if it did so on its own placeholder for Triton, or "".

    A placeholder leaves kernels as plain functions, which cannot be launched, and lacks most names.
    """
    for frame, _ in list(traceback.walk_tb(error.__traceback__))[-1:]:
        placeholder = frame.f_globals.get("triton", triton)
        unlaunchable = "'function' object is not subscriptable" in str(error)
        lacking = isinstance(error, AttributeError) and "module 'triton" in str(error)
        if placeholder is not triton and (unlaunchable or lacking):
            return str(frame.f_globals["__name__"]).partition(".")[0]
    return ""


def _compiler_would_refuse(error: BaseException, frame: traceback.FrameSummary) -> bool:
    """The interpreter shares the compiler's checks of shapes, and its static assertions."""
    shared = "/triton/language/" in frame.filename or frame.filename.endswith("triton/_utils.py")
    refusal = isinstance(error, ValueError) or str(error).startswith("cannot cast")
    return frame.name == "_new_static_assert" or (shared and refusal)
