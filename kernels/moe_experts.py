"""The experts of a mixture: two grouped GEMMs around a gated activation, and a weighted sum."""

from typing import Any

import torch
import triton
import triton.language as tl

from kernelfuzz.kernels import _gemm, _narrow, _runtime
from kernelfuzz.kernels.moe_align import moe_align
from kernelfuzz.kernels.quantize import quantize

__all__ = ["moe_experts"]

_ACTIVATIONS = ("silu", "gelu", "gelu_tanh")
_SUMMED_AT_ONCE = 1024


@triton.jit
def _activated(gate: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        share = tl.sigmoid(gate)
    elif ACTIVATION == "gelu":
        share = 0.5 + 0.5 * tl.erf(gate * 0.7071067811865476)
    else:  # (1 + tanh(z)) / 2 is sigmoid(2z)
        share = tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))
    return gate * share


@triton.jit
def _accumulated(
    sums: tl.tensor, a: tl.tensor, w: tl.tensor, scales: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    if scales is None:
        sums = tl.dot(a, tl.trans(w), sums)
    else:
        sums += tl.dot(_narrow.from_fp8(a, FORMAT), tl.trans(_narrow.from_fp8(w, FORMAT))) * scales
    return sums


@triton.jit(do_not_specialize=["pairs", "pairs_per_row", "blocks"])
def _grouped_gemm(
    out_ptr: tl.tensor,
    a_ptr: tl.tensor,
    w_ptr: tl.tensor,
    a_scale_ptr: tl.tensor,
    w_scale_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    order_ptr: tl.tensor,
    block_experts_ptr: tl.tensor,
    total_ptr: tl.tensor,
    a_strides: tl.tuple,
    w_strides: tl.tuple,
    pairs: tl.int32,
    pairs_per_row: tl.int32,
    blocks: tl.int32,
    n: tl.tensor,
    k: tl.tensor,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
    FORMAT: tl.constexpr,
    WHOLE_TILES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """A row of `out` for each pair of token and slot. With an activation, w has 2n rows."""
    top, left = _gemm.tile_corner(blocks * ROWS, n, ROWS, COLUMNS, 8)
    if top >= tl.load(total_ptr):
        return
    pair = tl.load(order_ptr + top + tl.arange(0, ROWS))
    expert = tl.load(block_experts_ptr + top // ROWS).to(tl.int64)
    live, columns, lanes = pair < pairs, left + tl.arange(0, COLUMNS), tl.arange(0, DEPTH)
    # Padding repeats the block's first row, which has been written. 64-bit division is slow.
    row = (tl.where(live, pair, tl.load(order_ptr + top)) // pairs_per_row).to(tl.int64)
    a_ptrs = a_ptr + row[:, None] * a_strides[0] + lanes.to(tl.int64) * a_strides[1]
    w_ptrs = w_ptr + expert * w_strides[0] + lanes.to(tl.int64) * w_strides[2]
    w_ptrs = w_ptrs[None, :] + _gemm.row_starts(columns, n, w_strides[1])
    if BLOCK is not None:  # the scales are packed
        k_blocks, n_blocks = k // BLOCK[1], n // BLOCK[0]
        w_scale_ptr += expert * n_blocks * k_blocks * (1 if ACTIVATION is None else 2)

    sums, up = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, k, DEPTH):
        inside, far = lanes[None, :] < k - start, tl.cast(start, tl.int64)
        a = _gemm.load_tile(a_ptrs + far * a_strides[1], inside, WHOLE_TILES)
        for half in tl.static_range(1 if ACTIVATION is None else 2):
            first_row = tl.cast(half * n, tl.int64)
            ptrs = w_ptrs + (first_row * w_strides[1] + far * w_strides[2])
            w, scales = _gemm.load_tile(ptrs, inside, WHOLE_TILES), None
            if BLOCK is not None:
                ptr = w_scale_ptr + half * n_blocks * k_blocks + start // BLOCK[1]
                scales = _gemm.block_scales(ptr, left, n, k_blocks, BLOCK[0], COLUMNS)
                scales *= tl.load(a_scale_ptr + row * k_blocks + start // BLOCK[1])[:, None]
            if half == 0:
                sums = _accumulated(sums, a, w, scales, FORMAT)
            else:
                up = _accumulated(up, a, w, scales, FORMAT)

    if weights_ptr is not None:
        weight = tl.load(weights_ptr + pair, live, 0.0)[:, None]
        sums, up = sums * weight, up * weight
    if ACTIVATION is not None:
        sums = _activated(sums, ACTIVATION) * up
    out_ptrs = out_ptr + pair.to(tl.int64)[:, None] * n + columns
    tl.store(out_ptrs, sums, live[:, None] & (columns < n))


@triton.jit
def _sum_slots(
    out_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    map_ptr: tl.tensor,
    width: tl.tensor,
    SLOTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Nothing has written the rows of absent experts, so those are not read."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    for slot in tl.static_range(SLOTS):
        expert = tl.load(ids_ptr + token * SLOTS + slot)
        if map_ptr is not None:
            expert = tl.load(map_ptr + expert, expert >= 0, -1)
        ptrs = parts_ptr + (token * SLOTS + slot) * width + columns
        total += tl.load(ptrs, (columns < width) & (expert >= 0), 0.0).to(tl.float32)
    tl.store(out_ptr + token * width + columns, total, columns < width)


def _tiling(pairs_each: float, block: Any, gated: bool, device: torch.device) -> dict[str, int]:
    """Both products get the same ROWS, since they share one alignment."""
    roomy = _runtime.capability(device) // 10 in (9, 10)
    most = 128 if roomy and not block else 64
    rows = 16 if pairs_each <= 8 else 32 if pairs_each <= 16 else 64 if pairs_each <= 128 else most
    columns = 64 if rows <= 32 or not roomy else 128 if rows == 64 and not block else 256
    depth = _gemm.depth_within(block) if block else 128 if roomy and rows <= 32 else 64
    launch = {
        "num_warps": 8 if columns == 256 else 4,
        "num_stages": 3 + (rows < 64) if roomy else 2,
    }
    return {"ROWS": rows, "COLUMNS": columns // (1 + gated), "DEPTH": depth, **launch}


def _check_scales(w: torch.Tensor, name: str, scale: Any, block: Any) -> None:
    if (scale is None) != (block is None):
        raise ValueError("w1_scale, w2_scale and block go together")
    if block is not None:
        _gemm.depth_within(block)
        (experts, n, k), (bn, bk) = w.shape, block
        if n // (2 if name == "w1_scale" else 1) % bn or k % bk:
            raise ValueError(f"D and I need whole blocks of {block}")
        _runtime.require(name, scale, (experts, n // bn, k // bk), [torch.float32], w.device)


def moe_experts(
    x: torch.Tensor,
    w1: torch.Tensor,
    w2: torch.Tensor,
    weights: torch.Tensor,
    ids: torch.Tensor,
    *,
    activation: str = "silu",
    expert_map: torch.Tensor | None = None,
    weight_on_input: bool = False,
    w1_scale: torch.Tensor | None = None,
    w2_scale: torch.Tensor | None = None,
    block: tuple[int, int] | None = None,
) -> torch.Tensor:
    """out[t] = Σ_j weights[t, j] · w2[e] · (activation(gate) · up), where e is ids[t, j] and
    gate and up are the halves of w1[e] · x[t].

    Args:
        x: [T, D] bfloat16 or float16. Every tensor may have any strides.
        w1, w2: [E, 2I, D] and [E, D, I], of the same dtype, or float8_e4m3fn with scales.
        weights, ids: [T, k] float32 and int32. An id of -1 adds nothing.
        activation: "silu", "gelu" or "gelu_tanh".
        expert_map: int32: the place in w1 and w2 of each expert, or -1 if it adds nothing.
        weight_on_input: The weight multiplies x instead.
        w1_scale, w2_scale: float32, one for each block. Both products' inputs are then quantised
            to FP8 in groups of bk.
        block: (bn, bk). Both divide D and I, and bk is a multiple of 32.
    """
    device = x.device
    _runtime.require("x", x, (None, None), (torch.bfloat16, torch.float16), device)
    (tokens, width), stored = x.shape, [_narrow.FP8[0] if block else x.dtype]
    _runtime.require("w2", w2, (None, width, None), stored, device)
    experts, _, inner = w2.shape
    _runtime.require("w1", w1, (experts, 2 * inner, width), stored, device)
    _runtime.require("ids", ids, (tokens, None), [torch.int32], device)
    _runtime.require("weights", weights, ids.shape, [torch.float32], device)
    _runtime.require("expert_map", expert_map, (None,), [torch.int32], device)
    _check_scales(w1, "w1_scale", w1_scale, block)
    _check_scales(w2, "w2_scale", w2_scale, block)
    if activation not in _ACTIVATIONS:
        raise ValueError(f"activation is {activation!r}, but should be one of {_ACTIVATIONS}")
    if not ids.numel() or not w1.numel():
        return x.new_zeros(x.shape)

    ids, weights, expert_map = ids.contiguous(), weights.contiguous(), _runtime.packed(expert_map)
    pairs, routed = ids.numel(), experts if expert_map is None else len(expert_map)
    name = _narrow.format_of(w1.dtype, device) if block else "native"
    rows = _tiling(pairs / routed, block, False, device)["ROWS"]
    aligned = moe_align(ids, rows, routed, expert_map=expert_map)

    def product(a: torch.Tensor, w: torch.Tensor, w_scale: Any, gated: bool) -> torch.Tensor:
        # The rows of absent experts stay unwritten, and the quantiser would read them.
        allocate = x.new_zeros if block and gated else x.new_empty
        out, blocks = allocate(pairs, inner if gated else width), len(aligned[1])
        a, a_scale = quantize(a, block[1], w.dtype) if block else (a, None)
        tile = _tiling(pairs / routed, block, gated, device)
        _grouped_gemm[(blocks * _runtime.cdiv(out.shape[1], tile["COLUMNS"]),)](
            *(out, _narrow.passed(a, name), _narrow.passed(w, name)),
            *(a_scale, _runtime.packed(w_scale)),
            *(weights if gated == weight_on_input else None, *aligned, a.stride(), w.stride()),
            *(pairs, pairs // len(a), blocks, out.shape[1], a.shape[1]),
            ACTIVATION=activation if gated else None,
            BLOCK=block and tuple(block),
            FORMAT=name,
            WHOLE_TILES=a.shape[1] % tile["DEPTH"] == 0,
            **tile,
        )
        return out

    with _runtime.launching_on(device):
        parts = product(product(x, w1, w1_scale, gated=True), w2, w2_scale, gated=False)
        out, grid = x.new_empty(x.shape), (tokens, _runtime.cdiv(width, _SUMMED_AT_ONCE))
        _sum_slots[grid](out, parts, ids, expert_map, width, ids.shape[1], _SUMMED_AT_ONCE)
    return out
