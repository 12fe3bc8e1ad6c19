"""Thins a long window out to a few thousand candidates that hold its k largest, in two sweeps.

The k-th largest of the lanes' maxima is a floor under the k-th largest score. With twice as many
lanes as k, about 1.4·k scores of a shuffled row reach it.
"""

import triton
import triton.language as tl

from kernelfuzz.kernels._keys import float_to_key, key_to_float, midway


@triton.jit
def _load(window: tl.tuple, start: tl.tensor, offs: tl.tensor, other: tl.constexpr) -> tl.tensor:
    window_ptr, stride_col, length = window
    ptrs = window_ptr + tl.cast(start, tl.int64) * stride_col + offs.to(tl.int64) * stride_col
    return tl.load(ptrs, offs < length - start, other)


@triton.jit
def floor_of_top_k(window: tl.tuple, k: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    maxima = tl.full((LANES,), -float("inf"), tl.float32)
    for start in range(0, window[2], LANES):
        maxima = tl.maximum(maxima, _load(window, start, tl.arange(0, LANES), -float("inf")))
    low, high, step = float_to_key(tl.min(maxima)), float_to_key(tl.max(maxima)), 0
    while low < high:
        # Halving the values is quicker for most rows, and halving the keys is sure to end.
        by_value = float_to_key(0.5 * key_to_float(low) + 0.5 * key_to_float(high))
        useful = (step < 8) & (low < by_value) & (by_value <= high)
        probe, step = tl.where(useful, by_value, midway(low, high)), step + 1
        count = tl.sum((maxima >= key_to_float(probe)).to(tl.int32))
        close_enough = count <= k + k // 16
        high = tl.where(count < k, probe - 1, tl.where(close_enough, probe, high))
        low = tl.where(count < k, low, probe)
    return key_to_float(low)


@triton.jit
def _count_bits(words: tl.tensor) -> tl.tensor:
    """Compilers know this idiom, and make one instruction of it."""
    words = words - ((words >> 1) & 0x55555555)
    words = (words & 0x33333333) + ((words >> 2) & 0x33333333)
    return ((((words + (words >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def gather(
    list_ptr: tl.tensor, window: tl.tuple, floor: tl.tensor, ROOM: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """List what reaches `floor` in order, as | position | score |. Gives up once it is past ROOM.

    A word with a bit for each of 32 scores ranks them in two instructions; a scan takes fifteen.
    """
    offs_bit = tl.arange(0, 32)[None, :]
    offs, bit = tl.arange(0, BLOCK // 32)[:, None] * 32 + offs_bit, (1 << offs_bit).to(tl.uint32)
    count, start = 0, 0
    while (start < window[2]) & (count <= ROOM):
        scores = _load(window, start, offs, float("nan"))
        words = tl.sum(tl.where(scores >= floor, bit, 0), 1)
        sizes = _count_bits(words)
        slots = (tl.cumsum(sizes, 0) - sizes + count)[:, None] + _count_bits(
            words[:, None] & (bit - 1)
        )
        count += tl.sum(sizes)
        pairs = (start + offs).to(tl.uint64) << 32 | scores.to(tl.uint32, bitcast=True)
        listed = tl.reshape((scores >= floor) & (count <= ROOM), (BLOCK,))
        tl.store(list_ptr + tl.reshape(slots, (BLOCK,)), tl.reshape(pairs, (BLOCK,)), listed)
        start += BLOCK
    tl.debug_barrier()
    return count
