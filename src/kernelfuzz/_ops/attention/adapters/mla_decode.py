"""MLA decode: the bundled kernel, vLLM, SGLang, FlashMLA and FlashInfer."""

from typing import Any

import torch

from kernelfuzz._ops.adapter import HOPPER, NVIDIA, Adapter
from kernelfuzz._ops.attention.adapters._terms import (
    BUNDLED,
    ON_FLASHINFER,
    ON_SGLANG,
    ON_VLLM,
    PACKED,
    SOME,
    STRIDED,
)
from kernelfuzz._ops.declare import target


@target(
    "mla_decode",
    options=("window", "causal", "splits", "return_lse"),
    wild_unused_ids=True,
    **BUNDLED,
)
def bundled(*args: Any, **options: Any) -> Any:
    from kernelfuzz.kernels.mla_decode import mla_decode

    return mla_decode(*args, **options)


_TRITON: dict[str, Any] = {"sizes": {"B": SOME}, "deterministic": True, "nan_padding": True}


def _vllm_takes(q: Any, *args: Any, causal: bool = True, **options: Any) -> bool:
    # Its window is a row's last keys, which is the query's window only if the row ends there.
    return causal or "window" not in options or q.shape[1] == 1


@target(
    "mla_decode",
    accepts=_vllm_takes,
    options=("window", "causal", "splits", "return_lse"),
    layouts=STRIDED,
    empty_rows="ignored",
    **_TRITON,
)
def vllm_decode(q: Any, cache: Any, lengths: Any, table: Any, scale: float, **options: Any) -> Any:
    from vllm.v1.attention.ops.triton_decode_attention import decode_attention_fwd

    q = q if q.stride(0) < 2**20 else q.contiguous()  # only its cache offsets have 64 bits
    # As in its backend, each query is a request of its own.
    (batch, n, heads), splits = q.shape[:3], options.get("splits", 4)
    steps = torch.arange(1 - n, 1, device=q.device).int() * options.get("causal", True)
    out, lse = q.new_empty(batch, n, heads, 512), q.new_empty(q.shape[:3], dtype=torch.float32)
    decode_attention_fwd(
        *(q.flatten(0, 1), cache[:, :, None], cache[:, :, None, :512]),
        *(out.flatten(0, 1), lse.flatten(0, 1), table.repeat_interleave(n, 0)),
        (lengths[:, None] + steps).flatten().clamp(min=0),
        *(lse.new_empty(batch * n, heads, splits, 513), splits, scale, cache.shape[1]),
        is_mla=True,
        sliding_window=options.get("window"),
    )
    return (out, lse) if options.get("return_lse") else out


@target(
    "mla_decode", options=("splits", "return_lse"), layouts=STRIDED, empty_rows="zero", **_TRITON
)
def vllm_verify(q: Any, cache: Any, lengths: Any, table: Any, scale: float, **options: Any) -> Any:
    from vllm.v1.attention.ops.triton_decode_attention import decode_attention_fwd_verify

    rows, splits = q.flatten(0, 1), options.get("splits", 4)
    out, lse = q.new_empty(*rows.shape[:2], 512), q.new_empty(rows.shape[:2], dtype=torch.float32)
    decode_attention_fwd_verify(
        *(rows, cache[:, :, None], cache[:, :, None, :512], out, lse, table, lengths, None),
        *(q.shape[1], lse.new_empty(*lse.shape, splits, 513), splits, scale, cache.shape[1]),
    )
    out, lse = out.unflatten(0, q.shape[:2]), lse.view(q.shape[:3])
    return (out, lse) if options.get("return_lse") else out


