"""vLLM's tests of its merge and its cache write."""

from itertools import product

import torch
from scoring.upstream.bench import close

_MERGED_TOKENS = (256, 512, 613, 1024, 1536, 4096)
_HEADS, _HEAD_SIZES = (4, 8, 16, 32, 48, 64), (32, 48, 64, 96, 128, 256)
_TOLERANCES = {torch.float16: 1e-3, torch.bfloat16: 1e-2}  # relative


def _state(shape, dtype, empty):
    values = torch.randn(shape, dtype=dtype).masked_fill(empty[..., None], 0)
    return values, torch.randn(shape[:2]).masked_fill(empty, -torch.inf)


def merge_states(bench):
    """A tenth of either side's states are empty, but never both of a row."""
    for heads, size, (dtype, rtol) in product(_HEADS, _HEAD_SIZES, _TOLERANCES.items()):
        for tokens, _ in bench.shapes(_MERGED_TOKENS, (heads * size,)):
            shape, chance = (tokens, heads, size), torch.rand(tokens, heads)
            (a, a_lse), (b, b_lse) = (_state(shape, dtype, e) for e in (chance < 0.1, chance > 0.9))
            due_lse = torch.logaddexp(a_lse, b_lse)
            due = (a_lse - due_lse).exp()[..., None] * a + (b_lse - due_lse).exp()[..., None] * b
            out, lse = bench.target(a, a_lse, b, b_lse)
            close(out, due.to(dtype), rtol, 1e-3)
            close(lse, due_lse, rtol, 1e-3)


def _interleaved_caches(blocks, block_size, heads, size, dtype, heads_first):
    inner = (heads, block_size) if heads_first else (block_size, heads)
    both = (torch.rand(blocks, 2, *inner, size) - 0.5).to(dtype)
    return (both.transpose(2, 3) if heads_first else both).unbind(1)


def cache_write(bench):
    """21 tokens of a fused projection go to random slots. None of them is padding."""
    kinds = (False, True) if "k_scale" in bench.contract.options else (False,)
    for size, block_size, fp8, heads_first in product((64, 80, 256), (8, 16, 32), kinds, (0, 1)):
        for blocks, _ in bench.shapes((512, 5000), (block_size * 8 * size,)):
            _, k, v = torch.randn(21, 3, 8, size, dtype=torch.bfloat16).unbind(1)
            dtype = torch.float8_e4m3fn if fp8 else k.dtype
            caches = _interleaved_caches(blocks, block_size, 8, size, dtype, heads_first)
            slots = torch.randperm(blocks * block_size)[:21]
            scales = [float(tokens.amax()) / 64 if fp8 else 1 for tokens in (k, v)]
            dues = [cache.float() * scale for cache, scale in zip(caches, scales, strict=True)]
            options = {"k_scale": scales[0], "v_scale": scales[1]} if fp8 else {}
            bench.target(k, v, *caches, slots, **options)
            for tokens, cache, scale, due in zip((k, v), caches, scales, dues, strict=True):
                due[slots // block_size, slots % block_size] = tokens.float()
                close(cache.float() * scale, due, *((0.1, 1e-3) if fp8 else (1.6e-2, 1e-5)))
