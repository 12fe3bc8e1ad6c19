"""Inline PTX for the interpreter: straight runs of float32 arithmetic, moves and conversions.

A register is an array of its bits, with one element for each lane. Approximate instructions give
the correctly rounded result.
"""

import re
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from kernelfuzz._engine.execute.interpreter_libdevice import FLOAT32_FUNCTIONS
from kernelfuzz._engine.execute.interpreter_rounding import Array, flushed, to_float32
from kernelfuzz.kernels._interpreter_floats import Handle, narrow

_SHARED = ("add", "sub", "mul", "div", "fma", "rcp", "sqrt", "rsqrt", "sin", "cos", "tanh", "abs")
_ARITHMETIC = {name: FLOAT32_FUNCTIONS[name] for name in _SHARED} | {
    "ex2": np.exp2,
    "lg2": np.log2,
    "neg": np.negative,
    "max": np.fmax,
    "min": np.fmin,
}
_MODES = {"rn": "rn", "rz": "rz", "rm": "rd", "rp": "ru", "approx": "rn", "full": "rn"}
_ON_FLOATS = re.compile(rf"({'|'.join(_ARITHMETIC)})(?:\.({'|'.join(_MODES)}))?(\.ftz)?\.f32")
# Declarations, and what orders threads or kernels: here they run one after another anyway.
_WITHOUT_EFFECT = re.compile(r"\.reg|(griddepcontrol|membar|fence|bar)\..*")


def _floats(bits: Array) -> Array:
    return bits.astype(np.uint32).view(np.float32)


def _pair(dtype: Any) -> Any:
    def convert(high: Array, low: Array) -> Any:
        upper, lower = (_bits(narrow(_floats(x), dtype).data) for x in (high, low))
        return upper << dtype.primitive_bitwidth | lower

    return convert


_MOVES = {
    **{f"mov.{kind}": lambda bits: bits for kind in ("b16", "b32", "u32", "s32", "f32", "b64")},
    "cvt.u32.u16": lambda bits: bits & 0xFFFF,
    "cvt.rn.f16.f32": lambda bits: _floats(bits).astype(np.float16),
    "cvt.rn.bf16.f32": lambda bits: narrow(_floats(bits), tl.bfloat16).data,
    "cvt.rn.bf16x2.f32": _pair(tl.bfloat16),
    "cvt.rn.satfinite.e4m3x2.f32": _pair(tl.float8e4nv),
    "cvt.rn.satfinite.e5m2x2.f32": _pair(tl.float8e5),
}


def run(
    builder: Any, asm: str, constraints: str, args: Any, types: Any, pure: bool, pack: int
) -> Any:
    kinds = [kind.strip() for kind in constraints.split(",")]
    if pack != 1 or any(kind.isdigit() for kind in kinds):
        raise NotImplementedError("the interpreter lacks inline asm with packed or tied operands")
    registers = {f"${len(types) + number}": _bits(arg.data) for number, arg in enumerate(args)}
    for statement in re.sub(r"//.*", "", asm).split(";"):
        if statement := statement.strip("{} \t\n"):
            with np.errstate(all="ignore"):
                _execute(statement, registers)

    def result(number: int) -> Any:
        dtype = types[number].scalar
        storage = interpreter._get_np_dtype(dtype)
        bits = registers.get(f"${number}", np.zeros(1))  # a barrier has an output only for form
        bits = np.broadcast_to(bits, args[0].data.shape if args else (1,))
        return Handle(bits.astype(f"u{storage.itemsize}").view(storage), dtype)

    return SimpleNamespace(get_result=result)


def _execute(statement: str, registers: dict[str, Array]) -> None:
    instruction, *operands = re.split(r"[\s,]+", statement)
    if _WITHOUT_EFFECT.fullmatch(instruction):
        return
    sources = [_read(operand, registers) for operand in operands[1:]]
    arithmetic = _ON_FLOATS.fullmatch(instruction)
    known = arithmetic or instruction in _MOVES
    if not known or "{" in statement or any(source is None for source in sources):
        raise NotImplementedError(f"the interpreter lacks the inline asm {statement!r}")
    if arithmetic:
        name, mode, ftz = arithmetic.groups()
        flush = flushed if ftz else np.asarray
        exact = _ARITHMETIC[name](*(flush(_floats(x)).astype(np.float64) for x in sources))
        value = flush(to_float32(exact, _MODES[mode or "rn"]))
    else:
        value = _MOVES[instruction](*sources)
    registers[operands[0]] = _bits(value)


def _read(operand: str, registers: dict[str, Array]) -> Any:
    if re.fullmatch(r"0[fFx][0-9a-fA-F]+", operand):
        return np.array([int(operand[2:], 16)], np.uint64)
    if re.fullmatch(r"-?\d+\.\d*", operand):
        return _bits(np.array([float(operand)], np.float32))
    if re.fullmatch(r"0|[1-9]\d*", operand):
        return np.array([int(operand)], np.uint64)
    return registers.get(operand)


def _bits(values: Array) -> Array:
    return values.view(f"u{values.itemsize}").astype(np.uint64)
