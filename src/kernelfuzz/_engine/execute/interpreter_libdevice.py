"""libdevice for the interpreter. Triton picks a symbol by the arguments' types, and this runs it.

Each function is computed in float64 and rounded once. That is exact where a GPU is, and otherwise
closer to the truth than a GPU, which may be off by a few units in the last place.
"""

import functools
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from triton.runtime import interpreter

from kernelfuzz._engine.execute.interpreter_rounding import (
    TO_WHOLE,
    Array,
    flushed,
    sum_to_odd,
    to_float32,
    to_integer,
)

Function = Callable[..., Any]


def _from_torch(function: Function) -> Function:
    return lambda x: function(torch.from_numpy(np.array(x))).numpy()


def _round(x: Array) -> Any:
    """Ties go away from zero."""
    return np.trunc(x) + np.copysign(abs(x - np.trunc(x)) >= 0.5, x)


def _sinpi(x: Array) -> Any:
    whole = np.rint(x)
    return np.sin(np.pi * (x - whole)) * np.where(whole % 2, -1, 1)


def _fast_divide(x: Array, y: Array) -> Any:
    """It multiplies by a reciprocal, which is 0 for the largest divisors."""
    return np.where(abs(y) > 2.0**126, x * np.copysign(0, y), x / y)


def _on_bits(count: Callable[[int, int], int]) -> Function:
    """`count` gets the bits as an unsigned number, and how many there are."""

    def function(x: Array) -> Any:
        return np.vectorize(count, otypes=[object])(x.view(f"u{x.itemsize}"), 8 * x.itemsize)

    return function


def _high_half(x: Array, y: Array) -> Any:
    return x.astype(object) * y.astype(object) >> 8 * x.itemsize


_NUMPY = (
    *("ceil", "floor", "trunc", "rint", "fabs", "abs", "copysign", "signbit", "fmod", "ldexp"),
    *("sqrt", "cbrt", "hypot", "pow", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "isnan", "isinf", "isfinite"),
)
_TORCH = ("erf", "erfc", "erfcx", "erfinv")
FUNCTIONS: dict[str, Function] = {
    **{name: getattr(np, name) for name in _NUMPY},
    **{name: _from_torch(getattr(torch.special, name)) for name in _TORCH},
    "normcdf": _from_torch(torch.special.ndtr),
    "normcdfinv": _from_torch(torch.special.ndtri),
    "lgamma": _from_torch(torch.lgamma),
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "rcp": np.reciprocal,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "rcbrt": lambda x: 1 / np.cbrt(x),
    "rhypot": lambda x, y: 1 / np.hypot(x, y),
    "exp10": lambda x: 10.0**x,
    "sinpi": _sinpi,
    "cospi": lambda x: _sinpi(0.5 - abs(x) % 2),
    "powi": np.pow,
    "scalbn": np.ldexp,
    "fdim": lambda x, y: np.where(x <= y, 0, x - y),
    "saturate": lambda x: np.fmin(np.fmax(x, 0), 1),
    "round": _round,
    "nearbyint": np.rint,
    "finite": np.isfinite,
    "fast_fdivide": _fast_divide,
    "fast_pow": lambda x, y: np.exp2(y * np.log2(x)),
    "clz": _on_bits(lambda bits, width: width - bits.bit_length()),
    "ffs": _on_bits(lambda bits, width: (bits & -bits).bit_length()),
    "popc": _on_bits(lambda bits, width: bits.bit_count()),
    "mulhi": _high_half,
    "mul64hi": _high_half,
}
FUNCTIONS |= {
    f"fast_{name}": FUNCTIONS[name]
    for name in ("sin", "cos", "tan", "tanh", "exp", "exp10", "log", "log2", "log10")
}
# A product of two float32 values is exact in float64, but a sum need not be.
FLOAT32_FUNCTIONS: dict[str, Function] = FUNCTIONS | {
    "add": sum_to_odd,
    "sub": lambda x, y: sum_to_odd(x, -y),
    "fma": lambda x, y, z: sum_to_odd(x * y, z),
}
# Triton has these compiled to single instructions that flush float32's subnormals.
_FLUSHING = re.compile(
    r"fast_.*|ceil|floor|trunc|rint|exp2|r?sqrt|rcp|add|sub|mul|div|fma|fabs|float2.*"
)
_SYMBOL = re.compile(r"__(?:nv|ocml|triton_hip)_(\w+?)(?:_(r[nzdu]))?(?:_f\d\d)?")
_CONVERSION = re.compile(r"(float|double|u?int|u?ll)2(float|double|u?int|u?ll)")


def call(builder: Any, library: str, path: str, symbol: str, args: Any, to: Any, pure: bool) -> Any:
    dtype = interpreter._get_np_dtype(to.scalar)
    with np.errstate(all="ignore"):
        result = _evaluate(symbol, [arg.data for arg in args], dtype)
    if result is None:
        raise NotImplementedError(f"the interpreter lacks libdevice's {symbol}")
    return interpreter.TensorHandle(result, to.scalar)


def _evaluate(symbol: str, args: list[Array], dtype: np.dtype[Any]) -> Array | None:
    name, mode = _parse(symbol)
    if "_as_" in name:
        return args[0].view(dtype)
    if name == "nextafter":
        return np.asarray(np.nextafter(*args))
    flush = flushed if _FLUSHING.fullmatch(name) else np.asarray
    single = args[0].dtype == np.float32
    if _CONVERSION.fullmatch(name) and dtype.kind != "f":
        meant = np.dtype(f"u{dtype.itemsize}") if "2u" in name else dtype  # Triton has all signed
        return to_integer(TO_WHOLE[mode](flush(args[0])), meant).view(dtype)
    if _CONVERSION.fullmatch(name) and (args[0].itemsize == 4 or args[0].dtype.kind == "f"):
        exact = args[0].astype(np.float64)
        return exact if dtype == np.float64 else to_float32(exact, mode)
    function = (FLOAT32_FUNCTIONS if single else FUNCTIONS).get(name)
    if function is None or (mode != "rn" and not single):
        return None
    exact = function(*(flush(x).astype(np.float64) if x.dtype.kind == "f" else x for x in args))
    if dtype == np.float32:
        return flush(to_float32(exact, mode))
    if dtype.kind != "f" and exact.dtype.kind == "f":
        return to_integer(exact, dtype)
    return np.asarray(exact).astype(dtype)


@functools.cache
def _parse(symbol: str) -> tuple[str, str]:
    """The function and the rounding. Letters at either end name the types: fadd, expf, llrint."""
    found = _SYMBOL.fullmatch(symbol)
    if found is None:
        return symbol, "rn"
    name, mode = found[1], found[2] or "rn"
    shorter = (re.sub(r"(f|d|ll)$", "", name), re.sub(r"^(f|d|u|ll)|f$", "", name))
    known = (*FLOAT32_FUNCTIONS, "nextafter")
    return next((each for each in (name, *shorter) if each in known), name), mode
