"""Patches Triton's interpreter where it differs from compiled code, for as long as it is asked to.

Besides its faults in bf16 and FP8, it counts loops in Python integers, and ignores the annotated
width of an integer argument. Everything patched here is private to Triton.
"""

import ast
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.runtime import interpreter

from kernelfuzz.kernels._interpreter_floats import Handle, patch_floats
from kernelfuzz.kernels._interpreter_hooks import Setter, around

_INTEGERS = {str(dtype): dtype for dtype in (tl.int32, tl.int64, tl.uint32, tl.uint64)}
# Triton's cache of rewritten functions is not shared, as helpers such as tl.max are in both.
_REWRITTEN: dict[Callable[..., Any], Callable[..., Any]] = {}
_interpreted = functools.cache(interpreter.InterpretedFunction)


@contextlib.contextmanager
def patched() -> Iterator[None]:
    """Inside, every kernel runs in the patched interpreter. Afterwards, Triton is as it was."""
    scope = interpreter._LangPatchScope()
    try:
        patch(scope.set_attr)
        yield
    finally:
        scope.restore()


def patch(put: Setter = setattr) -> None:
    """By default for the life of the process, which must then be one of our own."""
    if interpreter.InterpretedFunction.rewritten_fn is _REWRITTEN:
        return  # it is patched already
    put(interpreter.InterpretedFunction, "rewritten_fn", _REWRITTEN)
    patch_floats(put)
    # The overflow checks feed assertions that the interpreter never evaluates.
    builder = interpreter.interpreter_builder
    put(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))

    put(interpreter, "_typed_range", _typed_range)
    put(interpreter.ASTTransformer, "visit_For", _visit_for)
    around(interpreter.GridExecutor, "_init_args_hst", _annotated_integers, put)
    around(interpreter, "_patch_lang_tensor", _patch_tensor, put)
    _patch_language_once_per_launch(put)

    # Without TRITON_INTERPRET, triton.jit has made our kernels and its helpers for the compiler.
    put(triton.JITFunction, "run", _launch)
    put(triton.JITFunction, "__call__", _call)


def _launch(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    options = {"do_not_specialize": tuple(kernel.do_not_specialize)}
    return _interpreted(kernel.fn, **options).run(*args, **kwargs)


def _call(helper: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _interpreted(helper.fn)(*args, **kwargs)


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


def _patch_language_once_per_launch(put: Setter) -> None:
    """Triton patches `tl` again at every call of a helper, which is most of its run time.

    It never undoes those patches either, and then no kernel in the process compiles.
    """
    sees_everything = SimpleNamespace(__globals__={"tl": tl, "core": tl.core})
    scopes: list[Any] = []

    def patch_language(original: Any, function: Any) -> Any:
        if not scopes:
            scopes.append(original(sees_everything))
        return SimpleNamespace(restore=lambda: scopes.pop().restore())  # a launch ends with this

    around(interpreter, "_patch_lang", patch_language, put)
