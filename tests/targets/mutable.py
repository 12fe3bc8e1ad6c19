"""A small router in Triton, to be mutated."""

import torch
import triton
import triton.language as tl

import kernelfuzz


@triton.jit
def _softmax(logits):
    weights = tl.exp(logits - tl.max(logits))
    return weights / tl.sum(weights)


@triton.jit
def _too_wide(ids_ptr):
    tl.store(ids_ptr, -1)


@triton.jit
def _unrelated(ptr):
    tl.store(ptr, 7)


@triton.jit
def _route(logits_ptr, weights_ptr, ids_ptr, experts, k, stride_row, BLOCK: tl.constexpr):
    row, offs = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    if experts > BLOCK:
        _too_wide(ids_ptr)
    free = offs < experts
    logits = tl.load(logits_ptr + row * stride_row + offs, mask=free, other=-float("inf"))
    weights = _softmax(logits)
    slot = (row * k).to(tl.int64)
    one = tl.full((), 1, tl.int64)
    while slot < (row + 1) * k:
        best = tl.max(tl.where(free, logits, -float("inf")))
        winner = tl.min(tl.where(free & (logits == best), offs, BLOCK))
        tl.store(ids_ptr + slot, winner)
        tl.store(weights_ptr + slot, tl.sum(tl.where(offs == winner, weights, 0.0)))
        free &= offs != winner
        slot += one


SMALL = {"sizes": {"T": (1, 2), "E": (3, 5, 8)}, "layouts": ("padded",)}


@kernelfuzz.target("moe_gate", **SMALL)
def route(logits, k, renormalize):
    tokens, experts = logits.shape
    weights, ids = torch.empty(tokens, k), torch.empty(tokens, k, dtype=torch.int32)
    _route[(tokens,)](logits, weights, ids, experts, k, logits.stride(0), BLOCK=8)
    return weights / weights.sum(1, keepdim=True) if renormalize else weights, ids


@kernelfuzz.target("moe_gate", **SMALL)
def halves_its_weights(logits, k, renormalize):
    weights, ids = route(logits, k, renormalize)
    return weights / 2, ids
