"""An FP8 or int8 GEMM with a scale for each block of weights and each group of activations."""

import torch

from kernelfuzz.kernels import _gemm, _matmul, _narrow, _runtime

__all__ = ["block_gemm"]


def _tiling(m: int, depth: int, device: torch.device) -> dict[str, int]:
    stages = 4 if _runtime.capability(device) // 10 in (9, 10) else 2
    if m <= 64:
        return _gemm.tiling(16 if m <= 16 else 64, 32 if m <= 16 else 64, depth, 4, stages)
    return _gemm.tiling(64, 128, depth, 4, min(stages, 3))


def block_gemm(
    a: torch.Tensor,
    b: torch.Tensor,
    a_scale: torch.Tensor,
    b_scale: torch.Tensor,
    block: tuple[int, int],
    out_dtype: torch.dtype,
) -> torch.Tensor:
    """out[m, n] = Σ_k a[m, k] · a_scale[m, k // bk] · b[n, k] · b_scale[n // bn, k // bk].

    Args:
        a: [M, K] int8, float8_e4m3fn or float8_e4m3fnuz. Every tensor may have any strides.
        b: [N, K], of the same dtype.
        a_scale, b_scale: [M, ⌈K/bk⌉] and [⌈N/bn⌉, ⌈K/bk⌉] float32.
        block: (bn, bk), where bk is a multiple of 32.
        out_dtype: bfloat16, float16 or float32.
    """
    device, depth = a.device, _gemm.depth_within(block)
    _runtime.require("a", a, (None, None), (torch.int8, *_narrow.FP8), device)
    m, k = a.shape
    _runtime.require("b", b, (None, k), [a.dtype], device)
    n, (bn, bk) = b.shape[0], block
    k_blocks = _runtime.cdiv(k, bk)
    _runtime.require("a_scale", a_scale, (m, k_blocks), [torch.float32], device)
    _runtime.require("b_scale", b_scale, (_runtime.cdiv(n, bn), k_blocks), [torch.float32], device)
    scales = (a_scale, b_scale, a_scale.stride(0), b_scale.stride(0))
    launch = _matmul.launcher(a, b, None, scales, (bn, bk))
    return _gemm.multiply(launch, a, (m, n, k), a.dtype, out_dtype, 1, _tiling(m, depth, device))
