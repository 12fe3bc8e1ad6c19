"""An MXFP4 GEMM for GPUs with no FP4 unit.

Operands are widened to bf16 and scaled, both exactly. The order of a sum is free, so the low and
the high nibbles go through a product each and are never interleaved. The activations are widened
once, ahead of the product; the weights in registers, as its left operand.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from kernelfuzz.kernels import _gemm, _narrow, _runtime

__all__ = ["mxfp4_gemm"]

_GROUP_BYTES = 16


# `_narrow.from_e2m1` and the scaling, for four bytes at once and two elements in each instruction.
_WIDEN_PTX = tl.constexpr(
    "{ .reg .b32 pair, big; mov.b32 big, 0x7E807E80;"
    + "".join(
        f"prmt.b32 pair, $4, 0, {select}; and.b32 ${out}, pair, {nibbles};"
        f"mul.lo.u32 ${out}, ${out}, {copies}; and.b32 ${out}, ${out}, 0x81C081C0;"
        f"mul.rn.bf16x2 ${out}, ${out}, big; mul.rn.bf16x2 ${out}, ${out}, ${5 + half};"
        for odd, (nibbles, copies) in enumerate((("0x000F000F", "0x1040"), ("0x00F000F0", "0x104")))
        for half, select in enumerate(("0x4140", "0x4342"))
        for out in [2 * odd + half]
    )
    + "}"
)


@triton.jit
def _widen(pairs: tl.tensor, exponents: tl.tensor, PTX: tl.constexpr) -> tl.tuple:
    """[R, 16·G] bytes and their [R, G] scales give the even and the odd elements."""
    scales = _narrow.from_e8m0(exponents)[:, :, None]
    scales = tl.reshape(tl.broadcast_to(scales, (pairs.shape[0], scales.shape[1], 16)), pairs.shape)
    if PTX:
        even, odd = tl.inline_asm_elementwise(
            _WIDEN_PTX,
            "=&r,=&r,=&r,=&r,r,r,r",
            [pairs, scales],
            (tl.bfloat16, tl.bfloat16),
            True,
            4,
        )
    else:
        even, odd = _narrow.from_e2m1(pairs & 15) * scales, _narrow.from_e2m1(pairs >> 4) * scales
    return even, odd


@triton.jit(do_not_specialize=["m", "stride_sm", "stride_sg"])
def _widen_kernel(
    wide_ptr: tl.tensor,
    a_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    m: tl.int32,
    groups: tl.tensor,
    stride_am: tl.tensor,
    stride_ak: tl.tensor,
    stride_sm: tl.int64,
    stride_sg: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    """Fills [M, 2, K/2], BLOCK groups at a time."""
    items = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    row, group = items // groups, items % groups
    offs_k = group * 16 + tl.arange(0, 16)[None, :]
    pairs = tl.load(a_ptr + row * stride_am + offs_k * stride_ak, row < m)
    even, odd = _widen(
        pairs, tl.load(scale_ptr + row * stride_sm + group * stride_sg, row < m), False
    )
    wide_ptrs = wide_ptr + row * groups * 32 + offs_k
    tl.store(wide_ptrs, even, row < m)
    tl.store(wide_ptrs + groups * 16, odd, row < m)


@triton.jit
def _scale_offsets(
    offs_n: tl.tensor, offs_g: tl.tensor, n: tl.tensor, strides: tl.tuple, SHUFFLED: tl.constexpr
) -> tl.tensor:
    """Shuffled, row r and group g lie at | r // 32 | g // 8 | g1 g0 | r3..r0 | g2 | r4 |."""
    g = offs_g.to(tl.int64)[None, :]
    if SHUFFLED:
        r = tl.minimum(offs_n, n - 1).to(tl.int64)[:, None]
        rows = r // 32 * 32 * strides[0] + r % 16 * 4 + r // 16 % 2
        offsets = rows + g // 8 * 256 + g % 4 * 64 + g // 4 % 2 * 2
    else:
        offsets = _gemm.row_starts(offs_n, n, strides[0]) + g * strides[1]
    return offsets


