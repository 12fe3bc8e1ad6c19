"""Mends Triton's interpreter where it differs from compiled code.

It keeps bf16 and FP8 as raw bits and computes on those, rounds them wrongly, loses their NaNs,
counts loops in Python integers, and ignores the annotated width of an integer argument. Everything
patched here is private to Triton.
"""

import ast
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.autotuner import Autotuner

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
_INTEGERS = {str(dtype): dtype for dtype in (tl.int32, tl.int64, tl.uint32, tl.uint64)}


def around(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace `owner.name` by `wrapper`, which gets the original as its first argument."""
    original = getattr(owner, name, None)
    if original is None:
        raise RuntimeError(
            f"kernelfuzz cannot hook the interpreter of Triton {triton.__version__}: "
            f"it has no {name}"
        )
    setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


def _is_narrow(handle: Any) -> bool:
    return handle.dtype.scalar in NARROW


def _widen(handle: Any) -> Any:
    if not _is_narrow(handle):
        return handle
    bits = torch.from_numpy(np.array(handle.data))
    return Handle(bits.view(NARROW[handle.dtype.scalar]).float().numpy(), tl.float32)


def _narrow(values: Any, dtype: Any, toward_zero: bool = False) -> Any:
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
        return _narrow(_widen(source).data, to.scalar, toward_zero)
    if _is_narrow(source) or source.data.dtype == np.bool_:
        return Handle(_widen(source).data.astype(interpreter._get_np_dtype(to)), to.scalar)
    return original(builder, source, to, *rounding)


def _arithmetic(original: Any, builder: Any, *operands: Any) -> Any:
    narrow = _is_narrow(operands[0])
    given = (_widen(x) if narrow and isinstance(x, Handle) else x for x in operands)
    result = original(builder, *given)
    if result.data.dtype == np.bool_:  # with its operands' type, it would broadcast into numbers
        return Handle(result.data, tl.int1)
    return _narrow(result.data, operands[0].dtype.scalar) if narrow else result


def _dot(original: Any, builder: Any, a: Any, b: Any, *rest: Any) -> Any:
    return original(builder, _widen(a), _widen(b), *rest)


def _reduce(original: Any, reduction: Any, inputs: Any) -> Any:
    dtype = inputs[0].dtype
    if dtype not in NARROW:
        return original(reduction, inputs)
    wide = tl.tensor(_widen(inputs[0].handle), inputs[0].type.with_element_ty(tl.float32))
    result = original(reduction, (wide, *inputs[1:]))
    first, *rest = result if isinstance(result, list | tuple) else [result]
    narrow_type = first.type.with_element_ty(dtype) if first.type.is_block() else dtype
    return (tl.tensor(_narrow(first.handle.data, dtype), narrow_type), *rest)


def _typed_range(*bounds: Any, step: Any = None, **hints: Any) -> Iterator[Any]:
    bounds = bounds if len(bounds) > 1 else (0, *bounds)
    bounds = bounds if step is None else (*bounds, step)
    wide = any(
        interpreter.interpreter_semantic.to_tensor(x).dtype.int_bitwidth > 32 for x in bounds
    )
    dtype, storage = (tl.int64, np.int64) if wide else (tl.int32, np.int32)
    for index in range(*bounds):
        yield tl.tensor(Handle(np.array([index], storage), dtype), dtype)


def _visit_for(transformer: Any, loop: ast.For) -> Any:
    if isinstance(loop.iter, ast.Call) and ast.unparse(loop.iter.func) in ("range", "tl.range"):
        loop.iter.func = ast.Name("_typed_range", ast.Load())
    return transformer.generic_visit(loop)


def _annotated_integers(original: Any, executor: Any, args: Any, kwargs: Any) -> Any:
    """`stride: tl.int64` is 64 bits wide when compiled, however small its value."""

    def typed(name: str, value: Any) -> Any:
        dtype = _INTEGERS.get(str(executor.fn.__annotations__.get(name)).removeprefix("tl."))
        if dtype is None or type(value) is not int:
            return value
        return tl.tensor(Handle(np.array([value]).astype(str(dtype)), dtype), dtype)

    args, kwargs = original(executor, args, kwargs)
    args = [typed(name, value) for name, value in zip(executor.arg_names, args, strict=False)]
    return args, {name: typed(name, value) for name, value in kwargs.items()}


def _patch_tensor(original: Any, tensor: Any, scope: Any) -> None:
    original(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


def _patch_core(original: Any, language: Any, scope: Any) -> None:
    original(language, scope)
    to_ir = language.dtype.to_ir  # older ones do not know the fnuz formats
    scope.set_attr(
        language.dtype,
        "to_ir",
        lambda self, builder: self if self in NARROW else to_ir(self, builder),
    )


def _patch_language_once_per_launch() -> None:
    # Triton patches all of `tl` again at every call of a helper, which is most of its run time.
    patched: dict[int, Any] = {}

    def launch(original: Any, *args: Any, **kwargs: Any) -> Any:
        patched.clear()
        return original(*args, **kwargs)

    def patch(original: Any, function: Any) -> Any:
        module = id(function.__globals__)
        if module not in patched:
            patched[module] = original(function)
        return patched[module]

    around(interpreter.GridExecutor, "__call__", launch)
    around(interpreter, "_patch_lang", patch)


@functools.cache
def mend() -> None:
    for name in ("cast_impl", "create_fp_to_fp"):
        around(Builder, name, _cast)
    for name in ("binary_op", "unary_op", "ternary_op", "create_fma"):
        around(Builder, name, _arithmetic)
    around(Builder, "create_dot", _dot)
    around(interpreter.ReduceOps, "apply_impl", _reduce)
    around(interpreter.ScanOps, "apply_impl", _reduce)
    Builder.get_bf16 = lambda _, value: _narrow([value], tl.bfloat16)
    Builder.create_maxnumf = lambda builder, a, b: builder.binary_op(a, b, np.fmax)
    Builder.create_minnumf = lambda builder, a, b: builder.binary_op(a, b, np.fmin)
    builder = interpreter.interpreter_builder
    formats = (*builder.options.supported_fp8_dtypes, "fp8e4b8", "fp8e5b16")
    # The overflow checks feed assertions that the interpreter never evaluates.
    builder.options = dataclasses.replace(
        builder.options, supported_fp8_dtypes=formats, sanitize_overflow=False
    )

    interpreter._typed_range = _typed_range
    interpreter.ASTTransformer.visit_For = _visit_for
    around(interpreter.GridExecutor, "_init_args_hst", _annotated_integers)
    around(interpreter, "_patch_lang_tensor", _patch_tensor)
    around(interpreter, "_patch_lang_core", _patch_core)
    _patch_language_once_per_launch()
    # There is nothing to time on, so all configurations tie and the first is taken.
    around(Autotuner, "_bench", lambda *args, **kwargs: [0.0])

    # Helpers such as tl.max are already compiled-mode if Triton was imported before the switch.
    interpreted = functools.cache(interpreter.InterpretedFunction)
    triton.JITFunction.__call__ = lambda self, *args, **kwargs: interpreted(self.fn)(
        *args, **kwargs
    )
