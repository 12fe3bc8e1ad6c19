"""Four ways to compute attention once the keys are gathered, for all three of its operations.

q is [B, G, rows, D], k and v are [B, G, keys, D], and the rest broadcasts against the scores. Each
returns the output in fp32, and the lse. A row that sees no key gets 0 and -inf.
"""

import math
from dataclasses import dataclass

import torch
from torch.nn.functional import pad

LOG2E = math.log2(math.e)


@dataclass(frozen=True)
class Rows:
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    seen: torch.Tensor
    scale: float
    softcap: float | None = None
    slopes: torch.Tensor | None = None
    distance: torch.Tensor | None = None
    sinks: torch.Tensor | None = None
    k_scale: float = 1.0
    v_scale: float = 1.0
    splits: int = 1


def scores_of(r, tanh=torch.tanh):
    scores = r.q.float() @ r.k.float().mT * (r.scale * r.k_scale)
    scores = r.softcap * tanh(scores / r.softcap) if r.softcap else scores
    return scores if r.slopes is None else scores - r.slopes * r.distance


def textbook(r, scores=None, masked=-math.inf, rounded=lambda weights: weights):
    """All in fp32. The faulty kernels change one of the keywords."""
    scores = (scores_of(r) if scores is None else scores).masked_fill(~r.seen, masked)
    top = scores.amax(-1, keepdim=True).nan_to_num(math.nan, math.inf, 0)
    top = top if r.sinks is None else torch.maximum(top, r.sinks)
    weights = (scores - top).exp()
    total = weights.sum(-1, keepdim=True) + (0 if r.sinks is None else (r.sinks - top).exp())
    out = rounded(weights) @ r.v.float() * r.v_scale / total.masked_fill(total == 0, 1)
    return out, (top + total.log())[..., 0]


def two_passes(r):
    """The lse comes first. Weights are normalised before they are rounded, the keys go last to
    first, and a sink only scales the result."""
    scores = scores_of(r, lambda x: 2 * torch.sigmoid(2 * x) - 1).masked_fill(~r.seen, -math.inf)
    lse = scores.logsumexp(-1, keepdim=True)
    weights = (scores - lse.nan_to_num(math.nan, math.inf, 0)).exp().to(r.q.dtype)
    out = weights.flip(-1).float() @ r.v.float().flip(-2) * r.v_scale
    return out if r.sinks is None else out * torch.sigmoid(lse - r.sinks), lse[..., 0]


def in_tf32(r):
    """Operands are scaled in fp32 and then cut off as a tensor core does. The mask is finite, the
    sink starts the sums, and ALiBi adds slope × position."""

    def cut(values):
        return (values.contiguous().view(torch.int32) & -(2**13)).view(torch.float32)

    scores = cut(r.q.float() * r.scale) @ cut(r.k.float() * r.k_scale).mT
    if r.softcap:
        scores = r.softcap * (1 - 2 / (1 + (2 * scores / r.softcap).exp()))
    if r.slopes is not None:
        scores = scores + r.slopes * torch.arange(scores.shape[-1], device=scores.device)
    scores, v = scores.masked_fill(~r.seen, -1e30), cut(r.v.float() * r.v_scale)
    top, total, out = (scores.new_tensor(-1e30), 0, 0) if r.sinks is None else (r.sinks, 1, 0)
    tile = max(scores.shape[-1] // 5, 16)
    for part, values in zip(scores.split(tile, -1), v.split(tile, -2), strict=True):
        higher = torch.maximum(top, part.amax(-1, keepdim=True))
        weights, decay = (part - higher).exp(), (top - higher).exp()
        out = out * decay + cut(weights) @ values
        top, total = higher, total * decay + weights.sum(-1, keepdim=True)
    return out * (1 / total), (top + total.log())[..., 0]


def split_states(r):
    """An online softmax in base 2 over each split, with every rounding that is customary: of the
    scaled q, of dequantised keys and values, of the weights and of each split's result.

    Returns outputs [splits, B, G, rows, D] and their lse in base 2. Sinks are for the merge."""
    narrow, keys = r.q.dtype, r.k.shape[-2]
    tile = max(-(-keys // (4 * r.splits)), 16)
    share = -(-keys // (tile * r.splits)) * tile
    splits = -(-keys // share)

    def by_split(values):
        return pad(values, (0, splits * share - keys)).unflatten(-1, (splits, -1)).movedim(-2, 0)

    q = (r.q.float() * (r.scale * LOG2E)).to(narrow).float()
    k = by_split((r.k.float() * r.k_scale).to(narrow).float().mT)
    v = by_split((r.v.float() * r.v_scale).to(narrow).float().mT).mT
    bias = torch.where(r.seen, 0 if r.slopes is None else -r.slopes * r.distance * LOG2E, -math.inf)
    bias = by_split(bias).masked_fill(~by_split(r.seen), -math.inf)
    top, total, out = q.new_full((), -math.inf), 0, 0
    for start in range(0, share, tile):
        part = slice(start, start + tile)
        scores = q @ k[..., part]
        if r.softcap:  # as inexact as the hardware's tanh
            scores = r.softcap * LOG2E * torch.tanh(scores / (r.softcap * LOG2E)).half().float()
        scores = scores + bias[..., part]
        higher = torch.maximum(top, scores.amax(-1, keepdim=True))
        base = higher.nan_to_num(math.nan, math.inf, 0)
        weights, decay = (scores - base).exp2().to(narrow).float(), (top - base).exp2()
        out = out * decay + weights @ v[..., part, :]
        top, total = higher, total * decay + weights.sum(-1, keepdim=True)
    return (out / total.masked_fill(total == 0, 1)).to(narrow).float(), top + total.log2()


def merged(outs, lses, sinks=None):
    if sinks is not None:
        outs = pad(outs, (0, 0) * 4 + (0, 1))
        lses = torch.cat([lses, (sinks * LOG2E).expand_as(lses[:1])])
    top = lses.amax(0).nan_to_num(math.nan, math.inf, 0)
    lse = top + (lses - top).exp2().sum(0).log2()
    shares = (lses - lse.nan_to_num(math.nan, math.inf, 0)).exp2()
    return (shares * outs).sum(0), lse[..., 0] / LOG2E


def flash(r):
    return merged(*split_states(r), r.sinks)
