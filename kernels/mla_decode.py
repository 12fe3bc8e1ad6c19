"""Multi-head latent attention: one KV head, whose values are its keys' first 512 elements."""

import torch

from kernelfuzz.kernels import _runtime
from kernelfuzz.kernels._attention_launch import DTYPES, Result, attend

__all__ = ["mla_decode"]


def mla_decode(
    q: torch.Tensor,
    cache: torch.Tensor,
    context_lens: torch.Tensor,
    block_table: torch.Tensor,
    scale: float,
    *,
    window: int | None = None,
    causal: bool = True,
    splits: int | None = None,
    return_lse: bool = False,
) -> Result:
    """`paged_attention` with n queries for each request, and the same options.

    Returns [B, n, H, 512] in q's dtype, and with `return_lse` also [B, n, H] float32. A query that
    sees no key gets 0, and an lse of -inf.

    Args:
        q: [B, n, H, 576] bfloat16 or float16.
        cache: [blocks, P, 576] in q's dtype.
        context_lens: [B] int32.
        block_table: [B, W] int32.
    """
    device = q.device
    _runtime.require("q", q, (None, None, None, 576), DTYPES, device)
    _runtime.require("cache", cache, (None, None, 576), [q.dtype], device)
    _runtime.require("context_lens", context_lens, (len(q),), [torch.int32], device)
    _runtime.require("block_table", block_table, (len(q), None), [torch.int32], device)
    return attend(
        *(q, cache[:, :, None], None, block_table, scale),
        context_lens=context_lens,
        window=window,
        causal=causal,
        splits=splits,
        return_lse=return_lse,
    )
