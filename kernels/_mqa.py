"""Scoring a tile of keys against one query's heads."""

import triton
import triton.language as tl

from kernelfuzz.kernels import _narrow, _runtime

MAX_HEADS, MAX_HEAD_SIZE = 128, 256


def head_tiling(heads: int, head_size: int) -> dict[str, int]:
    if not (0 < heads <= MAX_HEADS and 0 < head_size <= MAX_HEAD_SIZE):
        raise ValueError(
            f"q has {heads} heads of size {head_size}, "
            f"but can have 1 to {MAX_HEADS} of size 1 to {MAX_HEAD_SIZE}"
        )
    return {
        "HEADS": heads,
        "HEAD_SIZE": head_size,
        "BLOCK_H": max(_runtime.power_of_2(heads), 16),
        "BLOCK_D": max(_runtime.power_of_2(head_size), 32),
    }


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
        scales = _narrow.from_e8m0(tl.load(exponent_ptrs + offs_d // 32, mask, 0))
        vectors = _narrow.from_e2m1(tl.where(offs_d % 2 == 1, pairs >> 4, pairs & 15)) * scales
    else:
        vectors = _narrow.from_fp8(tl.load(vector_ptrs + offs_d * stride, mask, 0.0), FORMAT)
    return vectors


@triton.jit
def score(keys: tl.tensor, heads: tl.tensor, weights: tl.tensor) -> tl.tensor:
    """Σ_h weights[h] · relu(heads[h] · key), for each key."""
    dots = tl.dot(keys, tl.trans(heads))
    return tl.sum(tl.maximum(dots, 0.0) * weights[None, :], 1)
