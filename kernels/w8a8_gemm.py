"""An int8 or FP8 GEMM with a scale for each token and each channel."""

from typing import Any

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from kernelfuzz.kernels import _gemm, _narrow, _runtime

__all__ = ["w8a8_gemm"]


@triton.jit(
    do_not_specialize=[
        *("a_scale_ptr", "b_scale_ptr", "bias_ptr", "m", "stride_as", "stride_bs", "steps_each")
    ]
)
def _w8a8_kernel(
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
    steps_each: tl.int32,
    FORMAT: tl.constexpr,
    SUMS: tl.constexpr,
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
        # FP8 tensor cores keep few bits, so their sums move to fp32 every 128 terms.
        sums = tl.dot(a, tl.trans(b), sums, out_dtype=SUMS, max_num_imprecise_acc=128)

    a_scale = tl.load(a_scale_ptr + offs_m * stride_as, offs_m < m)
    b_scale = tl.load(b_scale_ptr + offs_n * stride_bs, offs_n < n)
    out = sums.to(tl.float32) * a_scale[:, None] * b_scale[None, :]
    if bias_ptr is not None:
        mask_bias = (offs_n < n) & (tl.program_id(1) == 0)
        out += tl.load(bias_ptr + offs_n, mask_bias, 0.0).to(tl.float32)[None, :]
    _gemm.store_tile(out_ptr, out, offs_m[:, None], offs_n[None, :], (m, n))


def _scale_stride(name: str, scale: torch.Tensor, rows: int, device: torch.device) -> int:
    per_tensor = scale.numel() == 1
    shape = tuple(scale.shape) if per_tensor else (rows, 1)
    _runtime.require(name, scale, shape, [torch.float32], device)
    return 0 if per_tensor else scale.stride(0)


def _copy_engine_takes(matrix: torch.Tensor) -> bool:
    aligned = matrix.data_ptr() % 16 == matrix.stride(0) % 16 == 0 and matrix.stride(1) == 1
    return aligned and matrix.stride(0) > 0 and _runtime.capability(matrix.device) >= 90


def w8a8_gemm(
    a: torch.Tensor,
    b: torch.Tensor,
    a_scale: torch.Tensor,
    b_scale: torch.Tensor,
    bias: torch.Tensor | None,
    out_dtype: torch.dtype,
    *,
    preshuffled: bool = False,
    split_k: int | None = None,
) -> torch.Tensor:
    """out[m, n] = a_scale[m] · b_scale[n] · Σ_k a[m, k] · b[n, k] + bias[n], rounded once.

    Args:
        a: [M, K] int8, float8_e4m3fn or float8_e4m3fnuz, with any strides.
        b: [N, K], of the same dtype.
        a_scale, b_scale: [M, 1] and [N, 1] float32, or one element for the whole tensor.
        bias: [N] float32 or `out_dtype`, or None.
        out_dtype: bfloat16, float16 or float32.
        preshuffled: b lies in aiter's 16 × 16 tiles, which needs N and K to be multiples of 16.
        split_k: At most so many programs share each sum. By default the tuned table decides.
    """
    device = a.device
    _runtime.require("a", a, (None, None), (torch.int8, *_narrow.FP8), device)
    m, k = a.shape
    _runtime.require("b", b, (None, k), [a.dtype], device)
    n = b.shape[0]
    _runtime.require("bias", bias, (n,), [torch.float32, out_dtype], device)
    strides = [_scale_stride("a_scale", a_scale, m, device)]
    strides += [_scale_stride("b_scale", b_scale, n, device)]
    if preshuffled and (n % 16 or k % 16):
        raise ValueError(f"preshuffled weights need multiples of 16, not {n} × {k}")
    name = _narrow.format_of(a.dtype, device)
    left, right = _narrow.passed(a, name), _narrow.passed(b, name)
    right = right.contiguous() if preshuffled else right
    # Describing the tensors takes longer on the host than a small batch gains by it.
    tma = m > 256 and not preshuffled and _copy_engine_takes(left) and _copy_engine_takes(right)

    def launch(grid: tuple[int, int], out: torch.Tensor, **config: Any) -> None:
        sources: list[Any] = [left, right]
        if tma:
            depth = config["BLOCK_SIZE_K"]
            sources = [
                TensorDescriptor.from_tensor(left, [config["BLOCK_SIZE_M"], depth]),
                TensorDescriptor.from_tensor(right, [config["BLOCK_SIZE_N"], depth]),
            ]
        _w8a8_kernel[grid](
            *(out, *sources, a_scale, b_scale, _runtime.packed(bias), m, n, k),
            *(*left.stride(), *right.stride(), *strides),
            FORMAT=name,
            SUMS=tl.int32 if a.dtype == torch.int8 else tl.float32,
            SHUFFLED=preshuffled,
            TMA=tma,
            **config,
        )

    return _gemm.multiply(launch, a, (m, n, k), a.dtype, out_dtype, split_k)
