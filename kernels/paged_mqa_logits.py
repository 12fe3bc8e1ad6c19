"""The sparse-attention indexer's logits over a paged cache.

A block of P tokens holds their P·D values first and their P fp32 scales after. Value d of token t
is byte t·D + d; preshuffled, it is byte (t // 16)·16·D + (d // 16)·256 + (t % 16)·16 + d % 16.
"""

import torch
import triton
import triton.language as tl

from kernelfuzz.kernels import _mqa, _narrow, _runtime

__all__ = ["paged_mqa_logits"]

_CHUNKS = (16, 32, 64, 128, 256)
# Many for each compute unit, so that contexts of unequal length even out.
_PROGRAMS = 4 if _runtime.INTERPRETED else 4096


@triton.jit
def _load_tokens(
    block_ptrs: tl.tensor,
    slots: tl.tensor,
    mask_token: tl.tensor,
    FORMAT: tl.constexpr,
    PRESHUFFLED: tl.constexpr,
    ALIGNED: tl.constexpr,
    PAGE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tuple:
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    if PRESHUFFLED:
        starts, offs = (
            slots // 16 * (16 * HEAD_SIZE) + slots % 16 * 16,
            offs_d // 16 * 256 + offs_d % 16,
        )
    else:
        starts, offs = slots * HEAD_SIZE, offs_d
    mask = mask_token[:, None] & (offs_d < HEAD_SIZE)
    keys = _narrow.from_fp8(tl.load((block_ptrs + starts)[:, None] + offs, mask, 0.0), FORMAT)
    scale_ptrs = block_ptrs + PAGE * HEAD_SIZE + slots * 4
    if ALIGNED:
        scales = tl.load(scale_ptrs.to(tl.pointer_type(tl.float32)), mask_token, 0.0)
    else:
        offs_byte = tl.arange(0, 4)[None, :]
        byte_ptrs = scale_ptrs.to(tl.pointer_type(tl.uint8))[:, None] + offs_byte
        parts = tl.load(byte_ptrs, mask_token[:, None], 0).to(tl.int32)
        scales = tl.sum(parts << (8 * offs_byte), 1).to(tl.float32, bitcast=True)
    return keys, scales


@triton.jit(
    do_not_specialize=[
        *("weights_ptr", "lengths_ptr", "table_ptr", "next_n", "shares", "max_len"),
        *("stride_wm", "stride_wh", "stride_tb", "stride_tw"),
    ]
)
def _paged_kernel(
    out_ptr: tl.tensor,
    q_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    table_ptr: tl.tensor,
    next_n: tl.int32,
    shares: tl.int32,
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
    ALIGNED: tl.constexpr,
    PAGE: tl.constexpr,
    CHUNK: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    # A sequence's rows are neighbours in the grid, so that they find their keys in the L2.
    step, item = tl.program_id(0) % next_n, tl.program_id(0) // next_n
    sequence, share = (item // shares).to(tl.int64), item % shares
    visible = tl.minimum(tl.load(lengths_ptr + sequence), max_len) - next_n + step + 1
    chunks = tl.cdiv(tl.maximum(visible, 0), CHUNK)
    each = tl.cdiv(chunks, shares)
    if share * each < chunks:
        row, offs_h = sequence * next_n + step, tl.arange(0, BLOCK_H).to(tl.int64)
        q_ptrs = q_ptr + sequence * stride_qb + step.to(tl.int64) * stride_qn
        q_ptrs, mask_head = q_ptrs + offs_h[:, None] * stride_qh, offs_h[:, None] < HEADS
        q = _mqa.load_vectors(q_ptrs, stride_qd, q_ptrs, mask_head, FORMAT, HEAD_SIZE, BLOCK_D)
        weights = tl.load(weights_ptr + row * stride_wm + offs_h * stride_wh, offs_h < HEADS, 0.0)
        entry_ptr = table_ptr + sequence * stride_tb
        for chunk in range(share * each, tl.minimum(share * each + each, chunks)):
            positions = chunk * CHUNK + tl.arange(0, CHUNK)
            if PAGE % CHUNK == 0:  # one entry for the whole chunk
                blocks = tl.load(entry_ptr + chunk // (PAGE // CHUNK) * stride_tw)
            else:
                blocks = tl.load(entry_ptr + positions // PAGE * stride_tw, positions < visible, 0)
            keys, scales = _load_tokens(
                cache_ptr + blocks.to(tl.int64) * stride_block,
                positions % PAGE,
                positions < visible,
                FORMAT,
                PRESHUFFLED,
                ALIGNED,
                PAGE,
                HEAD_SIZE,
                BLOCK_D,
            )
            logits = _mqa.score(keys, q, weights) * scales
            tl.store(out_ptr + row * max_len + positions, logits, positions < visible)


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
    _runtime.require("q", q, (None, None, None, None), _narrow.FP8, device)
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
    chunk = chunk or (1024 if _runtime.INTERPRETED else 64)
    tiling = _mqa.head_tiling(heads, head_size)

    out = torch.empty(batch * next_n, max_len, dtype=torch.float32, device=device)
    if clean_logits:
        out.fill_(-torch.inf)
    if out.numel():
        name = _narrow.format_of(q.dtype, device)
        cache = kv_cache.view(q.dtype) if name == "native" else kv_cache
        places = (kv_cache.data_ptr(), kv_cache.stride(0), block_size * head_size)
        # Each row's context is shared among several programs, whatever its length.
        wanted = _runtime.cdiv(_PROGRAMS, batch * next_n)
        shares = min(wanted, _runtime.cdiv(max_len, 2 * chunk))
        with _runtime.launching_on(device):
            _paged_kernel[(batch * next_n * shares,)](
                *(out, _narrow.passed(q, name), cache, weights, context_lens.contiguous()),
                *(block_table, next_n, shares, max_len),
                *(*q.stride(), kv_cache.stride(0), *weights.stride(), *block_table.stride()),
                FORMAT=name,
                PRESHUFFLED=preshuffled,
                ALIGNED=all(place % 4 == 0 for place in places),
                PAGE=block_size,
                CHUNK=chunk,
                num_stages=2,
                **tiling,
            )
    return out
