"""bf16 and FP8 in Triton's interpreter.

It keeps them as raw bits and computes on those, rounds them wrongly and loses their NaNs.
"""

import dataclasses
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from kernelfuzz.kernels._interpreter_hooks import Setter, around

Builder = interpreter.InterpreterBuilder
Handle = interpreter.TensorHandle

# The formats that numpy lacks.
NARROW = {
    tl.bfloat16: torch.bfloat16,
    tl.float8e4nv: torch.float8_e4m3fn,
    tl.float8e4b8: torch.float8_e4m3fnuz,
    tl.float8e5: torch.float8_e5m2,
    tl.float8e5b16: torch.float8_e5m2fnuz,
}


def is_narrow(handle: Any) -> bool:
    return handle.dtype.scalar in NARROW


def widen(handle: Any) -> Any:
    if not is_narrow(handle):
        return handle
    bits = torch.from_numpy(np.array(handle.data))
    return Handle(bits.view(NARROW[handle.dtype.scalar]).float().numpy(), tl.float32)


def narrow(values: Any, dtype: Any, toward_zero: bool = False) -> Any:
    exact = torch.from_numpy(np.array(values, dtype=np.float32))
    if dtype.is_fp8():  # GPUs saturate
        limit = torch.finfo(NARROW[dtype]).max
        exact = exact.clamp(-limit, limit)
    rounded = exact.to(NARROW[dtype])
    bits = rounded.view(torch.uint8 if dtype.is_fp8() else torch.uint16).numpy()
    if toward_zero:
        bits = bits - (rounded.float().abs() > exact.abs()).numpy()
    return Handle(np.asarray(bits), dtype)


def _cast(original: Any, builder: Any, source: Any, to: Any, *rounding: Any) -> Any:
    if to.scalar in NARROW:
        toward_zero = rounding == (interpreter._ir.ROUNDING_MODE.RTZ,)
        return narrow(widen(source).data, to.scalar, toward_zero)
    if is_narrow(source) or source.data.dtype == np.bool_:
        return Handle(widen(source).data.astype(interpreter._get_np_dtype(to)), to.scalar)
    return original(builder, source, to, *rounding)


def _arithmetic(original: Any, builder: Any, *operands: Any) -> Any:
    widened = is_narrow(operands[0])
    given = (widen(x) if widened and isinstance(x, Handle) else x for x in operands)
    result = original(builder, *given)
    if result.data.dtype == np.bool_:  # with its operands' type, it would broadcast into numbers
        return Handle(result.data, tl.int1)
    return narrow(result.data, operands[0].dtype.scalar) if widened else result


def _dot(original: Any, builder: Any, a: Any, b: Any, *rest: Any) -> Any:
    return original(builder, widen(a), widen(b), *rest)


def _reduce(original: Any, reduction: Any, inputs: Any) -> Any:
    dtype = inputs[0].dtype
    if dtype not in NARROW:
        return original(reduction, inputs)
    wide = tl.tensor(widen(inputs[0].handle), inputs[0].type.with_element_ty(tl.float32))
    result = original(reduction, (wide, *inputs[1:]))
    first, *rest = result if isinstance(result, list | tuple) else [result]
    narrow_type = first.type.with_element_ty(dtype) if first.type.is_block() else dtype
    return (tl.tensor(narrow(first.handle.data, dtype), narrow_type), *rest)


def _patch_core(original: Any, language: Any, scope: Any) -> None:
    original(language, scope)
    to_ir = language.dtype.to_ir  # older ones do not know the fnuz formats
    scope.set_attr(
        language.dtype,
        "to_ir",
        lambda self, builder: self if self in NARROW else to_ir(self, builder),
    )


def patch_floats(put: Setter) -> None:
    for name in ("cast_impl", "create_fp_to_fp"):
        around(Builder, name, _cast, put)
    for name in ("binary_op", "unary_op", "ternary_op", "create_fma"):
        around(Builder, name, _arithmetic, put)
    around(Builder, "create_dot", _dot, put)
    around(interpreter.ReduceOps, "apply_impl", _reduce, put)
    around(interpreter.ScanOps, "apply_impl", _reduce, put)
    around(interpreter, "_patch_lang_core", _patch_core, put)
    put(Builder, "get_bf16", lambda _, value: narrow([value], tl.bfloat16))
    put(Builder, "create_maxnumf", lambda builder, a, b: builder.binary_op(a, b, np.fmax))
    put(Builder, "create_minnumf", lambda builder, a, b: builder.binary_op(a, b, np.fmin))
    builder = interpreter.interpreter_builder
    formats = (*builder.options.supported_fp8_dtypes, "fp8e4b8", "fp8e5b16")
    put(builder, "options", dataclasses.replace(builder.options, supported_fp8_dtypes=formats))
