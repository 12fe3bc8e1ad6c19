"""Paged attention: vLLM's Triton kernels, called as its backends call them."""

from typing import Any

import torch

from kernelfuzz._ops.adapter import Adapter
from kernelfuzz._ops.attention.adapters._terms import ON_VLLM, SOME, STRIDED
from kernelfuzz._ops.declare import target

_OPS = "vllm.v1.attention.ops"
_SIZES = {"B": SOME, "T": SOME, "P": range(16, 2**31, 16)}
_TERMS: dict[str, Any] = {"layouts": STRIDED, "deterministic": True, "nan_padding": True}
_FP8 = ("k_scale", "v_scale")


@target(
    "paged_attention",
    options=("window", "causal", "softcap", "alibi", "sinks", "splits", *_FP8),
    sizes={**_SIZES, "D": range(32, 513)},
    reads_padding=True,
    **_TERMS,
)
def unified(
    q: Any, k: Any, v: Any, starts: Any, lengths: Any, table: Any, scale: float, **options: Any
) -> Any:
    from vllm.v1.attention.ops.triton_unified_attention import KVQuantMode, unified_attention

    (tokens, heads, head_size), (page, kv_heads) = q.shape, k.shape[1:3]
    segments = 1 << (options.get("splits", 16) - 1).bit_length()
    scratch = q.new_empty(2, tokens, heads, segments, dtype=torch.float32)
    partial = scratch.new_empty(tokens, heads, segments, 1 << (head_size - 1).bit_length())
    out = q.new_empty(q.shape)
    unified_attention(
        *(q, k, v, out, starts, int(starts.diff().max()), lengths, int(lengths.max()), scale),
        causal=options.get("causal", True),
        window_size=(options.get("window", 0) - 1, 0),
        # It reads whole tiles of entries, so vLLM pads its tables to a multiple of 128 tokens.
        block_table=torch.nn.functional.pad(table, (0, -(-128 // page))),
        softcap=options.get("softcap", 0),
        q_descale=None,
        k_descale=scratch.new_tensor(options.get("k_scale", 1.0)),
        v_descale=scratch.new_tensor(options.get("v_scale", 1.0)),
        seq_threshold_3D=128 // kv_heads if segments > 1 else None,
        num_par_softmax_segments=segments,
        softmax_segm_output=partial,
        softmax_segm_max=scratch[0],
        softmax_segm_expsum=scratch[1],
        alibi_slopes=options.get("alibi"),
        sinks=options.get("sinks"),
        kv_quant_mode=KVQuantMode.NONE if k.dtype == q.dtype else KVQuantMode.FP8_PER_TENSOR,
    )
    return out


@target(
    "paged_attention",
    query_lens=(1,),
    options=("window", "softcap", "splits", "return_lse", *_FP8),
    sizes={"B": SOME, "T": SOME, "D": range(16, 513)},
    **_TERMS,
)
def decode(
    q: Any, k: Any, v: Any, starts: Any, lengths: Any, table: Any, scale: float, **options: Any
) -> Any:
    from vllm.v1.attention.ops.triton_decode_attention import decode_attention_fwd

    q = q if q.stride(0) < 2**20 else q.contiguous()  # only its cache offsets have 64 bits
    splits = options.get("splits", 4)
    out, lse = q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)
    partial = lse.new_empty(*lse.shape, splits, q.shape[2] + 1)
    decode_attention_fwd(
        *(q, k, v, out, lse, table.contiguous(), lengths, partial, splits, scale, k.shape[1]),
        logit_cap=options.get("softcap", 0.0),
        k_scale=lse.new_tensor(options.get("k_scale", 1.0)),
        v_scale=lse.new_tensor(options.get("v_scale", 1.0)),
        sliding_window=options.get("window"),
    )
    return (out, lse) if options.get("return_lse") else out


# The ROCm backend's head sizes. Its caches are [blocks, G, D/16, P, 16] and [blocks, G, D, P].
_ROCM: dict[str, Any] = {
    **_TERMS,
    "options": ("window", "causal", "alibi", "sinks", *_FP8),
    "sizes": {**_SIZES, "D": (32, 64, 80, 96, 128, 160, 192, 224, 256)},
    "reads_padding": True,
}


@target("paged_attention", **_ROCM)
def prefix_prefill(
    q: Any, k: Any, v: Any, starts: Any, lengths: Any, table: Any, scale: float, **options: Any
) -> Any:
    from vllm.v1.attention.ops.prefix_prefill import context_attention_fwd

    q = q if q.stride(0) < 2**20 else q.contiguous()  # only its cache offsets have 64 bits
    # The queries' own keys and values are passed apart from the cache, and unquantised.
    request = torch.repeat_interleave(starts.diff()).long()
    position = torch.arange(len(q), device=q.device) + (lengths - starts[1:])[request]
    slots = table[request, position // k.shape[1]], position % k.shape[1]
    scales = [torch.tensor(options.get(f"{x}_scale", 1.0), device=q.device) for x in "kv"]
    new_k, new_v = ((x[slots].float() * s).to(q.dtype) for x, s in zip((k, v), scales, strict=True))
    out = q.new_empty(q.shape)
    context_attention_fwd(
        *(q, new_k, new_v, out, "auto" if k.dtype == q.dtype else "fp8"),
        *(k.unflatten(3, (-1, 16)).permute(0, 2, 3, 1, 4), v.permute(0, 2, 3, 1)),
        torch.nn.functional.pad(table, (0, -(-128 // k.shape[1]))),
        *(starts, lengths, int(lengths.max()), int(starts.diff().max()), *scales),
        alibi_slopes=options.get("alibi"),
        sliding_window=options.get("window"),
        sm_scale=scale,
        sinks=options.get("sinks"),
        causal=options.get("causal", True),
    )
    return out


def _wrapper_takes(q: Any, k: Any, v: Any, starts: Any, *args: Any, **options: Any) -> bool:
    # It reads the new keys from the cache, as for a layer that shares one. ALiBi's prefill cannot.
    return "alibi" not in options or int(starts.diff().max()) == 1


@target(
    "paged_attention", accepts=_wrapper_takes, devices=("cuda",), **_ROCM | {"layouts": ("fenced",)}
)
def chunked_prefill(
    q: Any, k: Any, v: Any, starts: Any, lengths: Any, table: Any, scale: float, **options: Any
) -> Any:
    from vllm.v1.attention.ops.chunked_prefill_paged_decode import chunked_prefill_paged_decode

    # It chooses between prefix_prefill and two decode kernels, one of which needs packed caches.
    packed_k = k.unflatten(3, (-1, 16 // k.itemsize)).permute(0, 2, 3, 1, 4).contiguous()
    out = q.new_empty(q.shape)
    chunked_prefill_paged_decode(
        *(q, None, None, out, "auto" if k.dtype == q.dtype else "fp8"),
        *(packed_k, v.permute(0, 2, 3, 1).contiguous()),
        torch.nn.functional.pad(table, (0, -(-128 // k.shape[1]))),
        *(starts, lengths, int(lengths.max()), int(starts.diff().max())),
        k_scale=torch.tensor(options.get("k_scale", 1.0), device=q.device),
        v_scale=torch.tensor(options.get("v_scale", 1.0), device=q.device),
        alibi_slopes=options.get("alibi"),
        sliding_window=options.get("window"),
        sm_scale=scale,
        sinks=options.get("sinks"),
        causal=options.get("causal", True),
    )
    return out


ADAPTERS = [
    Adapter("vllm.unified", unified, f"{_OPS}.triton_unified_attention", ON_VLLM),
    Adapter("vllm.decode", decode, f"{_OPS}.triton_decode_attention", ON_VLLM),
    Adapter("vllm.prefix_prefill", prefix_prefill, f"{_OPS}.prefix_prefill", ON_VLLM),
    Adapter(
        "vllm.chunked_prefill", chunked_prefill, f"{_OPS}.chunked_prefill_paged_decode", ON_VLLM
    ),
]
