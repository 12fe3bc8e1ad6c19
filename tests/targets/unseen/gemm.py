"""Reported faults of the quantised GEMMs. An autotuned kernel has one of upstream's tiles."""

import torch
import triton
import triton.language as tl

import kernelfuzz

from targets import block_products, mxfp4, w8a8


@triton.jit
def _int8_sums(
    a_ptr, b_ptr, out_ptr, M, N, K, stride_am, stride_ak, stride_bn, stride_bk,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, EVEN_K: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = tl.program_id(1).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.int32)
    for start in range(0, K, BLOCK_K):
        depths = start + tl.arange(0, BLOCK_K).to(tl.int64)
        left = a_ptr + rows % M * stride_am + depths[None, :] * stride_ak
        right = b_ptr + columns % N * stride_bn + depths[:, None] * stride_bk
        if EVEN_K:
            a, b = tl.load(left), tl.load(right)
        else:
            a = tl.load(left, depths[None, :] < K, 0)
            b = tl.load(right, depths[:, None] < K, 0)
        sums += tl.dot(a, b)
    tl.store(out_ptr + rows * N + columns, sums, (rows < M) & (columns < N))


@kernelfuzz.target("w8a8_gemm", dtypes=(torch.int8,))
def takes_an_even_k_for_whole_tiles(a, b, *rest):
    (M, K), N = a.shape, len(b)
    sums = a.new_empty(M, N, dtype=torch.int32)
    _int8_sums[triton.cdiv(M, 128), triton.cdiv(N, 256)](
        a, b, sums, M, N, K, *a.stride(), *b.stride(),
        BLOCK_M=128, BLOCK_N=256, BLOCK_K=64, EVEN_K=K % 2 == 0,
    )  # fmt: skip
    return w8a8.finish(sums.float(), *rest)


@triton.jit
def _block_sums(
    a_ptr, b_ptr, a_scale_ptr, b_scale_ptr, out_ptr, M, N, K,
    stride_am, stride_ak, stride_bn, stride_bk, stride_sm, stride_sk, stride_tn, stride_tk,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = tl.program_id(1).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    row_scales = a_scale_ptr + rows * stride_sm
    column_scales = b_scale_ptr + columns // BLOCK_K * stride_tn
    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        depths = start + tl.arange(0, BLOCK_K).to(tl.int64)
        across, down = depths[None, :], depths[:, None]
        a = tl.load(a_ptr + rows * stride_am + across * stride_ak, (rows < M) & (across < K), 0.0)
        b = tl.load(b_ptr + columns * stride_bn + down * stride_bk, (columns < N) & (down < K), 0.0)
        sums += tl.dot(a, b) * tl.load(row_scales) * tl.load(column_scales)
        row_scales += stride_sk
        column_scales += stride_tk
    tl.store(out_ptr + rows * N + columns, sums, (rows < M) & (columns < N))


@kernelfuzz.target("block_gemm", dtypes=(torch.float8_e4m3fn,))
def loads_scales_without_a_mask(a, b, a_scale, b_scale, block, out_dtype):
    """The store drops the lanes that read too far, so the output is right."""
    (M, K), N = a.shape, len(b)
    sums = a.new_empty(M, N, dtype=torch.float32)
    _block_sums[triton.cdiv(M, 64), triton.cdiv(N, 64)](
        a, b, a_scale, b_scale, sums, M, N, K,
        *a.stride(), *b.stride(), *a_scale.stride(), *b_scale.stride(),
        BLOCK_M=64, BLOCK_N=64, BLOCK_K=block[1],
    )  # fmt: skip
    return sums.to(out_dtype)


@kernelfuzz.target("block_gemm", dtypes=(torch.float8_e4m3fn,), blocks=[(256, 256), (128, 128)])
def never_applies_its_last_scale(a, b, a_scale, b_scale, block, out_dtype):
    """It keeps its sum in units of the current scale, and changes them where a block or K ends."""
    block_k = 64
    scales = block_products.by_column(b_scale, block, len(b))
    sums = sum(block_products.terms(a, b, a_scale, scales, block))
    steps = triton.cdiv(a.shape[1], block_k)
    remaining = a.shape[1] - (steps - 1) * block_k
    if not (steps % (block[1] // block_k) == 0 or remaining < block_k):
        sums = sums / a_scale[:, -1:] / scales[:, -1]
    return sums.to(out_dtype)


def fails_on_few_rows(a, b, a_scale, b_scale, out_dtype):
    """The report has wrong values or a crash for each such M, and no cause. Here the rows lose
    their scales."""
    if len(a) < 32:
        a_scale = torch.full_like(a_scale, 127)
    return mxfp4.reference(a, b, a_scale, b_scale, out_dtype)