@target(
    "mla_decode",
    options=("splits",),
    layouts=(*PACKED, "offset"),
    empty_rows="ignored",
    sizes={"B": SOME, "n": (1,)},
    deterministic=True,
    nan_padding=True,
)
def sglang(q: Any, cache: Any, lengths: Any, table: Any, scale: float, splits: int = 8) -> Any:
    from sglang.kernels.ops.attention.decode_attention import decode_attention_fwd

    (batch, _, heads), page = q.shape[:3], cache.shape[1]
    keys = cache.flatten(0, 1)[:, None]
    slots = (table.long()[..., None] * page + torch.arange(page, device=q.device)).flatten(1)
    used = torch.arange(slots.shape[1], device=q.device) < lengths[:, None]
    out, lse = q.new_empty(batch, heads, 512), q.new_empty(batch, heads, splits).float()
    decode_attention_fwd(
        *(q[:, 0], keys, keys[..., :512], out),
        *(torch.nn.functional.pad(lengths.cumsum(0).int(), (1, 0)), slots[used]),
        *(lse.new_empty(*lse.shape, 512), lse, torch.full_like(lengths, splits), splits),
        *(scale, 1.0, 1.0),
        has_mla=True,
        page_size=page,
    )
    return out[:, None]


_CUDA: dict[str, Any] = {
    "devices": ("cuda",),
    "options": ("causal", "return_lse"),
    "layouts": PACKED,
    "reads_padding": True,
}


@target("mla_decode", sizes={"B": SOME, "P": (64,)}, **_CUDA)
def flashmla(q: Any, cache: Any, lengths: Any, table: Any, scale: float, **options: Any) -> Any:
    from vllm.third_party.flashmla import flash_mla_interface as flash_mla

    out, lse = flash_mla.flash_mla_with_kvcache(
        *(q, cache[:, :, None], table, lengths, 512, *flash_mla.get_mla_metadata()),
        softmax_scale=scale,
        causal=options.get("causal", True),
    )
    return (out, lse.transpose(1, 2)) if options.get("return_lse") else out


@target("mla_decode", sizes={"B": SOME}, **_CUDA)
def flashinfer(q: Any, cache: Any, lengths: Any, table: Any, scale: float, **options: Any) -> Any:
    from flashinfer.mla import BatchMLAPagedAttentionWrapper, MLAPlanMetadata

    (batch, n, heads), page = q.shape[:3], cache.shape[1]
    starts = torch.arange(batch + 1, dtype=torch.int32, device=q.device) * n
    used = torch.arange(table.shape[1], device=q.device) * page < lengths[:, None]
    ends = torch.nn.functional.pad(used.sum(1).cumsum(0).int(), (1, 0))
    wrapper = BatchMLAPagedAttentionWrapper(q.new_zeros(2**28, dtype=torch.uint8))
    wrapper.plan(
        metadata=MLAPlanMetadata.csr(starts, ends, table[used], lengths),
        num_heads=heads,
        head_dim_ckv=512,
        head_dim_kpe=64,
        page_size=page,
        causal=options.get("causal", True),
        sm_scale=scale,
        q_data_type=q.dtype,
        kv_data_type=q.dtype,
        lse_mode="basee",
    )
    out, lse = wrapper.run(
        query=q.flatten(0, 1), kv_cache=cache, return_lse=True, return_lse_base_on_e=True
    )
    out = out.unflatten(0, (batch, n))
    return (out, lse.unflatten(0, (batch, n))) if options.get("return_lse") else out


_VLLM = "vllm.v1.attention.ops.triton_decode_attention"
ADAPTERS = [
    Adapter("bundled", bundled, "kernelfuzz.kernels.mla_decode", "run on an H100"),
    Adapter("vllm.decode", vllm_decode, _VLLM, ON_VLLM),
    Adapter("vllm.verify", vllm_verify, f"{_VLLM}:decode_attention_fwd_verify", ON_VLLM),
    Adapter("sglang", sglang, "sglang.kernels.ops.attention.decode_attention", ON_SGLANG),
    Adapter(
        "vllm.flashmla", flashmla, "vllm.third_party.flashmla.flash_mla_interface", ON_VLLM, HOPPER
    ),
    Adapter("flashinfer", flashinfer, "flashinfer.mla:MLAPlanMetadata", ON_FLASHINFER, NVIDIA),
]
