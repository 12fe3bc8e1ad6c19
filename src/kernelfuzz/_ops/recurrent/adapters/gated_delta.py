"""The gated delta rule: the bundled kernel, vLLM, SGLang and FlashInfer."""

from typing import Any

import torch

from kernelfuzz._core.layout import ALL_LAYOUTS
from kernelfuzz._ops.adapter import HOPPER, Adapter
from kernelfuzz._ops.declare import target
from kernelfuzz.oracles.formats import FLOATS

# A server's pool may lie in pages, with a gap after each slot.
_SERVED = ("padded", "shared", "huge_stride", "huge_batch", "fenced")
_TRITON: dict[str, Any] = {"options": ("l2norm",), "layouts": _SERVED}
_CHUNKED: dict[str, Any] = _TRITON | {"sizes": {"K": range(1, 257)}}


@target(
    "gated_delta",
    options=("l2norm",),
    state_dtypes=(torch.float32, *FLOATS),
    channel_gates=True,
    empty_sequences=True,
    sizes={"K": range(1, 1025)},
    layouts=ALL_LAYOUTS,
    deterministic=True,
    graph_capture=True,
)
def bundled(*arguments: Any, **options: Any) -> Any:
    from kernelfuzz.kernels.gated_delta import gated_delta

    return gated_delta(*arguments, **options)


@target("gated_delta", **_CHUNKED)
def vllm_chunked(
    q: Any,
    k: Any,
    v: Any,
    g: Any,
    beta: Any,
    states: Any,
    starts: Any,
    slots: Any,
    scale: float,
    l2norm: bool = False,
) -> Any:
    from vllm.third_party.flash_linear_attention.ops.chunk import chunk_gated_delta_rule

    tokens = (x[None] for x in (q, k, v, g, beta))
    out, final = chunk_gated_delta_rule(
        *tokens, scale, states[slots], True, starts, use_qk_l2norm_in_kernel=l2norm
    )
    states[slots[slots >= 0]] = final[slots >= 0]
    return out[0]


@target("gated_delta", intermediates="fp32", null_slot=0, **_TRITON)
def vllm_recurrent(
    q: Any,
    k: Any,
    v: Any,
    g: Any,
    beta: Any,
    states: Any,
    starts: Any,
    slots: Any,
    scale: float,
    l2norm: bool = False,
) -> Any:
    from vllm.third_party.flash_linear_attention.ops.fused_recurrent import (
        fused_recurrent_gated_delta_rule,
    )

    tokens = (x[None] for x in (q, k, v, g, beta))
    by_token = slots[:, None].repeat(1, int(starts.diff().max()))  # it stores every token's state
    out, _ = fused_recurrent_gated_delta_rule(
        *tokens, scale, states, True, starts, by_token, use_qk_l2norm_in_kernel=l2norm
    )
    return out[0]


@target("gated_delta", devices=("cuda",), **_CHUNKED)
def sglang_chunked(
    q: Any,
    k: Any,
    v: Any,
    g: Any,
    beta: Any,
    states: Any,
    starts: Any,
    slots: Any,
    scale: float,
    l2norm: bool = False,
) -> Any:
    from sglang.kernels.ops.attention.fla.chunk import chunk_gated_delta_rule

    tokens = (x[None] for x in (q, k, v, g, beta))
    out, *_ = chunk_gated_delta_rule(
        *tokens, scale, states, slots, starts, use_qk_l2norm_in_kernel=l2norm
    )
    return out[0]


@target("gated_delta", intermediates="fp32", devices=("cuda",), **_TRITON)
def sglang_recurrent(
    q: Any,
    k: Any,
    v: Any,
    g: Any,
    beta: Any,
    states: Any,
    starts: Any,
    slots: Any,
    scale: float,
    l2norm: bool = False,
) -> Any:
    from sglang.kernels.ops.attention.fla.fused_recurrent import fused_recurrent_gated_delta_rule

    tokens = (x[None] for x in (q, k, v, g, beta))
    out, final = fused_recurrent_gated_delta_rule(
        *tokens, scale, states[slots], True, starts, l2norm
    )
    states[slots[slots >= 0]] = final[slots >= 0]
    return out[0]


