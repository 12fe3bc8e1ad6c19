"""Paged MQA logits: the bundled kernel, DeepGEMM and aiter."""

from typing import Any

import torch

from kernelfuzz._ops.adapter import Adapter
from kernelfuzz._ops.declare import target
from kernelfuzz._ops.indexing.adapters.mqa_logits import BUNDLED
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


@target(
    "paged_mqa_logits",
    sizes={"B": range(1, 2**31), "n": (1, 2, 4), "H": (32, 64), "P": (32, 64)},
    devices=("cuda",),
    layouts=("vast",),
    reads_padding=True,
    deterministic=True,
)
def deep_gemm(q: Any, cache: Any, weights: Any, lengths: Any, table: Any, max_len: int) -> Any:
    import deep_gemm

    next_n = q.shape[1]
    steps = torch.arange(1 - next_n, 1, dtype=torch.int32, device=q.device)
    ends = (lengths[:, None] + steps).clamp(min=0)
    # On Hopper, next_n=4 runs on pairs of units.
    paired = next_n == 4 and torch.cuda.get_device_capability()[0] == 9
    units = deep_gemm.get_num_sms() // (2 if paired else 1)
    schedule = deep_gemm.get_paged_mqa_logits_metadata(ends, cache.shape[1], units)
    return deep_gemm.fp8_fp4_paged_mqa_logits(
        (q, None), cache, weights, ends, table, schedule, max_len
    )


def _aiter_takes(q: Any, cache: Any, *args: Any, preshuffled: bool = False, **options: Any) -> bool:
    # It reads the bytes as the GPU's own FP8, and only its preshuffled path knows about blocks.
    is_fnuz = "gfx942" in getattr(torch.cuda.get_device_properties(q.device), "gcnArchName", "")
    return q.dtype == FP8[is_fnuz] and (preshuffled or cache.shape[1] == 1)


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
    Adapter(
        "deep_gemm", deep_gemm, "deep_gemm:fp8_fp4_paged_mqa_logits", "run on an H200 at 2.8.1"
    ),
    Adapter(
        "aiter", aiter, "aiter.ops.triton.attention.pa_mqa_logits", "only checked against source"
    ),
]
