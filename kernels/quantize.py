"""Quantises activations to FP8 or int8, with a scale for each group, each token or the tensor."""

import torch
import triton
import triton.language as tl

from kernelfuzz.kernels import _narrow, _runtime
from kernelfuzz.kernels._narrow import to_fp8

__all__ = ["quantize"]

_Q_MAX = {torch.float8_e4m3fn: 448.0, torch.float8_e4m3fnuz: 224.0, torch.int8: 127.0}
_TILE, _LONGEST = 2048, 8192  # elements: of several groups, and of one


@triton.jit
def _quantize(
    x_ptr: tl.tensor,
    q_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    peak_ptr: tl.tensor,
    x_strides: tl.tuple,
    groups: int,
    ceiling: float,
    SCALES: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    Q_MAX: tl.constexpr,
    FORMAT: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program has ROWS groups of a token. A group that is wider than a tile is read twice."""
    token = tl.program_id(0).to(tl.int64)
    group = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    x_ptr += token * x_strides[0]

    if SCALES == "given":
        scale = tl.load(scales_ptr)
    else:
        if SCALES == "one":
            peak = tl.load(peak_ptr).to(tl.float32)
        else:
            peak = tl.zeros((ROWS, 1), tl.float32)
            for start in range(0, SIZE, COLUMNS):
                inside = (group < groups) & (start + columns < SIZE)
                x = tl.load(x_ptr + (group * SIZE + start + columns) * x_strides[1], inside, 0.0)
                peak = tl.maximum(peak, tl.max(tl.abs(x.to(tl.float32)), 1, keep_dims=True))
        scale = tl.maximum(tl.div_rn(tl.minimum(peak, ceiling), Q_MAX), 1e-10)
        if POWER_OF_TWO:  # any fraction carries into the exponent
            word = (scale.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000
            scale = word.to(tl.float32, bitcast=True)

    inverse = 1.0 / scale
    for start in range(0, SIZE, COLUMNS):
        inside = (group < groups) & (start + columns < SIZE)
        x = tl.load(x_ptr + (group * SIZE + start + columns) * x_strides[1], inside, 0.0)
        q = tl.clamp(x.to(tl.float32) * inverse, -Q_MAX, Q_MAX)
        if FORMAT == "int8":  # noqa: SIM108
            # Beside 1.5·2^23 fp32 keeps no fraction. The sum's low byte is the code too, but
            # ptxas turns a store of that byte to shared memory into a saturating conversion.
            codes = (q + 12582912.0 - 12582912.0).to(tl.int8)
        else:
            codes = to_fp8(q, FORMAT)
        tl.store(q_ptr + (token * groups + group) * SIZE + start + columns, codes, inside)

    if SCALES == "one":
        tl.store(scales_ptr, scale, token == 0)
    elif SCALES == "each":
        tl.store(scales_ptr + token * groups + group, scale, group < groups)


def quantize(
    x: torch.Tensor,
    group: int | None,
    dtype: torch.dtype,
    *,
    scale: torch.Tensor | None = None,
    ceiling: float | None = None,
    power_of_two: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns (q, scales), both packed, such that x is about q times its group's scale.

    A scale is the group's largest magnitude over 448, 224 or 127, and at least 1e-10.

    Args:
        x: [T, D] bfloat16 or float16, with any strides.
        group: The columns that share a scale, which gives [T, D / group] scales. None gives [1, 1].
        dtype: float8_e4m3fn, float8_e4m3fnuz or int8.
        scale: [1, 1] float32, to use as it is. It needs group=None.
        ceiling: Larger magnitudes count as this, and so saturate.
        power_of_two: Round each scale up to a power of two.
    """
    device = x.device
    _runtime.require("x", x, (None, None), [torch.bfloat16, torch.float16], device)
    _runtime.require("scale", scale, (1, 1), [torch.float32], device)
    tokens, width = x.shape
    size = width if group is None else group
    if dtype not in _Q_MAX:
        raise ValueError(f"dtype is {dtype}, but should be {' or '.join(map(str, _Q_MAX))}")
    if size < 1 or width % size:
        raise ValueError(f"group is {group}, but should divide the {width} columns of x")
    if scale is not None and (group or ceiling is not None or power_of_two):
        raise ValueError("a given scale goes with group=None, and with no other option")
    q, groups = x.new_empty(x.shape, dtype=dtype), width // size
    shape = (tokens, groups) if group else (1, 1)
    scales = x.new_empty(shape, dtype=torch.float32) if scale is None else scale
    if not x.numel():
        return q, scales if group or scale is not None else scales.fill_(1)

    mode = "each" if group else "one" if scale is None else "given"
    peak = torch.linalg.vector_norm(x, torch.inf) if mode == "one" else None
    format_name = _narrow.format_of(dtype, device)
    columns = min(_runtime.power_of_2(size), _LONGEST)
    rows = min(_runtime.power_of_2(groups), max(_TILE // columns, 1))
    with _runtime.launching_on(device):
        _quantize[tokens, _runtime.cdiv(groups, rows)](
            *(x, _narrow.passed(q, format_name), scales, peak),
            *(x.stride(), groups, 2.0**127 if ceiling is None else float(ceiling)),
            SCALES=mode,
            POWER_OF_TWO=power_of_two,
            Q_MAX=_Q_MAX[dtype],
            FORMAT="int8" if dtype == torch.int8 else format_name,
            SIZE=size,
            ROWS=rows,
            COLUMNS=columns,
            num_warps=min(max(rows * columns // 512, 1), 8),
        )
    return q, scales
