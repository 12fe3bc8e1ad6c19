"""RMSNorm, alone or fused with the addition of a residual."""

import torch
import triton
import triton.language as tl

from kernelfuzz.kernels import _runtime

__all__ = ["rms_norm"]

_LONGEST = 8192  # elements of a tile; a longer row is read twice


@triton.jit
def _sum(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    x_step: int,
    residual_step: int,
    column: tl.tensor,
    SIZE: tl.constexpr,
) -> tl.tensor:
    total = tl.load(x_ptr + column * x_step, column < SIZE, 0.0).to(tl.float32)
    if residual_ptr is not None:
        total += tl.load(residual_ptr + column * residual_step, column < SIZE, 0.0).to(tl.float32)
    return total


@triton.jit
def _rms_norm(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    x_strides: tl.tuple,
    residual_strides: tl.tuple,
    eps: float,
    weight_offset: float,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS).to(tl.int64)
    x_ptr += token * x_strides[0]
    if residual_ptr is not None:
        residual_ptr += token * residual_strides[0]

    squares = tl.zeros((COLUMNS,), tl.float32)
    for start in range(0, SIZE, COLUMNS):
        total = _sum(x_ptr, residual_ptr, x_strides[1], residual_strides[1], start + columns, SIZE)
        squares += total * total
    factor = tl.rsqrt(tl.sum(squares) / SIZE + eps)

    for start in range(0, SIZE, COLUMNS):
        column = start + columns
        total = _sum(x_ptr, residual_ptr, x_strides[1], residual_strides[1], column, SIZE)
        out = total * factor
        if weight_ptr is not None:
            out *= tl.load(weight_ptr + column, column < SIZE).to(tl.float32) + weight_offset
        tl.store(out_ptr + token * SIZE + column, out, column < SIZE)
        if residual_ptr is not None:
            tl.store(residual_ptr + column * residual_strides[1], total, column < SIZE)


def rms_norm(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    eps: float,
    *,
    residual: torch.Tensor | None = None,
    weight_offset: float = 0.0,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """s / √(mean(s²) + eps) · (weight + weight_offset), packed, where s = x + residual.

    It works in fp32 and rounds once. With a residual it returns (out, residual).

    Args:
        x: [T, D] bfloat16 or float16, with any strides.
        weight: [D] of the same dtype, or None for no factor at all.
        residual: Like x. It is replaced by s.
        weight_offset: 1 for Gemma.
    """
    _runtime.require("x", x, (None, None), [torch.bfloat16, torch.float16], x.device)
    _runtime.require("weight", weight, x.shape[1:], [x.dtype], x.device)
    _runtime.require("residual", residual, x.shape, [x.dtype], x.device)
    if weight is None and weight_offset:
        raise ValueError("weight_offset needs a weight")
    out, columns = x.new_empty(x.shape), min(_runtime.power_of_2(x.shape[1]), _LONGEST)
    if x.numel():
        with _runtime.launching_on(x.device):
            _rms_norm[(len(x),)](
                *(x, residual, _runtime.packed(weight), out),
                *(x.stride(), (x if residual is None else residual).stride()),
                *(float(eps), float(weight_offset)),
                SIZE=x.shape[1],
                COLUMNS=columns,
                num_warps=min(max(columns // 256, 1), 16),
            )
    return out if residual is None else (out, residual)
