"""Paged attention: the bundled kernel and torch. The servers' kernels have modules beside this."""

from typing import Any

import torch

from kernelfuzz._ops.adapter import Adapter
from kernelfuzz._ops.attention.adapters import _paged_cuda, _paged_sglang, _paged_vllm
from kernelfuzz._ops.attention.adapters._terms import BUNDLED
from kernelfuzz._ops.declare import target


@target(
    "paged_attention",
    options=(
        *("window", "causal", "softcap", "alibi", "sinks"),
        *("k_scale", "v_scale", "splits", "return_lse"),
    ),
    wild_unused_ids=True,
    **BUNDLED,
)
def bundled(*args: Any, **options: Any) -> Any:
    from kernelfuzz.kernels.paged_attention import paged_attention

    return paged_attention(*args, **options)


# These two get one request at a time, with its keys gathered.
@target("paged_attention", options=("window", "causal"), layouts=())
def sdpa(
    q: Any, k: Any, v: Any, starts: Any, lengths: Any, table: Any, scale: float, **options: Any
) -> Any:
    out = q.new_empty(q.shape)
    for request in starts.diff().nonzero().flatten().tolist():
        rows, length = slice(*starts[request : request + 2].tolist()), int(lengths[request])
        keys = torch.arange(length, device=q.device)
        distance = keys[rows.start - rows.stop :, None] - keys
        visible = distance.abs() < options.get("window", length)
        if options.get("causal", True):
            visible &= distance >= 0
        slots = table[request, keys // k.shape[1]], keys % k.shape[1]
        query, key, value = (x.transpose(0, 1)[None] for x in (q[rows], k[slots], v[slots]))
        out[rows] = torch.nn.functional.scaled_dot_product_attention(
            query,
            key,
            value,
            attn_mask=None if visible.all() else visible,
            scale=scale,
            enable_gqa=q.shape[1] != k.shape[2],
        )[0].transpose(0, 1)
    return out


@target(
    "paged_attention",
    options=("window", "causal", "softcap", "alibi"),
    sizes={"D": (64, 128)},  # each costs a compilation
    devices=("cuda",),
    layouts=(),
)
def flex(
    q: Any, k: Any, v: Any, starts: Any, lengths: Any, table: Any, scale: float, **options: Any
) -> Any:
    from torch.nn.attention.flex_attention import flex_attention

    # Only the compiled function has a kernel. Options are tensors, so that they share one.
    fused: Any = torch.compile(flex_attention, fullgraph=True)
    cap = torch.tensor(options.get("softcap", 0.0), device=q.device)
    behind = torch.tensor(options.get("window", 2**30) - 1, device=q.device)
    ahead = behind * (not options.get("causal", True))
    slopes = options.get("alibi", cap.new_zeros(q.shape[1]))

    def attend(q: Any, blocks: Any, length: int) -> Any:
        cached = torch.tensor(length - len(q), device=q.device)

        def modify(score: Any, batch: Any, head: Any, query: Any, key: Any) -> Any:
            distance = cached + query - key
            score = torch.where(cap > 0, cap * torch.tanh(score / cap), score)
            visible = (distance <= behind) & (-distance <= ahead)
            return torch.where(visible, score - slopes[head] * distance, -torch.inf)

        inputs = (q, k[blocks].flatten(0, 1)[:length], v[blocks].flatten(0, 1)[:length])
        heads_first = [x.transpose(0, 1)[None].contiguous() for x in inputs]
        with torch._dynamo.config.patch(recompile_limit=256):
            out = fused(*heads_first, modify, scale=scale, enable_gqa=True)
        return out[0].transpose(0, 1)

    requests = zip(q.split(starts.diff().tolist()), table, lengths.tolist(), strict=True)
    return torch.cat([q[:0], *(attend(*request) for request in requests if len(request[0]))])


ADAPTERS = [
    Adapter("bundled", bundled, "kernelfuzz.kernels.paged_attention", "run on an H100"),
    *_paged_vllm.ADAPTERS,
    *_paged_sglang.ADAPTERS,
    *_paged_cuda.ADAPTERS,
    Adapter("torch.sdpa", sdpa, "torch", "run on an H100 at 2.11.0"),
    Adapter("torch.flex", flex, "torch", "run on an H100 at 2.11.0"),
]
