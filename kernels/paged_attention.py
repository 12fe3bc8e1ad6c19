"""Attention over a paged KV cache, for prefill and decode in one batch."""

import torch

from kernelfuzz.kernels import _runtime
from kernelfuzz.kernels._attention_launch import DTYPES, Result, attend

__all__ = ["paged_attention"]

_MAX_HEAD_SIZE = 512


def paged_attention(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    query_starts: torch.Tensor,
    context_lens: torch.Tensor,
    block_table: torch.Tensor,
    scale: float,
    *,
    window: int | None = None,
    causal: bool = True,
    softcap: float | None = None,
    alibi: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    splits: int | None = None,
    return_lse: bool = False,
) -> Result:
    """softmax(scale·q·k)·v. A request's n queries are its last n positions, already cached.

    Returns [T, H, D] in q's dtype, and with `return_lse` also [T, H] float32.

    Args:
        q: [T, H, D] bfloat16 or float16, with D up to 512.
        k_cache, v_cache: [blocks, P, G, D] in q's dtype or float8_e4m3fn. G divides H.
        query_starts: [B + 1] int32, rising from 0 to T.
        context_lens: [B] int32.
        block_table: [B, W] int32.
        window: A query sees the keys at a distance below this.
        causal: If false, a query also sees the keys after its own.
        softcap: A score becomes softcap·tanh(score / softcap).
        alibi: [H] float32. A score loses its head's slope times the key's distance.
        sinks: [H] float32, the score of one more key, whose value is 0.
        k_scale, v_scale: What the stored keys and values are multiplied by.
        splits: Among at most how many programs to share a query's keys.
    """
    device = q.device
    _runtime.require("q", q, (None, None, None), DTYPES, device)
    heads, head_size = q.shape[1:]
    stored = [q.dtype, torch.float8_e4m3fn]
    _runtime.require("k_cache", k_cache, (None, None, None, head_size), stored, device)
    _runtime.require("v_cache", v_cache, k_cache.shape, [k_cache.dtype], device)
    _runtime.require("block_table", block_table, (None, None), [torch.int32], device)
    requests, kv_heads = len(block_table), k_cache.shape[2]
    _runtime.require("query_starts", query_starts, (requests + 1,), [torch.int32], device)
    _runtime.require("context_lens", context_lens, (requests,), [torch.int32], device)
    if not kv_heads or heads % kv_heads:
        raise ValueError(f"q has {heads} heads, which is no multiple of the caches' {kv_heads}")
    if head_size > _MAX_HEAD_SIZE:
        raise ValueError(f"q has heads of size {head_size}, but can have up to {_MAX_HEAD_SIZE}")
    if alibi is not None and not causal:
        raise ValueError("alibi needs causal attention")
    return attend(
        *(q, k_cache, v_cache, block_table, scale * k_scale),
        query_starts=query_starts,
        context_lens=context_lens,
        window=window,
        causal=causal,
        softcap=softcap,
        alibi=alibi,
        sinks=sinks,
        v_scale=v_scale,
        splits=splits,
        return_lse=return_lse,
    )
