"""Paged MQA logits: the bundled kernel, DeepGEMM and aiter."""

import importlib.util
from typing import Any

import torch

from kernelfuzz._ops.adapter import AITER_SOURCE, AMD, Adapter, native_fp8
from kernelfuzz._ops.declare import target
from kernelfuzz._ops.indexing.adapters.mqa_logits import BUNDLED, deep_gemm_adapter
from kernelfuzz.oracles.formats import FP8


@target(
    "paged_mqa_logits",
    dtypes=FP8,
    options=("clean_logits", "preshuffled", "chunk"),
    wild_unused_ids=True,
    **BUNDLED,
)
def bundled(*args: Any, **options: Any) -> Any:
    from kernelfuzz.kernels.paged_mqa_logits import paged_mqa_logits

    return paged_mqa_logits(*args, **options)


def _deep_gemm_takes(q: Any, cache: Any, *args: Any) -> bool:
    # Only vLLM's copy has Hopper kernels for next_n=4 and for blocks of 32.
    vendored = importlib.util.find_spec("deep_gemm") is None
    return vendored or (q.shape[1] <= 2 and cache.shape[1] == 64)


@target(
    "paged_mqa_logits",
    accepts=_deep_gemm_takes,
    sizes={"B": range(1, 2**31), "n": (1, 2, 4), "H": (32, 64), "P": (32, 64)},
    devices=("cuda",),
    layouts=("huge_batch",),
    reads_padding=True,
    deterministic=True,
)
def deep_gemm(q: Any, cache: Any, weights: Any, lengths: Any, table: Any, max_len: int) -> Any:
    try:
        import deep_gemm
    except ModuleNotFoundError:
        from vllm.third_party import deep_gemm

    next_n = q.shape[1]
    steps = torch.arange(1 - next_n, 1, dtype=torch.int32, device=q.device)
    ends = (lengths[:, None] + steps).clamp(min=0)
    units = deep_gemm.get_num_sms() // (2 if next_n == 4 else 1)  # next_n=4 runs on pairs of SMs
    schedule = deep_gemm.get_paged_mqa_logits_metadata(ends, cache.shape[1], units)
    return deep_gemm.fp8_fp4_paged_mqa_logits(
        (q, None), cache, weights, ends, table, schedule, max_len
    )


def _aiter_takes(q: Any, cache: Any, *args: Any, preshuffled: bool = False, **options: Any) -> bool:
    # It reads the bytes as the GPU's own FP8, and only its preshuffled path knows about blocks.
    return q.dtype == native_fp8(q.device) and (preshuffled or cache.shape[1] == 1)


@target(
    "paged_mqa_logits",
    accepts=_aiter_takes,
    dtypes=FP8,
    options=("preshuffled", "chunk"),
    sizes={"B": range(1, 2**31), "H": (16, 32, 64), "chunk": (64, 128, 256)},
    devices=("cuda",),
    layouts=(),
    cleans=True,
)
def aiter(
    q: Any,
    cache: Any,
    weights: Any,
    lengths: Any,
    table: Any,
    max_len: int,
    preshuffled: bool = False,
    chunk: int = 256,
) -> Any:
    from aiter.ops.triton.attention.pa_mqa_logits import deepgemm_fp8_paged_mqa_logits

    out = torch.full((len(weights), max_len), -torch.inf, device=q.device)
    options = {"Preshuffle": preshuffled, "KVBlockSize": cache.shape[1], "ChunkK": chunk}
    deepgemm_fp8_paged_mqa_logits(q, cache, weights, out, lengths, table, max_len, **options)
    return out


ADAPTERS = [
    Adapter("bundled", bundled, "kernelfuzz.kernels.paged_mqa_logits", "run on an H200"),
    deep_gemm_adapter(deep_gemm, "fp8_fp4_paged_mqa_logits"),
    Adapter("aiter", aiter, "aiter.ops.triton.attention.pa_mqa_logits", AITER_SOURCE, AMD),
]
