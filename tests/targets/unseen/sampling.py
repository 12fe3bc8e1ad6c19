"""Reported faults of masking and sampling."""

import math

import torch
import torch.nn.functional as F

import kernelfuzz

from targets import chains, masks
from targets.samplers import invert


def _radix_cutoff(row, k, histograms, turn):
    """A byte in each round. A round adds to one histogram of three, and clears the next."""
    bits = row.contiguous().view(torch.int32).long()
    keys, prefix = torch.where(bits < 0, ~bits, bits + 2**31), 0
    for step, shift in enumerate((24, 16, 8, 0), 4 * turn):
        digits = keys >> shift & 255
        histograms[step % 3] += digits.bincount(minlength=256)
        histograms[(step + 1) % 3] = 0
        counts = histograms[step % 3]
        reached = counts.flip(0).cumsum(0).flip(0)
        bucket = max(int((reached >= k).sum()) - 1, 0)
        if reached[bucket] >= k:
            k -= int(reached[bucket] - counts[bucket])
        keys, prefix = keys[digits == bucket], prefix | bucket << shift
    pattern = prefix - 2**31 if prefix >= 2**31 else ~prefix
    return torch.tensor(pattern, dtype=torch.int32).view(torch.float32).item()


def skips_a_turn_of_its_histograms(logits, k, p):
    """Blocks share a row that one's memory cannot hold, and each group of them takes rows in turn.
    A row that keeps every token uses up a turn, but clears nothing."""
    batch, vocab = logits.shape
    blocks = -(-vocab // ((232_448 - 2080) // 4))
    if k is None or blocks == 1:
        return masks.reference(logits, k, p)
    groups, out = max(min(132 // blocks, batch), 1), logits.clone()
    histograms = logits.new_zeros(groups, 3, 256, dtype=torch.long)
    for row, count in enumerate(k.tolist()):
        if count < vocab:
            cutoff = _radix_cutoff(logits[row], count, histograms[row % groups], row // groups)
            out[row].masked_fill_(~(logits[row] >= cutoff), -math.inf)
    return out if p is None else masks.reference(out, None, p)


@kernelfuzz.target("top_k_top_p", filter_order="joint")
def takes_top_ks_survivors_for_all(logits, k, p):
    """Top-p sums from below up to 1 - p, as if what top-k left still added up to 1."""
    if k is None or p is None:
        return masks.reference(logits, k, p)
    ranked, order = logits.double().sort(descending=True, stable=True)
    probs = ranked.softmax(1)
    gone = torch.arange(logits.shape[1], device=k.device) >= k[:, None]
    lost = (probs * gone).sum(1, keepdim=True)
    beyond = probs.cumsum(1) - probs + lost >= p[:, None]
    beyond[:, :1] &= lost > 0
    gone |= beyond & (p[:, None] < 1)
    return logits.masked_fill(gone.scatter(1, order, gone), -math.inf)


def _hashed(x):
    """SplitMix64's output function, in signed arithmetic."""
    for shift, factor in ((30, -0x40A7B892E31B1A47), (27, -0x6B2FB644ECCEEE15), (31, 1)):
        x = (x ^ (x >> shift & (1 << 64 - shift) - 1)) * factor
    return x


def _gumbel_argmax(logits, seeds):
    columns = torch.arange(1, logits.shape[1] + 1, device=logits.device)
    bits = _hashed(_hashed(seeds)[:, None] + columns * -0x61C8864680B583EB)
    uniforms = ((bits & 2**52 - 1).double() + 0.5) / 2**52
    return (logits.double() - logits.amax(1, keepdim=True) - (-uniforms.log()).log()).argmax(1)


@kernelfuzz.target("sample", options=("row_seeds",), batch_invariant=True, filter_order="joint")
def hashes_ranks_if_any_row_filters(logits, k, p, seed, row_seeds=None):
    """A token's noise comes from its column, and a batch with a filter is sorted first."""
    if row_seeds is None:
        rows = torch.arange(len(logits), device=logits.device)
        row_seeds = _hashed(torch.full_like(rows, seed)) + rows
    needs_top_k = k is not None and (k < logits.shape[1]).any()
    needs_top_p = p is not None and (p < 1).any()
    if not (needs_top_k or needs_top_p):
        return _gumbel_argmax(logits, row_seeds)
    ranked, order = logits.sort(descending=True, stable=True)
    kept = torch.minimum(masks.reference(ranked, k, None), masks.reference(ranked, None, p))
    return order.gather(1, _gumbel_argmax(kept, row_seeds)[:, None])[:, 0]


def redraws_from_the_first_step(draft, ids, target, seed):
    """The addresses of the last draw lack the position at which the chain ended."""
    noise = chains.noise(ids, seed)
    out = chains.chain(draft, ids, target, noise)
    ended = (out >= 0).sum(1, keepdim=True) - 1
    weights = F.relu(target[:, 0].double() - draft[:, 0] * (ended < ids.shape[1]))
    weights = torch.where(weights.any(1, keepdim=True), weights, target[:, 0])
    return out.scatter_(1, ended, invert(weights, noise[:, -1])[:, None])
