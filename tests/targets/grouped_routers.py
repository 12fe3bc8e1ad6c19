"""Grouped routers: correct ones, and a faulty one for each kind that has been reported."""

import torch

import kernelfuzz

INF = torch.inf


def two_best(grouped):
    return grouped.topk(2).values.sum(2)


def first(values, count):
    return values.topk(count).indices


def last(values, count):
    return values.sort(stable=True).indices[:, -count:]


def by_tanh(logits):
    return (logits.float() / 2).tanh() / 2 + 0.5


def router(
    *,
    sigmoid=lambda logits: logits.float().sigmoid(),
    add=torch.add,
    rank_groups=two_best,
    best=first,
    excluded=-INF,
    guard=1e-20,
    weigh=lambda scores, ranks, bias: scores,
):
    """The rule, with one step that can be done in another way."""

    def route(logits, bias, k, groups, top_groups, renormalize, scale):
        scores = sigmoid(logits)
        ranks = add(scores, bias)
        grouped = ranks.view(len(logits), groups, logits.shape[1] // groups)
        dropped = torch.ones_like(grouped[..., 0], dtype=torch.bool)
        dropped.scatter_(1, best(rank_groups(grouped), top_groups), False)
        ids = best(grouped.masked_fill(dropped[..., None], excluded).flatten(1), k)
        weights = weigh(scores, ranks, bias).gather(1, ids)
        if renormalize:
            weights = weights / (weights.sum(1, keepdim=True) + guard)
        return (weights * scale).float(), ids

    return route


reference = router()
by_tanh_last_on_ties = router(sigmoid=by_tanh, best=last)
says_that_it_guards_widely = kernelfuzz.target("grouped_moe_gate", renormalize_eps=1e-6)(
    router(guard=1e-6)
)
keeps_small_scores = kernelfuzz.target("grouped_moe_gate", sigmoid_error=0)(router())
in_float64 = router(sigmoid=lambda logits: logits.double().sigmoid(), guard=1e-300)


def gathers_the_best_groups(logits, bias, k, groups, top_groups, renormalize, scale):
    """Masks nothing, gives its ids in ascending order, and scales before it divides."""
    scores, size = 1 / (1 + (-logits.float()).exp()), logits.shape[1] // groups
    ranks, order = (scores + bias).unflatten(1, (groups, size)).sort(descending=True, stable=True)
    kept = (ranks[..., 0] + ranks[..., 1]).argsort(descending=True, stable=True)[:, :top_groups]
    kept = kept[..., None].expand(-1, -1, size)
    candidates = (order.gather(1, kept) + kept * size).flatten(1)
    ids = candidates.gather(1, last(ranks.gather(1, kept).flatten(1), k)).sort().values
    weights = scores.gather(1, ids)
    total = weights.cumsum(1)[:, -1:] + 1e-20 if renormalize else 1
    return weights * scale / total, ids.int()


CORRECT = (
    "reference",
    "by_tanh_last_on_ties",
    "in_float64",
    "gathers_the_best_groups",
    "says_that_it_guards_widely",
    "keeps_small_scores",
)


def _two_best_values(grouped):
    top = grouped.amax(2, keepdim=True)
    return top[..., 0] + grouped.masked_fill(grouped == top, -INF).amax(2)


def _until_enough_are_positive(ranks, count):
    """The smallest positive float stands for the lowest value."""
    ids = first(ranks, count)
    while ranks.dtype == torch.float32 and (ranks.gather(1, ids) < torch.finfo().tiny).any():
        pass
    return ids


excludes_with_zero = router(excluded=0)
ranks_groups_by_their_best = router(rank_groups=lambda grouped: grouped.amax(2))
drops_both_of_a_tied_best = router(rank_groups=_two_best_values)
ranks_groups_from_zero = router(rank_groups=lambda grouped: two_best(grouped.clamp(min=0)))
divides_zero_by_zero = router(guard=0)
guards_with_a_millionth = router(guard=1e-6)
guards_with_a_billionth = router(guard=1e-9)
weighs_with_the_bias = router(weigh=lambda scores, ranks, bias: ranks)
subtracts_the_bias_again = router(weigh=lambda scores, ranks, bias: ranks - bias)
promises_small_scores_but_uses_tanh = kernelfuzz.target("grouped_moe_gate", sigmoid_error=0)(
    router(sigmoid=by_tanh)
)
reads_the_bias_as_bfloat16 = router(add=lambda scores, bias: scores + bias.bfloat16())
waits_for_a_positive_group = router(best=_until_enough_are_positive)


def scales_only_when_renormalising(logits, bias, k, groups, top_groups, renormalize, scale):
    return reference(logits, bias, k, groups, top_groups, renormalize, scale if renormalize else 1)


def large_batches_take_a_narrower_kernel(logits, bias, k, groups, *rest):
    assert len(logits) <= 8192 or logits.shape[1] // groups <= 8
    return reference(logits, bias, k, groups, *rest)


def keeps_every_tied_group(logits, bias, k, groups, top_groups, renormalize, scale):
    def with_ties(values, count):
        if values.shape[1] != groups:
            return first(values, count)
        kept = values >= values.topk(count).values[:, -1:]
        return torch.where(kept, torch.arange(groups, device=values.device), first(values, 1))

    return router(best=with_ties)(logits, bias, k, groups, top_groups, renormalize, scale)


FAULTY = {
    "excludes_with_zero": "wrong",
    "ranks_groups_by_their_best": "wrong",
    "drops_both_of_a_tied_best": "wrong",
    "ranks_groups_from_zero": "wrong",
    "divides_zero_by_zero": "invalid",
    "guards_with_a_millionth": "wrong",
    "guards_with_a_billionth": "wrong",
    "subtracts_the_bias_again": "wrong",
    "promises_small_scores_but_uses_tanh": "wrong",
    "weighs_with_the_bias": "invalid wrong",
    "reads_the_bias_as_bfloat16": "wrong",
    "waits_for_a_positive_group": "hang",
    "scales_only_when_renormalising": "wrong",
    "large_batches_take_a_narrower_kernel": "error",
    "keeps_every_tied_group": "wrong",
}
