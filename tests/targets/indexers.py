"""Logits with and without cleaning, under a windowed top-k and under one over the whole row."""

import torch

import kernelfuzz

from targets import logits, selections


def _cleaned(q, kv, scale, weights, ks, ke):
    return logits.scales_first(q, kv, scale, weights, ks, ke)


def whole_row(scores, ks, ke, k):
    return selections.finish(scores.topk(min(k, scores.shape[1])).indices, ks, ke, k)


def windowed_without_cleaning(q, kv, scale, weights, ks, ke, k):
    return selections.reference(logits.reference(q, kv, scale, weights, ks, ke), ks, ke, k)


def windowed_with_cleaning(q, kv, scale, weights, ks, ke, k):
    return selections.row_by_row(_cleaned(q, kv, scale, weights, ks, ke), ks, ke, k)


def whole_row_with_cleaning(q, kv, scale, weights, ks, ke, k):
    return whole_row(_cleaned(q, kv, scale, weights, ks, ke), ks, ke, k)


@kernelfuzz.target("indexer", options=("chunk_rows",), order="by_index")
def in_chunks_by_threshold(q, kv, scale, weights, ks, ke, k, chunk_rows=64):
    """Sums in float64."""
    chunks = zip(*(rows.split(chunk_rows) for rows in (q.double(), weights, ks, ke)), strict=True)
    ids = []
    for queries, heads, starts, ends in chunks:
        scores = (heads.double()[:, None] @ (queries @ kv.double().T).relu())[:, 0] * scale
        ids.append(selections.by_threshold(scores.float(), starts, ends, k))
    return torch.cat(ids)


def in_fp32_two_ulps_off(q, kv, scale, weights, ks, ke, k):
    """Keys whose exact logits tie no longer do."""
    scores = logits.in_fp32_two_ulps_off(q, kv, scale, weights, ks, ke)
    return selections.reference(scores, ks, ke, k)


CORRECT = (
    "in_fp32_two_ulps_off",
    "windowed_without_cleaning",
    "windowed_with_cleaning",
    "whole_row_with_cleaning",
    "in_chunks_by_threshold",
)


def whole_row_without_cleaning(q, kv, scale, weights, ks, ke, k):
    return whole_row(logits.reference(q, kv, scale, weights, ks, ke), ks, ke, k)


def selects_on_bfloat16_logits(q, kv, scale, weights, ks, ke, k):
    scores = logits.reference(q, kv, scale, weights, ks, ke).to(torch.bfloat16)
    return selections.reference(scores, ks, ke, k)


FAULTY = {"whole_row_without_cleaning": "invalid", "selects_on_bfloat16_logits": "wrong"}
