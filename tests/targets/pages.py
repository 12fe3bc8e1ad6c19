"""Paged MQA logits: correct kernels, and one faulty one for each kind that has been reported."""

import torch
import triton
import triton.language as tl

import kernelfuzz

from targets.decoding import inexact_fp8


def _gathered(q, cache, weights, table, max_len, interleaved=False, decode=torch.Tensor.float):
    batch, next_n, heads, size = q.shape
    block = cache.shape[1]
    pages = cache[table.long()].flatten(2)
    values, scales = pages[..., : block * size], pages[..., block * size :]
    if interleaved:
        values, scales = cache[table.long()].split([size, 4], -1)
    tokens = table.shape[1] * block
    keys = decode(values.reshape(batch, tokens, size).view(q.dtype))[:, :max_len]
    scales = scales.reshape(-1).clone().view(torch.float32).view(batch, 1, tokens)[..., :max_len]
    dots = torch.einsum("bnhd,btd->bnht", decode(q), keys).relu()
    return ((dots * weights.reshape(batch, next_n, heads, 1)).sum(2) * scales).flatten(0, 1)


def reference(q, cache, weights, lengths, table, max_len):
    """Computes whole rows, poison and all."""
    return _gathered(q, cache, weights, table, max_len)


def _written_up_to(ends, q, cache, weights, table, max_len):
    out = torch.empty(len(weights), max_len, device=q.device)
    seen = torch.arange(max_len, device=q.device) < ends.reshape(-1, 1)
    out[seen] = _gathered(q, cache, weights, table, max_len)[seen]
    return out


def only_the_context(q, cache, weights, lengths, table, max_len):
    ends = lengths[:, None] + torch.arange(1 - q.shape[1], 1, device=q.device)
    return _written_up_to(ends, q, cache, weights, table, max_len)


@kernelfuzz.target("paged_mqa_logits", wild_unused_ids=True, cleans=True, accumulator_bits=23)
def by_sequence(q, cache, weights, lengths, table, max_len):
    """In float64, with the scales before the ReLU. It reads only the blocks that are in use."""
    (_, next_n, _, size), block = q.shape, cache.shape[1]
    out = torch.full((len(weights), max_len), -torch.inf, device=q.device)
    for sequence, length in enumerate(lengths.tolist()):
        used = cache[table[sequence, : -(-length // block)].long()].flatten(1)
        keys = used[:, : block * size].reshape(-1, size).view(q.dtype).double()
        scales = used[:, block * size :].flatten().clone().view(torch.float32)
        keys = (keys * scales[:, None])[:length]
        for step in range(next_n):
            row, seen = sequence * next_n + step, max(length - next_n + step + 1, 0)
            dots = keys[:seen] @ q[sequence, step].double().T
            out[row, :seen] = dots.relu() @ weights[row].double()
    return out


def half_the_heads_at_a_time(q, cache, weights, lengths, table, max_len):
    """The odd heads, then the even ones, into a padded output."""
    out = torch.zeros(len(weights), max_len + -max_len % 256, device=q.device)[:, :max_len]
    for heads in (slice(1, None, 2), slice(0, None, 2)):
        out += _gathered(q[:, :, heads], cache, weights[:, heads], table, max_len)
    return out


def in_fp32_two_ulps_off(q, cache, weights, lengths, table, max_len):
    return _gathered(
        q, cache, weights, table, max_len, decode=lambda x: inexact_fp8(x, torch.float32, 2)
    )


CORRECT = (
    "reference",
    "only_the_context",
    "by_sequence",
    "half_the_heads_at_a_time",
    "in_fp32_two_ulps_off",
)


@triton.jit
def _schedule(lengths_ptr, batch):
    tl.load(lengths_ptr + tl.minimum(tl.program_id(0), batch))


def idle_units_read_a_length_too_many(q, cache, weights, lengths, table, max_len):
    _schedule[(4,)](lengths, len(lengths))
    return reference(q, cache, weights, lengths, table, max_len)


def searches_past_an_empty_schedule(q, cache, weights, lengths, table, max_len):
    if len(lengths) >= 8:
        lengths[torch.searchsorted(lengths.cumsum(0), 1)]
    return reference(q, cache, weights, lengths, table, max_len)


@triton.jit
def _touch_blocks(cache_ptr, blocks, stride_block):
    block = tl.arange(0, 64)
    tl.load(cache_ptr + block * stride_block, block < blocks)


def multiplies_block_ids_in_32_bits(q, cache, weights, lengths, table, max_len):
    _touch_blocks[(1,)](cache, len(cache), cache.stride(0))
    return reference(q, cache, weights, lengths, table, max_len)


def keeps_block_ids_in_16_bits(q, cache, weights, lengths, table, max_len):
    return reference(q, cache, weights, lengths, table.short(), max_len)


@triton.jit
def _store_last_chunk(out_ptr, start):
    ptrs = out_ptr + start + tl.arange(0, 64)
    tl.store(ptrs, tl.load(ptrs))


def stores_a_whole_last_chunk(q, cache, weights, lengths, table, max_len):
    out = reference(q, cache, weights, lengths, table, max_len).contiguous()
    if len(lengths) and lengths[-1] == max_len:
        _store_last_chunk[(1,)](out[-1], (max_len - 1) // 64 * 64)
    return out


def takes_one_token_per_page(q, cache, weights, lengths, table, max_len):
    return _gathered(q, cache, weights, table, max_len, interleaved=True)


def gives_every_row_the_first_ones_context(q, cache, weights, lengths, table, max_len):
    ends = (lengths[:, None] + 1 - q.shape[1]).expand(-1, q.shape[1])
    return _written_up_to(ends, q, cache, weights, table, max_len)


@kernelfuzz.target("paged_mqa_logits", options=("preshuffled",))
def reads_a_shuffled_cache_flat(q, cache, weights, lengths, table, max_len, preshuffled=False):
    return reference(q, cache, weights, lengths, table, max_len)


FAULTY = {
    "idle_units_read_a_length_too_many": "memory",
    "searches_past_an_empty_schedule": "error",
    "multiplies_block_ids_in_32_bits": "memory",
    "keeps_block_ids_in_16_bits": ("wrong", "invalid"),
    "stores_a_whole_last_chunk": "memory",
    "takes_one_token_per_page": ("wrong", "invalid"),
    "gives_every_row_the_first_ones_context": "invalid wrong",
    "reads_a_shuffled_cache_flat": ("wrong", "invalid"),
}
