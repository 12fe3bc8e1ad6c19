"""Proves that the interpreter's address checks work, so that a new Triton cannot blind them."""

import torch
import triton
import triton.language as tl
from triton.runtime.errors import InterpreterError

from kernelfuzz._core.errors import Failure


def _touch(ptr: tl.tensor, HOW: tl.constexpr) -> None:
    if HOW == "load":
        tl.load(ptr + 1)
    elif HOW == "store":
        tl.store(ptr + 1, 0)
    else:
        tl.atomic_add(ptr + 1, 0)


def check_hooks() -> None:
    memory = bytearray(8)  # the tensor owns only half, so a missed access is harmless
    tensor = torch.frombuffer(memory, dtype=torch.int32, count=1)
    kernel = triton.jit(_touch)
    for how in ("load", "store", "atomic"):
        try:
            kernel[(1,)](tensor, how)
        except InterpreterError as error:
            if isinstance(error.__cause__, Failure):
                continue
        raise RuntimeError(f"a stray {how} goes unseen in Triton {triton.__version__}")
