"""Scoring a tile of keys against one query's heads.

Operands arrive as bytes and are widened to 16 bits by hand. That is exact, and works on GPUs that
lack the format: Hopper has neither e4m3fnuz nor FP4.
"""

import torch
import triton
import triton.language as tl

from kernelfuzz.kernels import _runtime  # noqa: F401

FORMATS = {torch.float8_e4m3fn: "e4m3fn", torch.float8_e4m3fnuz: "e4m3fnuz", torch.uint8: "mxfp4"}
FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
MAX_HEADS, MAX_HEAD_SIZE = 128, 256


def head_tiling(heads: int, head_size: int) -> dict[str, int]:
    if not (0 < heads <= MAX_HEADS and 0 < head_size <= MAX_HEAD_SIZE):
        raise ValueError(
            f"q has {heads} heads of size {head_size}, "
            f"but can have 1 to {MAX_HEADS} of size 1 to {MAX_HEAD_SIZE}"
        )
    padded = (max(triton.next_power_of_2(size), 16) for size in (heads, head_size))
    return {"HEAD_SIZE": head_size, **dict(zip(("BLOCK_H", "BLOCK_D"), padded, strict=True))}


@triton.jit
def widen_fp8(codes: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """s eeee mmm becomes the fp16 s 0eeee mmm0000000, and a product mends the bias."""
    codes = codes.to(tl.uint16)
    half = (((codes & 0x80) << 8) | ((codes & 0x7F) << 7)).to(tl.float16, bitcast=True)
    return half * (256.0 if FORMAT == "e4m3fn" else 128.0)


@triton.jit
def widen_mxfp4(pairs: tl.tensor, is_odd: tl.tensor, exponents: tl.tensor) -> tl.tensor:
    """s ee m becomes the fp16 s 000ee m000000000; the even element is the low nibble."""
    codes = tl.where(is_odd, pairs >> 4, pairs & 15).to(tl.uint16)
    half = (((codes & 8) << 12) | ((codes & 7) << 9)).to(tl.float16, bitcast=True)
    # Byte 0 is 2^-127, which fp32 holds as a subnormal.
    scale = tl.maximum(exponents.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    return (half.to(tl.float32) * 16384.0 * scale).to(tl.bfloat16)


@triton.jit
def load_vectors(
    vector_ptrs: tl.tensor,
    stride: tl.tensor,
    exponent_ptrs: tl.tensor,
    mask_vector: tl.tensor,
    FORMAT: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tensor:
    """A tile with one vector in each row. The pointers and the mask are columns."""
    offs_d = tl.arange(0, BLOCK_D)[None, :].to(tl.int64)
    mask = mask_vector & (offs_d < HEAD_SIZE)
    if FORMAT == "mxfp4":
        pairs = tl.load(vector_ptrs + offs_d // 2 * stride, mask, 0)
        vectors = widen_mxfp4(
            pairs, offs_d % 2 == 1, tl.load(exponent_ptrs + offs_d // 32, mask, 0)
        )
    else:
        vectors = widen_fp8(tl.load(vector_ptrs + offs_d * stride, mask, 0), FORMAT)
    return vectors


@triton.jit
def score(keys: tl.tensor, scales: tl.tensor, heads: tl.tensor, weights: tl.tensor) -> tl.tensor:
    """Σ_h weights[h] · relu(heads[h] · key) · scale, for each key."""
    dots = tl.dot(keys, tl.trans(heads))
    return tl.sum(tl.maximum(dots, 0.0) * weights[None, :], 1) * scales
