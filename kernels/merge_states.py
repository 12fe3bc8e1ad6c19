"""Merges two attention states, such as those of a cached prefix and of the new tokens."""

import torch
import triton
import triton.language as tl

from kernelfuzz.kernels import _runtime
from kernelfuzz.kernels._heads import tile, tiling

__all__ = ["merge_states"]


@triton.jit
def _merge(
    a_ptr: tl.tensor,
    a_lse_ptr: tl.tensor,
    b_ptr: tl.tensor,
    b_lse_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    a_strides: tl.tuple,
    a_lse_strides: tl.tuple,
    b_strides: tl.tuple,
    b_lse_strides: tl.tuple,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, head, column = tile(SIZE, ROWS, COLUMNS)
    inside = (head < HEADS) & (column < SIZE)
    a_lse = tl.load(a_lse_ptr + token * a_lse_strides[0] + head * a_lse_strides[1], head < HEADS)
    b_lse = tl.load(b_lse_ptr + token * b_lse_strides[0] + head * b_lse_strides[1], head < HEADS)
    a = tl.load(a_ptr + token * a_strides[0] + head * a_strides[1] + column * a_strides[2], inside)
    b = tl.load(b_ptr + token * b_strides[0] + head * b_strides[1] + column * b_strides[2], inside)

    # Two empty states would give -inf minus -inf. With 0 for their top, both weights are 0.
    top = tl.maximum(a_lse, b_lse)
    shift = tl.where(top == -float("inf"), 0.0, top)
    a_weight, b_weight = tl.exp(a_lse - shift), tl.exp(b_lse - shift)
    total = tl.maximum(a_weight + b_weight, 1.0)
    out = a_weight / total * a.to(tl.float32) + b_weight / total * b.to(tl.float32)

    row = token * HEADS + head
    tl.store(out_ptr + row * SIZE + column, out, inside)
    # Where a head spans several tiles, each of them stores the same lse.
    tl.store(lse_ptr + row, top + tl.log(total), head < HEADS)


def merge_states(
    a: torch.Tensor, a_lse: torch.Tensor, b: torch.Tensor, b_lse: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The attention over two disjoint sets of keys, from that over each.

    Returns (out, lse), both packed. An empty state is (0, -inf), and two of them give another.

    Args:
        a, b: [T, H, D] bfloat16 or float16, with any strides.
        a_lse, b_lse: [T, H] float32, with any strides: the natural logarithm of each softmax's
            denominator.
    """
    _runtime.require("a", a, (None, None, None), [torch.bfloat16, torch.float16], a.device)
    _runtime.require("b", b, a.shape, [a.dtype], a.device)
    _runtime.require("a_lse", a_lse, a.shape[:2], [torch.float32], a.device)
    _runtime.require("b_lse", b_lse, a.shape[:2], [torch.float32], a.device)
    if not a.shape[2]:
        raise ValueError("a head needs at least one element")
    out, lse = a.new_empty(a.shape), a_lse.new_empty(a_lse.shape)
    if a.numel():
        states = (a, a_lse, b, b_lse)
        grid, constants = tiling(*a.shape)
        with _runtime.launching_on(a.device):
            _merge[grid](*states, out, lse, *(one.stride() for one in states), **constants)
    return out, lse
