"""Scalars in the interpreter, with the types that compiled code gives them.

A float argument is an fp32 tensor, so it has `.to()` and it widens a bf16 tensor that it meets. An
integer argument that equals 1 is compiled as a constant. It stays a tensor here, which computes
the same, but `require_tensor` refuses what the compiler would.
"""

import traceback
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import _normalize_ty

from kernelfuzz._core.errors import Failure
from kernelfuzz._engine.execute.frames import own_line
from kernelfuzz.kernels._interpreter_floats import Handle, narrow
from kernelfuzz.kernels._interpreter_hooks import Setter, around

_FLOATS = {str(dtype): dtype for dtype in (tl.float16, tl.bfloat16, tl.float32, tl.float64)}
_OPERATORS = (
    *("add", "sub", "mul", "truediv", "floordiv", "mod", "and", "or", "xor", "lshift", "rshift"),
    *("lt", "le", "gt", "ge", "eq", "ne"),
)
# The kernel and the parameter, for each argument of this launch that is compiled as the constant 1.
_specialised: set[tuple[str, str]] = set()


def patch_scalars(put: Setter) -> None:
    around(interpreter, "_implicit_cvt", _by_value, put)
    around(interpreter.GridExecutor, "_init_args_hst", _by_annotation, put)
    around(interpreter.InterpretedFunction, "run", _note_specialised, put)
    for name in _OPERATORS:
        around(tl.constexpr, f"__{name}__", _unwrapping_tensors, put)


def require_tensor(kernel: str, parameter: str, value: Any) -> Any:
    """Stands before each method call on a parameter, as in `stride.to(tl.int64)`."""
    if (kernel, parameter) not in _specialised:
        return value
    place, source = own_line(traceback.extract_stack())
    raise Failure(
        "error",
        f"does not compile when {parameter} is 1, at {place}",
        f"Triton makes an integer argument that equals 1 a constant, which has no methods. Use "
        f"tl.cast, or list {parameter} in do_not_specialize ({place}: {source})",
    )


def _scalar(value: float, dtype: Any) -> Any:
    if dtype == tl.bfloat16:
        return tl.tensor(narrow([value], dtype), dtype)
    return tl.tensor(Handle(np.array([value], interpreter._get_np_dtype(dtype)), dtype), dtype)


def _by_value(original: Any, value: Any) -> Any:
    if isinstance(value, bool):
        return _scalar(value, tl.int1)
    if isinstance(value, float):
        return _scalar(value, tl.float32)
    if isinstance(value, int) and 2**31 <= value < 2**32:  # Triton keeps these in 32 bits
        return _scalar(value, tl.int64)
    return original(value)


def _by_annotation(original: Any, executor: Any, args: Any, kwargs: Any) -> Any:
    annotations = {name: _normalize_ty(a) for name, a in executor.fn.__annotations__.items()}
    # The compiler also takes such annotations as `tl.constexpr | None` for constants.
    executor.constexprs = [name for name, text in annotations.items() if "constexpr" in text]

    def typed(name: str, value: Any) -> Any:
        dtype = _FLOATS.get(annotations.get(name, ""))
        return _scalar(value, dtype) if dtype and isinstance(value, int | float) else value

    args, kwargs = original(executor, args, kwargs)
    args = [typed(name, value) for name, value in zip(executor.arg_names, args, strict=False)]
    return args, {name: typed(name, value) for name, value in kwargs.items()}


def _note_specialised(original: Any, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    given = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
    exempt = {*(kernel.kwargs.get("do_not_specialize") or ()), *kernel.fn.__annotations__}
    _specialised.clear()
    for position, name in enumerate(kernel.arg_names):
        if type(given.get(name)) is int and given[name] == 1 and not exempt & {position, name}:
            _specialised.add((kernel.fn.__name__, name))
    return original(kernel, *args, **kwargs)


def _unwrapping_tensors(original: Any, constant: Any, other: Any) -> Any:
    """`LOG2E * x` is a tensor, and not a constant that holds one."""
    result = original(constant, other)
    return result.value if isinstance(other, tl.tensor) else result
