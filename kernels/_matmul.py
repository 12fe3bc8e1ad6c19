"""The kernel of `gemm`, `w8a8_gemm` and `block_gemm`, which differ only in their scales."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from kernelfuzz.kernels import _gemm, _narrow, _runtime


@triton.jit(
    do_not_specialize=[
        *("a_scale_ptr", "b_scale_ptr", "bias_ptr", "m", "stride_as", "stride_bs", "steps_each")
    ]
)
def _matmul_kernel(
    out_ptr: tl.tensor,
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    a_scale_ptr: tl.tensor,
    b_scale_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    m: tl.int32,
    n: tl.tensor,
    k: tl.tensor,
    stride_am: tl.tensor,
    stride_ak: tl.tensor,
    stride_bn: tl.tensor,
    stride_bk: tl.tensor,
    stride_as: tl.int64,
    stride_bs: tl.int64,
    block_steps: tl.tuple,
    steps_each: tl.int32,
    BLOCK: tl.constexpr,
    FORMAT: tl.constexpr,
    SUMS: tl.constexpr,
    IMPRECISE: tl.constexpr,
    SHUFFLED: tl.constexpr,
    TMA: tl.constexpr,
    WHOLE_TILES: tl.constexpr,
    BLOCK_SIZE_M: tl.constexpr,
    BLOCK_SIZE_N: tl.constexpr,
    BLOCK_SIZE_K: tl.constexpr,
    GROUP_SIZE_M: tl.constexpr,
) -> None:
    top, left = _gemm.tile_corner(m, n, BLOCK_SIZE_M, BLOCK_SIZE_N, GROUP_SIZE_M)
    offs_m, offs_n = top + tl.arange(0, BLOCK_SIZE_M), left + tl.arange(0, BLOCK_SIZE_N)
    offs_k = tl.arange(0, BLOCK_SIZE_K)
    offs_a = _gemm.row_starts(offs_m, m, stride_am) + offs_k.to(tl.int64) * stride_ak
    offs_b, step_b = _gemm.weight_offsets(offs_n, offs_k, n, (stride_bn, stride_bk), SHUFFLED)

    sums = tl.zeros((BLOCK_SIZE_M, BLOCK_SIZE_N), SUMS)
    first = tl.program_id(1) * steps_each
    for step in range(first, tl.minimum(first + steps_each, tl.cdiv(k, BLOCK_SIZE_K))):
        if TMA:
            a = a_ptr.load([top, step * BLOCK_SIZE_K])
            b = b_ptr.load([left, step * BLOCK_SIZE_K])
        else:
            start = tl.cast(step, tl.int64) * BLOCK_SIZE_K
            mask_k = offs_k[None, :] < k - step * BLOCK_SIZE_K
            a = _gemm.load_tile(a_ptr + offs_a + start * stride_ak, mask_k, WHOLE_TILES)
            b = _gemm.load_tile(b_ptr + offs_b + start * step_b, mask_k, WHOLE_TILES)
        a, b = _narrow.from_fp8(a, FORMAT), _narrow.from_fp8(b, FORMAT)
        if BLOCK is not None:
            block = tl.cast(step * BLOCK_SIZE_K // BLOCK[1], tl.int64)
            a_scales = a_scale_ptr + block * block_steps[0] + offs_m * stride_as
            b_scales = b_scale_ptr + block * block_steps[1]
            scales = _gemm.block_scales(b_scales, left, n, stride_bs, BLOCK[0], BLOCK_SIZE_N)
            scales *= tl.load(a_scales, offs_m < m, 0.0)[:, None]
            sums += tl.dot(a, tl.trans(b)).to(tl.float32) * scales
        else:
            # FP8 tensor cores keep few bits, so their sums move to fp32 every 128 terms.
            sums = tl.dot(a, tl.trans(b), sums, out_dtype=SUMS, max_num_imprecise_acc=IMPRECISE)

    out = sums.to(tl.float32)
    if a_scale_ptr is not None and BLOCK is None:
        a_scale = tl.load(a_scale_ptr + offs_m * stride_as, offs_m < m)
        b_scale = tl.load(b_scale_ptr + offs_n * stride_bs, offs_n < n)
        out = out * a_scale[:, None] * b_scale[None, :]
    if bias_ptr is not None:
        mask_bias = (offs_n < n) & (tl.program_id(1) == 0)
        out += tl.load(bias_ptr + offs_n, mask_bias, 0.0).to(tl.float32)[None, :]
    _gemm.store_tile(out_ptr, out, offs_m[:, None], offs_n[None, :], (m, n))


def launcher(
    a: torch.Tensor,
    b: torch.Tensor,
    bias: torch.Tensor | None,
    scales: tuple[Any, Any, int, int] = (None, None, 0, 0),
    block: tuple[int, int] | None = None,
    preshuffled: bool = False,
) -> Callable[..., None]:
    """For `_gemm.multiply`. `scales` holds those of a and b, and then the strides of their rows."""
    (m, k), n = a.shape, b.shape[0]
    name = _narrow.format_of(a.dtype, a.device) if a.itemsize == 1 else "native"
    left, right = _narrow.passed(a, name), _narrow.passed(b, name)
    right = right.contiguous() if preshuffled else right
    # Describing the tensors takes longer on the host than a small batch gains by it.
    tma = m > 256 and not preshuffled and _runtime.suits_tma(left) and _runtime.suits_tma(right)

    def launch(grid: tuple[int, int], out: torch.Tensor, **config: Any) -> None:
        sources: list[Any] = [left, right]
        if tma:
            depth = config["BLOCK_SIZE_K"]
            sources = [
                TensorDescriptor.from_tensor(left, [config["BLOCK_SIZE_M"], depth]),
                TensorDescriptor.from_tensor(right, [config["BLOCK_SIZE_N"], depth]),
            ]
        _matmul_kernel[grid](
            *(out, *sources, *scales[:2], _runtime.packed(bias), m, n, k),
            *(*left.stride(), *right.stride(), *scales[2:]),
            block and (scales[0].stride(1), scales[1].stride(1)),
            BLOCK=block,
            FORMAT=name,
            SUMS=tl.int32 if a.dtype == torch.int8 and not block else tl.float32,
            IMPRECISE=128 if a.itemsize == 1 else None,
            SHUFFLED=preshuffled,
            TMA=tma,
            **config,
        )

    return launch
