"""Paged attention: vLLM's builds of FlashAttention, and FlashInfer."""

from typing import Any

import torch

from kernelfuzz._ops.adapter import HOPPER, NVIDIA, Adapter
from kernelfuzz._ops.attention.adapters._terms import ALIGNED, ON_FLASHINFER, ON_VLLM, SOME
from kernelfuzz._ops.declare import target

_CUDA: dict[str, Any] = {"devices": ("cuda",), "layouts": ALIGNED, "reads_padding": True}
_FLASH_SIZES = {"B": SOME, "T": SOME, "P": range(16, 2**31, 16), "D": range(8, 257, 8)}
_FLASH_OPTIONS = ("window", "causal", "softcap", "return_lse")


@target("paged_attention", options=(*_FLASH_OPTIONS, "alibi"), sizes=_FLASH_SIZES, **_CUDA)
def flash_attn2(
    q: Any, k: Any, v: Any, starts: Any, lengths: Any, table: Any, scale: float, **options: Any
) -> Any:
    from vllm.vllm_flash_attn.flash_attn_interface import flash_attn_varlen_func

    causal, reach = options.get("causal", True), options.get("window", 0) - 1
    out, lse = flash_attn_varlen_func(
        *(q, k, v, int(starts.diff().max()), starts, int(lengths.max()), None, lengths),
        softmax_scale=scale,
        causal=causal,
        window_size=[reach, min(reach, 0) if causal else reach],
        softcap=options.get("softcap", 0.0),
        alibi_slopes=options.get("alibi"),
        block_table=table,
        return_softmax_lse=True,
        fa_version=2,
    )
    return (out, lse.T) if options.get("return_lse") else out


def _sinks_fit(q: Any, *args: Any, sinks: Any = None, **options: Any) -> bool:
    # It takes up to 64 sinks, in bf16.
    return sinks is None or (len(sinks) <= 64 and bool((sinks == sinks.bfloat16()).all()))


@target(
    "paged_attention",
    accepts=_sinks_fit,
    options=(*_FLASH_OPTIONS, "sinks", "splits"),
    sizes=_FLASH_SIZES,
    **_CUDA,
)
def flash_attn3(
    q: Any, k: Any, v: Any, starts: Any, lengths: Any, table: Any, scale: float, **options: Any
) -> Any:
    from vllm.vllm_flash_attn.flash_attn_interface import flash_attn_varlen_func

    behind = options.get("window", 0) - 1
    ahead = min(behind, 0) if options.get("causal", True) else behind
    out, lse = flash_attn_varlen_func(
        *(q, k, v, int(starts.diff().max()), starts, int(lengths.max())),
        seqused_k=lengths,
        block_table=table,
        softmax_scale=scale,
        softcap=options.get("softcap", 0.0),
        causal=options.get("causal", True),
        window_size=[behind, ahead],
        s_aux=options["sinks"].bfloat16() if "sinks" in options else None,
        num_splits=options.get("splits", 0),
        fa_version=3,
        return_softmax_lse=True,
    )
    return (out, lse.T) if options.get("return_lse") else out


_FLASHINFER: dict[str, Any] = {**_CUDA, "sizes": {"B": SOME, "T": SOME, "D": (64, 128, 256)}}


def _prefill_takes(q: Any, k: Any, v: Any, starts: Any, lengths: Any, *_: Any, **kw: Any) -> bool:
    # Its window has only a left side, and a request has at least one block.
    return bool(lengths.all()) and (kw.get("causal", True) or "window" not in kw)


@target("paged_attention", accepts=_prefill_takes, options=_FLASH_OPTIONS, **_FLASHINFER)
def flashinfer_prefill(
    q: Any, k: Any, v: Any, starts: Any, lengths: Any, table: Any, scale: float, **options: Any
) -> Any:
    from flashinfer.prefill import BatchPrefillWithPagedKVCacheWrapper

    page, kv_heads = k.shape[1:3]
    used = torch.arange(table.shape[1], device=q.device) * page < lengths[:, None]
    wrapper = BatchPrefillWithPagedKVCacheWrapper(q.new_zeros(2**29, dtype=torch.uint8))
    wrapper.plan(
        *(starts, torch.nn.functional.pad(used.sum(1).cumsum(0).int(), (1, 0)), table[used]),
        *((lengths - 1) % page + 1, q.shape[1], kv_heads, q.shape[2], page),
        causal=options.get("causal", True),
        sm_scale=scale,
        window_left=options.get("window", 0) - 1,
        logits_soft_cap=options.get("softcap"),
        q_data_type=q.dtype,
    )
    out, lse = wrapper.run(q, (k, v), return_lse=True)
    return (out, lse * 0.6931471805599453) if options.get("return_lse") else out  # it is in base 2


@target(
    "paged_attention",
    query_lens=(1,),
    options=("window", "softcap", "return_lse"),
    **_FLASHINFER,
)
def flashinfer_decode(
    q: Any, k: Any, v: Any, starts: Any, lengths: Any, table: Any, scale: float, **options: Any
) -> Any:
    from flashinfer.decode import BatchDecodeWithPagedKVCacheWrapper

    page, kv_heads = k.shape[1:3]
    blocks = (lengths + page - 1) // page
    # Its kernel without tensor cores is built for a few ratios of heads only.
    wrapper = BatchDecodeWithPagedKVCacheWrapper(
        q.new_zeros(2**29, dtype=torch.uint8),
        use_tensor_cores=q.shape[1] // kv_heads not in (1, 2, 3, 4, 8),
    )
    wrapper.plan(
        torch.nn.functional.pad(blocks.cumsum(0).int(), (1, 0)),
        table[torch.arange(table.shape[1], device=q.device) < blocks[:, None]],
        *(lengths - (blocks - 1) * page, q.shape[1], kv_heads, q.shape[2], page),
        q_data_type=q.dtype,
        logits_soft_cap=options.get("softcap"),
        window_left=options.get("window", 0) - 1,
        sm_scale=scale,
    )
    out, base_2 = wrapper.run(q, (k, v), return_lse=True)
    return (out, base_2 * 0.6931471805599453) if options.get("return_lse") else out


_FLASH = "vllm.vllm_flash_attn.flash_attn_interface"
_NARROW = "run on an H100 at 0.35.0, with heads of up to 64"
ADAPTERS = [
    Adapter("vllm.flash_attn2", flash_attn2, _FLASH, _NARROW, NVIDIA),
    Adapter("vllm.flash_attn3", flash_attn3, _FLASH, ON_VLLM, HOPPER),
    Adapter("flashinfer.prefill", flashinfer_prefill, "flashinfer.prefill", ON_FLASHINFER, NVIDIA),
    Adapter("flashinfer.decode", flashinfer_decode, "flashinfer.decode", ON_FLASHINFER, NVIDIA),
]