@triton.jit(do_not_specialize=["m", "steps_each"])
def _mxfp4_kernel(
    out_ptr: tl.tensor,
    wide_ptr: tl.tensor,
    b_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    m: tl.int32,
    n: tl.tensor,
    groups: tl.tensor,
    stride_bn: tl.tensor,
    stride_bk: tl.tensor,
    stride_sn: tl.tensor,
    stride_sg: tl.tensor,
    steps_each: tl.int32,
    SHUFFLED: tl.constexpr,
    PTX: tl.constexpr,
    WHOLE_TILES: tl.constexpr,
    BLOCK_SIZE_M: tl.constexpr,
    BLOCK_SIZE_N: tl.constexpr,
    BLOCK_SIZE_K: tl.constexpr,
    GROUP_SIZE_M: tl.constexpr,
) -> None:
    BYTES: tl.constexpr = BLOCK_SIZE_K // 2
    GROUPS: tl.constexpr = BLOCK_SIZE_K // 32
    top, left = _gemm.tile_corner(m, n, BLOCK_SIZE_M, BLOCK_SIZE_N, GROUP_SIZE_M)
    offs_m, offs_n = top + tl.arange(0, BLOCK_SIZE_M), left + tl.arange(0, BLOCK_SIZE_N)
    offs_k = tl.arange(0, BYTES)
    wide_ptrs = wide_ptr + _gemm.row_starts(offs_m, m, groups * 32) + offs_k[None, :]
    offs_b, step_b = _gemm.weight_offsets(offs_n, offs_k, n, (stride_bn, stride_bk), SHUFFLED)

    sums = tl.zeros((BLOCK_SIZE_N, BLOCK_SIZE_M), tl.float32)
    first = tl.program_id(1) * steps_each
    for step in range(first, tl.minimum(first + steps_each, tl.cdiv(groups, GROUPS))):
        start, offs_g = tl.cast(step, tl.int64) * BYTES, step * GROUPS + tl.arange(0, GROUPS)
        mask_k = offs_k[None, :] < (groups - step * GROUPS) * 16
        offs_scale = _scale_offsets(offs_n, offs_g, n, (stride_sn, stride_sg), SHUFFLED)
        b_even, b_odd = _widen(
            _gemm.load_tile(b_ptr + offs_b + start * step_b, mask_k, WHOLE_TILES),
            _gemm.load_tile(scale_ptr + offs_scale, offs_g[None, :] < groups, WHOLE_TILES),
            PTX,
        )
        a_even = _gemm.load_tile(wide_ptrs + start, mask_k, WHOLE_TILES)
        a_odd = _gemm.load_tile(wide_ptrs + groups * 16 + start, mask_k, WHOLE_TILES)
        sums = tl.dot(b_odd, tl.trans(a_odd), tl.dot(b_even, tl.trans(a_even), sums))
    _gemm.store_tile(out_ptr, sums, offs_m[None, :], offs_n[:, None], (m, n))


def mxfp4_gemm(
    a: torch.Tensor,
    b: torch.Tensor,
    a_scale: torch.Tensor,
    b_scale: torch.Tensor,
    out_dtype: torch.dtype,
    *,
    preshuffled: bool = False,
    split_k: int | None = None,
) -> torch.Tensor:
    """out = A · Bᵀ, summed in fp32 and rounded once. The even element is the low nibble.

    Args:
        a, b: [M, K/2] and [N, K/2] uint8: pairs of e2m1 values, with any strides.
        a_scale, b_scale: [M, K/32] and [N, K/32] uint8: e8m0 scales, up to 252.
        out_dtype: bfloat16, float16 or float32.
        preshuffled: b and b_scale lie as aiter's `shuffle_weight` and `shuffle_scale` leave them.
            N is a multiple of 16, and b_scale is padded to multiples of 32 rows and 8 columns.
        split_k: At most so many programs share each sum. By default the tuned table decides.
    """
    device, uint8 = a.device, [torch.uint8]
    _runtime.require("a", a, (None, None), uint8, device)
    (m, width), groups = a.shape, a.shape[1] // _GROUP_BYTES
    if width % _GROUP_BYTES:
        raise ValueError(f"a has {width} bytes in a row, but MXFP4 needs whole groups of 16")
    _runtime.require("b", b, (None, width), uint8, device)
    n = b.shape[0]
    _runtime.require("a_scale", a_scale, (m, groups), uint8, device)
    _runtime.require(
        "b_scale", b_scale, (None, None) if preshuffled else (n, groups), uint8, device
    )
    if preshuffled:
        rows, columns = b_scale.shape
        if n % 16 or rows % 32 or rows < n or columns != groups + -groups % 8:
            raise ValueError(f"{n} × {width} weights and {rows} × {columns} scales are no shuffle")
        b, b_scale = b.contiguous(), b_scale.contiguous()

    def launch(grid: tuple[int, int], out: torch.Tensor, **config: Any) -> None:
        wide = torch.empty(m, 2, width, dtype=torch.bfloat16, device=device)
        block = 4096 if _runtime.INTERPRETED else 64
        _widen_kernel[(_runtime.cdiv(m * groups, block),)](
            wide, a, a_scale, m, groups, *a.stride(), *a_scale.stride(), BLOCK=block
        )
        _mxfp4_kernel[grid](
            *(out, wide, b, b_scale, m, n, groups, *b.stride(), *b_scale.stride()),
            SHUFFLED=preshuffled,
            PTX=_runtime.capability(device) >= 90 and not _runtime.INTERPRETED,
            **config,
        )

    return _gemm.multiply(launch, a, (m, n, 2 * width), "mxfp4", out_dtype, split_k)
