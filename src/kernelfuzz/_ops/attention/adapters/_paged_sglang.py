"""Paged attention: SGLang's Triton kernels.

They take a list of slots for each request. FP8 caches are left out, because these kernels then
round the query and the weights to FP8, which the bound does not allow.
"""

from typing import Any

import torch

from kernelfuzz._ops.adapter import Adapter
from kernelfuzz._ops.attention.adapters._terms import ON_SGLANG, PACKED, SOME
from kernelfuzz._ops.declare import target

_OPS = "sglang.kernels.ops.attention"
_TERMS: dict[str, Any] = {
    "layouts": (*PACKED, "offset", "padded", "inner_padded", "shared"),
    "deterministic": True,
    "nan_padding": True,
    # It takes window - 1, and 0 for no window.
    "sizes": {"B": SOME, "T": SOME, "D": range(16, 513), "window": range(2, 2**31)},
}


@target("paged_attention", query_lens=(1,), options=("softcap", "sinks", "splits"), **_TERMS)
def decode(
    q: Any, k: Any, v: Any, starts: Any, lengths: Any, table: Any, scale: float, **options: Any
) -> Any:
    from sglang.kernels.ops.attention.decode_attention import decode_attention_fwd

    page, splits = k.shape[1], options.get("splits", 8)
    positions = torch.arange(table.shape[1] * page, device=q.device)
    slots = table.long()[:, positions // page] * page + positions % page
    ends = torch.nn.functional.pad(lengths.cumsum(0).int(), (1, 0))
    out, lse = q.new_empty(q.shape), q.new_empty(*q.shape[:2], splits, dtype=torch.float32)
    decode_attention_fwd(
        *(q, k.flatten(0, 1), v.flatten(0, 1), out, ends, slots[positions < lengths[:, None]]),
        *(lse.new_empty(*lse.shape, q.shape[2]), lse, torch.full_like(lengths, splits), splits),
        *(scale, 1.0, 1.0, options.get("softcap", 0.0), options.get("sinks")),
        page_size=page,
    )
    return out


@target("paged_attention", query_lens=(1,), options=("window",), **_TERMS)
def window_decode(
    q: Any, k: Any, v: Any, starts: Any, lengths: Any, table: Any, scale: float, window: int = 2**30
) -> Any:
    from types import SimpleNamespace

    from sglang.kernels.ops.attention.decode_attention import decode_attention_fwd
    from sglang.srt.layers.attention.triton_backend import update_sliding_window_buffer

    # The decode kernel has no window. The backend chooses the keys, from the window - 1 that a
    # model states. This stands in for the server's look-up of their slots.
    def look_up(plan: Any, seq_lens: Any, out: Any, kv_start_idx: Any, **others: Any) -> bool:
        request = torch.repeat_interleave(seq_lens).long()
        shift = kv_start_idx + seq_lens - seq_lens.cumsum(0)
        position = torch.arange(len(out), device=out.device) + shift[request]
        out.copy_(table[request, position // k.shape[1]] * k.shape[1] + position % k.shape[1])
        return True

    translator = SimpleNamespace(pack_read_stream=look_up, window_kv_kind=None, window_storage=None)
    ends, slots, _, _ = update_sliding_window_buffer(
        torch.zeros_like(starts), translator, None, None, window - 1, lengths, len(q), q.device
    )
    out, lse = q.new_empty(q.shape), q.new_empty(*q.shape[:2], 1, dtype=torch.float32)
    decode_attention_fwd(
        *(q, k.flatten(0, 1), v.flatten(0, 1), out, ends, slots),
        *(lse.new_empty(*lse.shape, q.shape[2]), lse, torch.ones_like(lengths), 1, scale, 1.0, 1.0),
    )
    return out


_EXTEND = ("window", "causal", "softcap", "sinks")


@target("paged_attention", options=(*_EXTEND, "return_lse"), reads_padding=True, **_TERMS)
def extend(
    q: Any, k: Any, v: Any, starts: Any, lengths: Any, table: Any, scale: float, **options: Any
) -> Any:
    from sglang.kernels.ops.attention.extend_attention import extend_attention_fwd

    # The queries' own keys are passed apart. Of the others, the backend lists those in the window.
    page, cached = k.shape[1], (lengths - starts.diff())[:, None]
    index = torch.arange(table.shape[1] * page, device=q.device)
    slots = table.long()[:, index // page] * page + index % page
    old = (index < cached) & (index > cached - options.get("window", 2**30))
    new = slots[(index >= cached) & (index < lengths[:, None])]
    k, v = k.flatten(0, 1), v.flatten(0, 1)
    out, lse = q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)
    extend_attention_fwd(
        *(q, k[new], v[new], out, k, v, starts),
        *(torch.nn.functional.pad(old.sum(1).cumsum(0).int(), (1, 0)), slots[old]),
        *(None, options.get("causal", True), None, int(starts.diff().max()), 1.0, 1.0, scale),
        logit_cap=options.get("softcap", 0.0),
        sliding_window_size=options.get("window", 0) - 1,
        sinks=options.get("sinks"),
        lse_extend=lse if options.get("return_lse") else None,
        page_size=page,
    )
    return (out, lse) if options.get("return_lse") else out


@target("paged_attention", options=_EXTEND, reads_padding=True, **_TERMS)
def extend_unified(
    q: Any, k: Any, v: Any, starts: Any, lengths: Any, table: Any, scale: float, **options: Any
) -> Any:
    from sglang.kernels.ops.attention.extend_attention import extend_attention_fwd_unified

    counts, page = starts.diff(), k.shape[1]
    first = (lengths - counts - options.get("window", 2**30) + 1).clamp(min=0)
    places = torch.arange(table.shape[1] * page, device=q.device)
    listed = (places >= first[:, None]) & (places < lengths[:, None])
    out = q.new_empty(q.shape)
    extend_attention_fwd_unified(
        *(q, out, k.flatten(0, 1), v.flatten(0, 1), 1.0, 1.0, starts),
        torch.nn.functional.pad((lengths - first).cumsum(0).int(), (1, 0)),
        (table.long()[:, places // page] * page + places % page)[listed],
        *(lengths - counts - first, int(counts.max())),
        sm_scale=scale,
        logit_cap=options.get("softcap", 0.0),
        is_causal=options.get("causal", True),
        sliding_window_size=options.get("window", 0) - 1,
        sinks=options.get("sinks"),
        window_start_pos=first,
        page_size=page,
    )
    return out


ADAPTERS = [
    Adapter("sglang.decode", decode, f"{_OPS}.decode_attention", ON_SGLANG),
    Adapter(
        "sglang.window_decode",
        window_decode,
        "sglang.srt.layers.attention.triton_backend",
        f"{ON_SGLANG}, without the rest of the backend",
    ),
    Adapter("sglang.extend", extend, f"{_OPS}.extend_attention", ON_SGLANG),
    Adapter("sglang.extend_unified", extend_unified, f"{_OPS}.extend_attention", ON_SGLANG),
]
