"""The sparse-attention indexer's logits over a paged cache.

A block of P tokens holds their P·D values first and their P fp32 scales after. Value d of token t
is byte t·D + d; preshuffled, it is byte (t // 16)·16·D + (d // 16)·256 + (t % 16)·16 + d % 16.
"""

import torch
import triton
import triton.language as tl

from kernelfuzz.kernels import _mqa, _runtime

__all__ = ["paged_mqa_logits"]

_CHUNKS = (16, 32, 64, 128, 256)
_PROGRAMS = 1024  # several for each compute unit of any present GPU


@triton.jit
def _sequence_of(ends_ptr: tl.tensor, batch: tl.tensor, item: tl.tensor) -> tl.tensor:
    """The first sequence whose chunks end after `item`."""
    low, high = batch * 0, batch - 1
    while low < high:
        middle = (low + high) // 2
        later = tl.load(ends_ptr + middle) <= item
        low, high = tl.where(later, middle + 1, low), tl.where(later, high, middle)
    return low.to(tl.int64)


@triton.jit
def _load_tokens(
    block_ptrs: tl.tensor,
    slots: tl.tensor,
    mask_token: tl.tensor,
    block_size: tl.tensor,
    FORMAT: tl.constexpr,
    PRESHUFFLED: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tuple:
    offs_d, offs_byte = tl.arange(0, BLOCK_D)[None, :], tl.arange(0, 4)[None, :]
    if PRESHUFFLED:
        offs = slots // 16 * (16 * HEAD_SIZE) + slots % 16 * 16 + offs_d // 16 * 256 + offs_d % 16
    else:
        offs = slots * HEAD_SIZE + offs_d
    keys = _mqa.widen_fp8(tl.load(block_ptrs + offs, mask_token & (offs_d < HEAD_SIZE), 0), FORMAT)
    # Byte by byte, as a view of the cache need not be aligned.
    parts = tl.load(block_ptrs + block_size * HEAD_SIZE + slots * 4 + offs_byte, mask_token, 0)
    return keys, tl.sum(parts.to(tl.int32) << (8 * offs_byte), 1).to(tl.float32, bitcast=True)


@triton.jit(
    do_not_specialize=[
        *("weights_ptr", "lengths_ptr", "table_ptr", "batch", "next_n", "heads", "block_size"),
        *("max_len", "stride_wm", "stride_wh", "stride_tb", "stride_tw"),
    ]
)
def _paged_kernel(
    out_ptr: tl.tensor,
    q_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    table_ptr: tl.tensor,
    batch: tl.int32,
    next_n: tl.int32,
    heads: tl.int32,
    block_size: tl.int32,
    max_len: tl.int32,
    stride_qb: tl.tensor,
    stride_qn: tl.tensor,
    stride_qh: tl.tensor,
    stride_qd: tl.tensor,
    stride_block: tl.tensor,
    stride_wm: tl.int64,
    stride_wh: tl.int64,
    stride_tb: tl.int64,
    stride_tw: tl.int64,
    FORMAT: tl.constexpr,
    PRESHUFFLED: tl.constexpr,
    CHUNK: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    # The chunks of all sequences form one list, which the programs share evenly.
    offs_h = tl.arange(0, BLOCK_H).to(tl.int64)
    for item in range(tl.program_id(0), tl.load(ends_ptr + batch - 1), tl.num_programs(0)):
        sequence = _sequence_of(ends_ptr, batch, item)
        length = tl.minimum(tl.load(lengths_ptr + sequence), max_len)
        chunk = item - tl.load(ends_ptr + sequence) + tl.cdiv(length, CHUNK)
        positions = chunk * CHUNK + tl.arange(0, CHUNK)
        entries = (positions // block_size).to(tl.int64)
        blocks = tl.load(
            table_ptr + sequence * stride_tb + entries * stride_tw, positions < length, 0
        )
        keys, scales = _load_tokens(
            cache_ptr + blocks[:, None].to(tl.int64) * stride_block,
            positions[:, None] % block_size,
            positions[:, None] < length,
            block_size,
            FORMAT,
            PRESHUFFLED,
            HEAD_SIZE,
            BLOCK_D,
        )
        for step in range(next_n.to(tl.int64)):
            row = sequence * next_n + step
            q_ptrs = q_ptr + sequence * stride_qb + step * stride_qn + offs_h[:, None] * stride_qh
            mask_head = offs_h[:, None] < heads
            q = _mqa.load_vectors(q_ptrs, stride_qd, q_ptrs, mask_head, FORMAT, HEAD_SIZE, BLOCK_D)
            weights = tl.load(
                weights_ptr + row * stride_wm + offs_h * stride_wh, offs_h < heads, 0.0
            )
            visible = positions <= length - next_n + step
            tl.store(
                out_ptr + row * max_len + positions, _mqa.score(keys, scales, q, weights), visible
            )


def paged_mqa_logits(
    q: torch.Tensor,
    kv_cache: torch.Tensor,
    weights: torch.Tensor,
    context_lens: torch.Tensor,
    block_table: torch.Tensor,
    max_len: int,
    *,
    clean_logits: bool = False,
    preshuffled: bool = False,
    chunk: int | None = None,
) -> torch.Tensor:
    """`mqa_logits` over a paged cache. Row j of a sequence sees positions up to len - n + j.

    Returns [B·n, max_len] float32. The rest is -inf with `clean_logits`, else unwritten.

    Args:
        q: [B, n, H, D] float8_e4m3fn or float8_e4m3fnuz. The cache holds the same format.
        kv_cache: [blocks, P, 1, D + 4] uint8, with each block's bytes together.
        weights: [B·n, H] float32.
        context_lens: [B] int32.
        block_table: [B, W] int32, with W·P ≥ max_len.
        preshuffled: The values lie in 16 × 16 tiles, which needs P and D to be multiples of 16.
        chunk: Positions per step: 16, 32, 64, 128 or 256, and a divisor or a multiple of P.
    """
    device = q.device
    _runtime.require("q", q, (None, None, None, None), _mqa.FP8, device)
    batch, next_n, heads, head_size = q.shape
    _runtime.require("kv_cache", kv_cache, (None, None, 1, head_size + 4), [torch.uint8], device)
    _runtime.require("weights", weights, (batch * next_n, heads), [torch.float32], device)
    _runtime.require("context_lens", context_lens, (batch,), [torch.int32], device)
    _runtime.require("block_table", block_table, (batch, None), [torch.int32], device)
    block_size = kv_cache.shape[1]
    if not kv_cache[:1].is_contiguous():
        raise ValueError("the bytes of each block of kv_cache have to lie together")
    if not 0 <= max_len <= block_table.shape[1] * block_size:
        raise ValueError(f"max_len is {max_len}, beyond what block_table can address")
    if preshuffled and (block_size % 16 or head_size % 16):
        raise ValueError(
            f"a preshuffled cache needs multiples of 16, not {block_size} × {head_size}"
        )
    if chunk is not None and (chunk not in _CHUNKS or (chunk % block_size and block_size % chunk)):
        raise ValueError(
            f"chunk is {chunk}, but should be one of {_CHUNKS} "
            f"and a divisor or a multiple of the block size, {block_size}"
        )
    chunk = chunk or (256 if _runtime.INTERPRETED else 64)
    tiling = _mqa.head_tiling(heads, head_size)

    out = torch.empty(batch * next_n, max_len, dtype=torch.float32, device=device)
    if clean_logits:
        out.fill_(-torch.inf)
    if out.numel():
        ends = ((context_lens.clamp(0, max_len) + chunk - 1) // chunk).cumsum(0, dtype=torch.int32)
        programs = min(
            batch * triton.cdiv(max_len, chunk), 3 if _runtime.INTERPRETED else _PROGRAMS
        )
        with _runtime.launching_on(device):
            _paged_kernel[(programs,)](
                *(out, q.view(torch.uint8), kv_cache, weights, context_lens.contiguous(), ends),
                *(block_table, batch, next_n, heads, block_size, max_len),
                *(*q.stride(), kv_cache.stride(0), *weights.stride(), *block_table.stride()),
                FORMAT=_mqa.FORMATS[q.dtype],
                PRESHUFFLED=preshuffled,
                CHUNK=chunk,
                num_stages=1,
                **tiling,
            )
    return out
