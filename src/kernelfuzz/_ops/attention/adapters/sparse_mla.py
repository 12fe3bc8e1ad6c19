"""Sparse MLA: the bundled kernel, vLLM, SGLang and FlashMLA."""

from typing import Any

import torch

from kernelfuzz._ops.adapter import HOPPER, Adapter
from kernelfuzz._ops.attention.adapters._terms import (
    BUNDLED,
    ON_SGLANG,
    ON_VLLM,
    PACKED,
    SOME,
    STRIDED,
)
from kernelfuzz._ops.declare import target


@target("sparse_mla", options=("sinks", "return_lse"), **BUNDLED)
def bundled(*args: Any, **options: Any) -> Any:
    from kernelfuzz.kernels.sparse_mla import sparse_mla

    return sparse_mla(*args, **options)


@target(
    "sparse_mla",
    dtypes=(torch.bfloat16,),
    options=("sinks", "return_lse"),
    sizes={"T": SOME, "k": range(16, 2**31, 16)},
    layouts=STRIDED,
    nan_padding=True,
    deterministic=True,
)
def vllm_triton(
    q: Any, kv: Any, ids: Any, scale: float, sinks: Any = None, return_lse: bool = False
) -> Any:
    from vllm.v1.attention.ops.xpu_mla_sparse import triton_bf16_mla_sparse_interface

    # No server lays its queries or ids 2³¹ elements apart, as it may a cache's rows.
    q, ids = (x if x.stride(0) < 2**20 else x.contiguous() for x in (q, ids))
    out, _, lse = triton_bf16_mla_sparse_interface(
        q, kv[:, None], ids[:, None], scale, block_dpe=q.shape[2] - 512, attn_sink=sinks
    )
    return (out, lse) if return_lse else out


@target(
    "sparse_mla",
    dtypes=(torch.bfloat16,),
    sizes={"T": SOME, "D": (576,), "H": (*range(1, 17), 32, 64, 128), "k": SOME},
    devices=("cuda",),  # it asks the GPU for its size
    layouts=(*PACKED, "offset"),
    nan_padding=True,
)
def sglang(q: Any, kv: Any, ids: Any, scale: float) -> Any:
    from sglang.kernels.ops.attention.dsa.triton_sparse_mla import triton_sparse_mla_fwd

    return triton_sparse_mla_fwd(q[..., :512], q[..., 512:], kv[:, None], ids[:, None], scale)[0]


@target(
    "sparse_mla",
    dtypes=(torch.bfloat16,),
    options=("sinks", "return_lse"),
    sizes={"T": SOME, "H": (8, 16, 32, 64, 128), "k": range(128, 2**31, 128)},
    devices=("cuda",),
    layouts=PACKED,
    reads_padding=True,
)
def flashmla(
    q: Any, kv: Any, ids: Any, scale: float, sinks: Any = None, return_lse: bool = False
) -> Any:
    from vllm.third_party.flashmla.flash_mla_interface import flash_mla_sparse_fwd

    out, _, lse = flash_mla_sparse_fwd(q, kv[:, None], ids[:, None], scale, attn_sink=sinks)
    return (out, lse) if return_lse else out


ADAPTERS = [
    Adapter("bundled", bundled, "kernelfuzz.kernels.sparse_mla", "run on an H100"),
    Adapter("vllm.triton", vllm_triton, "vllm.v1.attention.ops.xpu_mla_sparse", ON_VLLM),
    Adapter("sglang", sglang, "sglang.kernels.ops.attention.dsa.triton_sparse_mla", ON_SGLANG),
    Adapter(
        "vllm.flashmla", flashmla, "vllm.third_party.flashmla.flash_mla_interface", ON_VLLM, HOPPER
    ),
]
