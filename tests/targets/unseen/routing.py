"""Reported faults of the routers."""

import kernelfuzz

from targets import grouped_routers, routers


@kernelfuzz.target("moe_gate", options=("scoring", "bias"))
def has_one_tile_with_other_weights(logits, k, renormalize, scoring="softmax", bias=None):
    """The ids are right. The weights are a softmax whatever the scoring, and include its bias."""
    weights, ids = routers.with_every_option(logits, k, renormalize, scoring, bias)
    if (logits.shape[1], k) != (128, 8):
        return weights, ids
    scores = logits.float().softmax(1)
    if scoring == "softmax" and bias is not None:
        scores = scores + bias
    return routers.finish(scores, ids, renormalize)


def returns_logits_unless_it_renormalises(logits, k, renormalize):
    ids = logits.topk(k).indices
    weights = logits.float().gather(1, ids)
    return weights.softmax(1) if renormalize else weights, ids.int()


def has_one_expert_for_each_thread(logits, k, renormalize):
    scores = logits.float().softmax(1)
    return routers.finish(scores, scores[:, :256].topk(k).indices, renormalize)


def _within_the_kernels_limits(logits, bias, k, groups, top_groups, renormalize, scale):
    experts = logits.shape[1]
    if groups == 1:
        return experts <= 384
    return experts <= 256 and experts // groups <= 32 and experts // groups * top_groups <= 128


@kernelfuzz.target(
    "grouped_moe_gate",
    sizes={"k": range(1, 9), "groups": range(1, 9), "top_groups": range(1, 5)},
    accepts=_within_the_kernels_limits,
)
def counts_groups_for_experts(logits, bias, k, groups, top_groups, renormalize, scale):
    if top_groups * groups < k:
        raise ValueError("the chosen groups have too few experts")
    return grouped_routers.reference(logits, bias, k, groups, top_groups, renormalize, scale)
