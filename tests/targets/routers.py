"""Plain routers: correct ones, and a faulty one for each kind that has been reported."""

import torch

import kernelfuzz

INF = torch.inf


def finish(scores, ids, renormalize):
    weights = scores.gather(1, ids.clamp(0, scores.shape[1] - 1))
    return weights / weights.sum(1, keepdim=True) if renormalize else weights, ids.int()


def reference(logits, k, renormalize):
    scores = logits.float().softmax(1)
    return finish(scores, scores.topk(k).indices, renormalize)


def last_on_ties_worst_first(logits, k, renormalize):
    ids = logits.sort(stable=True).indices[:, -k:]
    if renormalize:
        return logits.float().gather(1, ids).softmax(1), ids
    return (logits.float() - logits.float().logsumexp(1, keepdim=True)).exp().gather(1, ids), ids


@kernelfuzz.target(
    "moe_gate",
    options=("scoring", "bias", "scale", "token_expert_indices"),
    ties="first",
    order="by_score",
    nan_rows=True,
)
def with_every_option(
    logits, k, renormalize, scoring="softmax", bias=None, scale=1.0, token_expert_indices=False
):
    # On a CPU, fp32's sigmoid may differ by an ulp in a tensor's last elements, which breaks ties.
    scores = (
        logits.float().softmax(1) if scoring == "softmax" else logits.double().sigmoid()
    ).float()
    ranks = (scores if bias is None else scores + bias).nan_to_num(0)
    ids = ranks.argsort(descending=True, stable=True)[:, :k]
    weights = scores.gather(1, ids)
    weights = weights / (weights.sum(1, keepdim=True) + 1e-20) if renormalize else weights
    positions = torch.arange(k)[None, :] * len(logits) + torch.arange(len(logits))[:, None]
    return (weights * scale, ids, positions.to(ids.device))[: 2 + token_expert_indices]


def in_float64(logits, k, renormalize):
    weights, ids = finish(logits.double().softmax(1), logits.topk(k).indices, renormalize)
    return weights.float(), ids


CORRECT = ("reference", "last_on_ties_worst_first", "with_every_option", "in_float64")


def argmax_rounds(ranks, k, taken, pick=lambda ranks: ranks.argmax(1, keepdim=True)):
    ranks, ids = ranks.float().clone(), []
    for _ in range(k):
        ids.append(pick(ranks))
        ranks.scatter_(1, ids[-1].clamp(max=ranks.shape[1] - 1), taken)
    return torch.cat(ids, 1)


def _first_equal(ranks, otherwise):
    lanes = torch.arange(ranks.shape[1], device=ranks.device)
    first = torch.where(ranks == ranks.amax(1, keepdim=True), lanes, 2**20).amin(1, keepdim=True)
    return torch.where(first < 2**20, first, otherwise)


@kernelfuzz.target("moe_gate", nan_rows=True)
def nan_never_moves_the_argmax(logits, k, renormalize):
    scores = logits.float().softmax(1)
    ids = argmax_rounds(scores, k, -1, lambda ranks: _first_equal(ranks, 0))
    return finish(scores, ids, renormalize)


@kernelfuzz.target("moe_gate", nan_rows=True)
def nan_returns_the_sentinel(logits, k, renormalize):
    scores = logits.float().softmax(1)
    ids = argmax_rounds(scores, k, -1, lambda ranks: _first_equal(ranks, ranks.shape[1] + 1))
    return finish(scores, ids, renormalize)


def marks_taken_with_minus_infinity(logits, k, renormalize):
    return finish(logits.float().softmax(1), argmax_rounds(logits, k, -INF), renormalize)


def marks_taken_with_zero(logits, k, renormalize):
    scores = logits.float().softmax(1)
    return finish(scores, argmax_rounds(scores, k, 0), renormalize)


def softmax_in_the_inputs_dtype(logits, k, renormalize):
    return finish(logits.softmax(1).float(), logits.topk(k).indices, renormalize)


def pads_the_experts_with_zero(logits, k, renormalize):
    experts = logits.shape[1]
    scores = torch.nn.functional.pad(logits.float(), (0, -experts % 32)).softmax(1)[:, :experts]
    return finish(scores + 1e-38, logits.topk(k).indices, renormalize)


def subtracts_no_maximum(logits, k, renormalize):
    scores = logits.float().exp()
    return finish(scores / scores.sum(1, keepdim=True), logits.topk(k).indices, renormalize)


def keeps_ids_in_a_byte(logits, k, renormalize):
    weights, ids = reference(logits, k, renormalize)
    return weights, ids % 256


def refuses_no_tokens(logits, k, renormalize):
    return reference(logits.reshape(len(logits), -1), k, renormalize)


def grid_wraps_at_65536(logits, k, renormalize):
    return reference(logits[torch.arange(len(logits)) % 65536], k, renormalize)


@kernelfuzz.target("moe_gate", ties="first")
def unstable_top_k(logits, k, renormalize):
    return last_on_ties_worst_first(logits, k, renormalize)


@kernelfuzz.target("moe_gate", order="by_score")
def unsorted_top_k(logits, k, renormalize):
    return finish(logits.float().softmax(1), logits.topk(k).indices.sort().values, renormalize)


@kernelfuzz.target("moe_gate", options=("bias",))
def softmax_ignores_the_bias(logits, k, renormalize, bias=None):
    return reference(logits, k, renormalize)


@kernelfuzz.target("moe_gate", options=("token_expert_indices",))
def positions_by_token(logits, k, renormalize, token_expert_indices=False):
    weights, ids = reference(logits, k, renormalize)
    positions = torch.arange(ids.numel(), device=ids.device).view_as(ids)
    return (weights, ids, positions)[: 2 + token_expert_indices]


def returns_only_the_ids(logits, k, renormalize):
    return reference(logits, k, renormalize)[1]


FAULTY = {
    "nan_never_moves_the_argmax": "invalid",
    "nan_returns_the_sentinel": "invalid",
    "marks_taken_with_minus_infinity": "invalid",
    "marks_taken_with_zero": "invalid",
    "softmax_in_the_inputs_dtype": "wrong",
    "pads_the_experts_with_zero": "wrong",
    "subtracts_no_maximum": "invalid wrong",
    "keeps_ids_in_a_byte": "invalid wrong",
    "refuses_no_tokens": "error",
    "grid_wraps_at_65536": "wrong",
    "unstable_top_k": "wrong",
    "unsorted_top_k": "wrong",
    "softmax_ignores_the_bias": "wrong",
    "positions_by_token": "wrong",
    "returns_only_the_ids": "invalid",
}
