"""A GEMM in bfloat16 or float16, with a bias."""

import torch

from kernelfuzz.kernels import _gemm, _matmul, _runtime

__all__ = ["gemm"]


def _tiling(m: int, n: int, device: torch.device) -> dict[str, int]:
    if _runtime.capability(device) // 10 not in (9, 10):  # the others have less shared memory
        return _gemm.tiling(16 if m <= 16 else 64, 64, 64, warps=4, stages=2)
    if m <= 64:
        return _gemm.tiling(16 if m <= 16 else 64, 64 if n > 4096 else 32, 128, warps=4, stages=6)
    if m * n < 2**22:  # larger tiles would leave units idle
        return _gemm.tiling(128 if m * n >= 2**21 else 64, 128, 64, warps=4, stages=4)
    return _gemm.tiling(128, 256, 64, warps=8, stages=3)


def gemm(
    a: torch.Tensor,
    b: torch.Tensor,
    bias: torch.Tensor | None,
    out_dtype: torch.dtype,
    *,
    split_k: int = 1,
) -> torch.Tensor:
    """out[m, n] = Σ_k a[m, k] · b[n, k] + bias[n], summed in float32 and rounded once.

    Args:
        a: [M, K] bfloat16 or float16, with any strides.
        b: [N, K], of the same dtype.
        bias: [N], of the same dtype, or None.
        out_dtype: bfloat16, float16 or float32.
        split_k: At most so many programs share each sum.
    """
    _runtime.require("a", a, (None, None), (torch.bfloat16, torch.float16), a.device)
    m, k = a.shape
    _runtime.require("b", b, (None, k), [a.dtype], a.device)
    n = b.shape[0]
    _runtime.require("bias", bias, (n,), [a.dtype], a.device)
    launch, tiles = _matmul.launcher(a, b, bias), _tiling(m, n, a.device)
    return _gemm.multiply(launch, a, (m, n, k), a.dtype, out_dtype, split_k, tiles)
