"""An MoE router with one fault, which docs/tutorial.md finds and fixes."""

import torch
import triton
import triton.language as tl


@triton.jit
def _route(
    logits_ptr, weights_ptr, ids_ptr, experts, k, RENORMALIZE: tl.constexpr, BLOCK: tl.constexpr
):
    token = tl.program_id(0).to(tl.int64)
    offs = tl.arange(0, BLOCK)
    logits = tl.load(logits_ptr + token * experts + offs, mask=offs < experts, other=0.0)
    scores = tl.exp(logits - tl.max(logits))
    scores /= tl.sum(scores)

    left = tl.where(offs < experts, scores, -1.0)  # -1 marks what cannot be chosen
    weights = tl.zeros([BLOCK], tl.float32)
    for place in range(k):
        best = tl.argmax(left, 0)
        tl.store(ids_ptr + token * k + place, best)
        weights = tl.where(offs == place, tl.max(left), weights)
        left = tl.where(offs == best, -1.0, left)
    if RENORMALIZE:
        weights /= tl.sum(weights)
    tl.store(weights_ptr + token * k + offs, weights, mask=offs < k)


def route(logits, k, renormalize):
    tokens, experts = logits.shape
    weights = torch.empty(tokens, k, dtype=torch.float32, device=logits.device)
    ids = torch.empty(tokens, k, dtype=torch.int32, device=logits.device)
    block = triton.next_power_of_2(experts)
    _route[(tokens,)](logits.float().contiguous(), weights, ids, experts, k, renormalize, block)
    return weights, ids
