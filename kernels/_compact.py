"""Stream compaction: loading a tile so that the place of each chosen element is cheap to find.

A tile is a tuple of steps, in each of which every thread has one element. Each warp gets one run of
the tile's columns, ranks 32 at a time with a word of bits, and adds up its steps in a register. So
the warps meet once for a tile, and neighbouring threads store to neighbouring places.
"""

import torch
import triton
import triton.language as tl

from kernelfuzz.kernels import _runtime

# The interpreter pays by the step, hardly by its size.
WARPS = tl.constexpr(256 if _runtime.INTERPRETED else 8)
STEPS = tl.constexpr(2 if _runtime.INTERPRETED else 16)
BLOCK = tl.constexpr(WARPS.value * STEPS.value * 32)


def options(device: torch.device) -> dict[str, int]:
    """For a launch. An SM needs four programs to keep the memory busy, which caps registers."""
    return {"num_warps": WARPS.value} | ({"maxnreg": 64} if _runtime.capability(device) else {})


@triton.jit
def columns(STEP: tl.constexpr) -> tl.tensor:
    threads = tl.arange(0, WARPS * 32)
    return threads // 32 * (STEPS * 32) + threads % 32 + STEP * 32


@triton.jit
def load_tile(row: tl.tuple, start: tl.tensor) -> tl.tuple:
    """`row` is (pointer, stride, length). Past its end lies NaN, which no comparison chooses."""
    row_ptr, stride_col, length = row
    ptrs = row_ptr + (columns(0).to(tl.int64) + start) * stride_col
    left = length - start - columns(0)
    tile: tl.tuple = ()
    for step in tl.static_range(STEPS):
        offset = tl.cast(stride_col, tl.int64) * (step * 32)
        tile += (tl.load(ptrs + offset, left > step * 32, float("nan")),)
    return tile


@triton.jit
def _count_bits(words: tl.tensor) -> tl.tensor:
    """Compilers know this idiom, and make one instruction of it."""
    words = words - ((words >> 1) & 0x55555555)
    words = (words & 0x33333333) + ((words >> 2) & 0x33333333)
    return ((((words + (words >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def rank(chosen: tl.tuple) -> tl.tuple:
    """For each step of a tile, how many are chosen in earlier columns; and how many are in all."""
    bit = (1 << tl.arange(0, 32)[None, :]).to(tl.uint32)
    run = tl.zeros((WARPS, 1), tl.int32)
    within: tl.tuple = ()
    for step in tl.static_range(STEPS):
        word = tl.sum(tl.where(tl.reshape(chosen[step], (WARPS, 32)), bit, 0), 1, keep_dims=True)
        within += (run + _count_bits(word & (bit - 1)),)
        run += _count_bits(word)
    before = tl.cumsum(run, 0) - run
    return [tl.reshape(before + one, (WARPS * 32,)) for one in within], tl.sum(tl.sum(run, 0))
