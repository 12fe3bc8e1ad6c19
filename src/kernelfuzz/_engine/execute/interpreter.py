"""What a CPU worker adds to Triton's interpreter, so that other people's kernels run in it.

Whatever is still missing raises NotImplementedError inside the launch, at the kernel's own line.
That is reported as a set-up error.
"""

from types import SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.autotuner import Autotuner

from kernelfuzz._engine.execute import interpreter_libdevice, interpreter_ptx
from kernelfuzz._engine.execute.interpreter_rounding import sum_to_odd, to_integer
from kernelfuzz._engine.execute.interpreter_scalars import patch_scalars
from kernelfuzz._engine.execute.interpreter_syntax import patch_syntax
from kernelfuzz.kernels._interpreter import patch
from kernelfuzz.kernels._interpreter_floats import Builder, Handle, is_narrow, narrow, widen
from kernelfuzz.kernels._interpreter_hooks import Setter, around

# Programs run one after another, so there is nothing to wait for. A GPU checks no assumption.
_WITHOUT_EFFECT = ("grid_dependency_wait", "grid_dependency_launch_dependents", "assume")


def install(put: Setter = setattr) -> None:
    patch(put)
    patch_scalars(put)
    patch_syntax(put)
    put(Builder, "create_extern_elementwise", interpreter_libdevice.call)
    put(Builder, "create_inline_asm", interpreter_ptx.run)
    for name in _WITHOUT_EFFECT:
        put(Builder, f"create_{name}", lambda *args: None)
    for name in ("create_fp_to_si", "create_fp_to_ui"):
        put(Builder, name, _truncate)
    around(Builder, "create_fma", _fused, put)
    around(Builder, "create_atomic_rmw", _atomic, put)
    around(interpreter.ReduceOps, "generic_reduce", _with_rewritten_combiner, put)
    around(interpreter.ScanOps, "generic_scan", _with_rewritten_combiner, put)
    around(interpreter.ReduceOps, "min_max", _extreme, put)
    # There is nothing to time on, so all configurations tie and the first is taken.
    around(Autotuner, "_bench", lambda *args, **kwargs: [0.0], put)


def _truncate(builder: Any, source: Any, to: Any) -> Any:
    """Out of range, the result is undefined. NVIDIA's GPUs saturate, where numpy wraps."""
    dtype = interpreter._get_np_dtype(to.scalar)
    register = np.dtype(f"{dtype.kind}{max(dtype.itemsize, 2)}")  # there is none of 8 bits
    return Handle(to_integer(np.trunc(widen(source).data), register).astype(dtype), to.scalar)


def _fused(original: Any, builder: Any, *operands: Any) -> Any:
    """Triton 3.6 rounds the product, which spoils kernels that compute a rounding error."""
    if operands[0].dtype.scalar != tl.float32:
        return original(builder, *operands)
    x, y, z = (operand.data.astype(np.float64) for operand in operands)
    return Handle(sum_to_odd(x * y, z).astype(np.float32), tl.float32)


def _atomic(original: Any, builder: Any, how: Any, ptr: Any, value: Any, *rest: Any) -> Any:
    if not is_narrow(value) or how != interpreter._ir.ATOMIC_OP.FADD:
        return original(builder, how, ptr, value, *rest)
    memory = interpreter._interpreter
    addresses, terms = ptr.data.ravel(), widen(value).data.ravel()
    found = np.zeros(addresses.shape, value.data.dtype)
    waiting = np.flatnonzero(rest[0].data)
    while waiting.size:  # lanes that share an address take turns
        lanes = waiting[np.unique(addresses[waiting], return_index=True)[1]]
        live = np.ones(lanes.shape, bool)
        found[lanes] = memory.load(addresses[lanes], live, found[lanes], found.dtype)
        total = widen(Handle(found[lanes], tl.bfloat16)).data + terms[lanes]
        memory.store(addresses[lanes], narrow(total, tl.bfloat16).data, live)
        waiting = np.setdiff1d(waiting, lanes)
    return Handle(found.reshape(ptr.data.shape), tl.bfloat16)


def _with_rewritten_combiner(original: Any, reduction: Any, inputs: Any) -> Any:
    """Triton calls the combining function as it was written, and libdevice is missing there."""
    rewritten = interpreter.InterpretedFunction(reduction.combine_fn.fn).rewrite()
    reduction.combine_fn = SimpleNamespace(fn=rewritten)
    return original(reduction, inputs)


def _extreme(original: Any, reduction: Any, values: Any, **how: Any) -> Any:
    """numpy refuses the argmax of nothing but NaN. On a GPU, some index comes out."""
    if how["idx_reduce_op"] and np.isnan(values.handle.data).all(reduction.axis).any():
        how["idx_reduce_op"] = _without_nan(how["idx_reduce_op"])
    return original(reduction, values, **how)


def _without_nan(index_of: Any) -> Any:
    def index(data: Any, axis: int | None, keepdims: bool) -> Any:
        only_nan = np.isnan(data).all(axis, keepdims=True)
        return index_of(np.where(only_nan, 0, data), axis=axis, keepdims=keepdims)

    return index
