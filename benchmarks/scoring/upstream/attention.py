"""vLLM's tests of its unified attention, of FlashMLA and of its Triton sparse MLA."""

from itertools import product

import torch
from scoring.upstream.bench import close, integers

from targets import attention, latents, sparse_latents

# Each request's queries and keys.
_BATCHES = (((1, 1328), (5, 18), (129, 463)), ((1, 523), (1, 37), (1, 2011)))
_HEADS, _BLOCK = ((4, 4), (8, 2), (5, 1)), 16


def _if_listed(bench, option, values):
    return [{}] + [{option: value} for value in values if option in bench.contract.options]


def paged_attention(bench):
    variants = product(
        _if_listed(bench, "window", (64, 128, 256)), _if_listed(bench, "softcap", (50.0,))
    )
    variants = [window | cap for window, cap in variants]
    for batch, (heads, groups), size in product(_BATCHES, _HEADS, (128, 256)):
        counts, lengths = torch.tensor(batch, dtype=torch.int32).T.contiguous()
        blocks = bench.fit(32768, _BLOCK * groups * size)
        q = torch.randn(int(counts.sum()), heads, size, dtype=torch.bfloat16)
        k, v = torch.randn(2, blocks, _BLOCK, groups, size, dtype=q.dtype)
        starts = torch.cat([counts[:1] * 0, counts.cumsum(0).int()])
        table = integers(blocks, (len(batch), -(-int(lengths.max()) // _BLOCK)))
        rest = starts, lengths, table, size**-0.5
        for options in variants:
            due = attention.reference(q, k, v, *rest, **options)
            close(bench.target(q, k, v, *rest, **options), due, 1e-2, 1.5e-2)
        if "k_scale" in bench.contract.options:
            stored = (k * 2).to(torch.float8_e4m3fn), (v * 4).to(torch.float8_e4m3fn)
            out = bench.target(q, *stored, *rest, k_scale=0.5, v_scale=0.25)
            close(out, attention.reference(q, k, v, *rest), 0.15, 0.15)


def mla_decode(bench):
    """Blocks come in order, and what follows a context is NaN if the kernel takes that."""
    dtypes = (torch.bfloat16, torch.float16)
    for mean, varied, dtype in product((4096, 8192, 16384), (False, True), dtypes):
        requests = bench.fit(128, mean * 576)
        lengths = (mean + varied * mean / 2 * torch.randn(requests)).clamp(min=2).int()
        padded = -(-int(lengths.max()) // 256) * 256
        cache = torch.randn(requests, padded, 576, dtype=dtype)
        if bench.contract.nan_padding:
            cache[torch.arange(padded) >= lengths[:, None]] = torch.nan
        table = torch.arange(requests * padded // 64, dtype=torch.int32).view(requests, -1)
        rest = cache.view(-1, 64, 576), lengths, table, 576**-0.5
        for queries, heads in product((1, 2), (16, 32, 64, 128)):
            q = torch.randn(requests, queries, heads, 576, dtype=dtype)
            out, due = (kernel(q, *rest).double() for kernel in (bench.target, latents.reference))
            assert (out - due).square().sum() < 1e-5 * (out**2 + due**2).sum(), "not similar"


def sparse_mla(bench):
    """Its one token has one id, 0, and then 127 that are skipped."""
    for dtype in (torch.float16, torch.bfloat16):
        q, kv = torch.randn(1, 64, 576, dtype=dtype), torch.randn(256, 576, dtype=dtype)
        args = q, kv, -torch.arange(128, dtype=torch.int32).clamp(max=1)[None], 576**-0.5
        close(bench.target(*args), sparse_latents.reference(*args), 1e-2, 1e-2)