_FLASHINFER: dict[str, Any] = {"options": ("l2norm",), "devices": ("cuda",), "layouts": ("fenced",)}
_SQUARE = {"K": (128,), "V": (128,)}


@target("gated_delta", sizes=_SQUARE, **_FLASHINFER)
def flashinfer_chunked(
    q: Any,
    k: Any,
    v: Any,
    g: Any,
    beta: Any,
    states: Any,
    starts: Any,
    slots: Any,
    scale: float,
    l2norm: bool = False,
) -> Any:
    from flashinfer.gdn_prefill import chunk_gated_delta_rule

    out, final = chunk_gated_delta_rule(
        q, k, v, g.exp(), beta, scale, states[slots], True, starts, l2norm
    )
    states[slots[slots >= 0]] = final[slots >= 0]
    return out


def _has_small_logits(
    q: Any, k: Any, v: Any, g: Any, beta: Any, *others: Any, **options: Any
) -> bool:
    """It takes beta's logit in 16 bits, and that rounding would move a small beta too far."""
    return bool(((beta == 0) | (beta >= 1 / 16)).all())


# It makes g from raw gates, of which only each head's rate is in fp32. So a call has one token.
# With one head as well, it finds no leading axis in the gates, and does not compile.
@target(
    "gated_delta",
    accepts=_has_small_logits,
    lengths=(1,),
    sizes=_SQUARE | {"B": (1,), "Hv": range(2, 2**16)},
    **_FLASHINFER,
)
def flashinfer_decode(
    q: Any,
    k: Any,
    v: Any,
    g: Any,
    beta: Any,
    states: Any,
    starts: Any,
    slots: Any,
    scale: float,
    l2norm: bool = False,
) -> Any:
    from math import log

    from flashinfer.gdn_decode import gated_delta_rule_decode_pretranspose

    # g = -exp(A_log)·softplus(a + dt_bias), and softplus(0) is log 2.
    a_log, b = (
        (-g[0] / log(2)).log().clamp(min=-80),
        beta.logit().clamp(-200, 200).to(q.dtype)[None],
    )
    gates = a_log, torch.zeros_like(b), torch.zeros_like(a_log), b
    out, _ = gated_delta_rule_decode_pretranspose(
        q[None], k[None], v[None], None, *gates, scale, None, l2norm, states, slots
    )
    return out[0]


_VLLM, _SGLANG = "vllm.third_party.flash_linear_attention.ops", "sglang.kernels.ops.attention.fla"
_H100 = "run on an H100, at {}"
ADAPTERS = [
    Adapter("bundled", bundled, "kernelfuzz.kernels.gated_delta", "run on an H100"),
    Adapter("vllm.chunked", vllm_chunked, f"{_VLLM}.chunk", _H100.format("0.35.0")),
    Adapter("vllm.recurrent", vllm_recurrent, f"{_VLLM}.fused_recurrent", _H100.format("0.35.0")),
    Adapter("sglang.chunked", sglang_chunked, f"{_SGLANG}.chunk", _H100.format("0.5.23")),
    Adapter(
        "sglang.recurrent", sglang_recurrent, f"{_SGLANG}.fused_recurrent", _H100.format("0.5.23")
    ),
    Adapter(
        "flashinfer.chunked",
        flashinfer_chunked,
        "flashinfer.gdn_prefill",
        _H100.format("0.7.8"),
        HOPPER,
    ),
    Adapter(
        "flashinfer.decode",
        flashinfer_decode,
        "flashinfer.gdn_decode",
        _H100.format("0.7.8"),
        HOPPER,
    ),
]
