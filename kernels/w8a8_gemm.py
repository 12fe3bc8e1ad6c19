"""An int8 or FP8 GEMM with a scale for each token and each channel."""

import torch

from kernelfuzz.kernels import _gemm, _matmul, _narrow, _runtime

__all__ = ["w8a8_gemm"]


def _scale_stride(name: str, scale: torch.Tensor, rows: int, device: torch.device) -> int:
    per_tensor = scale.numel() == 1
    shape = tuple(scale.shape) if per_tensor else (rows, 1)
    _runtime.require(name, scale, shape, [torch.float32], device)
    return 0 if per_tensor else scale.stride(0)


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
    strides = (
        _scale_stride("a_scale", a_scale, m, device),
        _scale_stride("b_scale", b_scale, n, device),
    )
    if preshuffled and (n % 16 or k % 16):
        raise ValueError(f"preshuffled weights need multiples of 16, not {n} × {k}")
    launch = _matmul.launcher(a, b, bias, (a_scale, b_scale, *strides), preshuffled=preshuffled)
    return _gemm.multiply(launch, a, (m, n, k), a.dtype, out_dtype, split_k)
