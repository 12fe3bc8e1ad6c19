"""Reported faults of the windowed top-k and the indexer's logits."""

import math

import torch

import kernelfuzz

from targets import pages, selections


@kernelfuzz.target("window_top_k", starts="zero")
def ranks_its_whole_last_vector(scores, ks, ke, k):
    """Only in the kernel that filters, and only for a row with more than k scores."""
    rows, width = scores.shape
    if k <= 2048 and k < width and (width <= 32768 or rows > width // 16384):
        ke = torch.where(ke > k, ke + -ke % math.gcd(width, 4), ke)
    return selections.reference(scores, ks, ke, k)


@kernelfuzz.target(
    "window_top_k",
    starts="zero",
    sizes={"k": [512, 1024, 2048]},
    layouts=("offset", "padded", "huge_stride", "huge_batch", "fenced"),
)
def takes_the_width_for_the_stride(scores, ks, ke, k):
    return selections.reference(scores.as_strided(scores.shape, (scores.shape[1], 1)), ks, ke, k)


@kernelfuzz.target("paged_mqa_logits", sizes={"P": [1]})
def counts_its_queries_backwards(q, cache, weights, lengths, table, max_len):
    """Query i sees up to `length - i`, where it should see up to `length - n + i`."""
    last = lengths[:, None] - torch.arange(q.shape[1], device=q.device)
    hidden = torch.arange(max_len, device=q.device) > last.reshape(-1, 1)
    out = pages.reference(q, cache, weights, lengths, table, max_len)
    return out.masked_fill(hidden, -math.inf)
