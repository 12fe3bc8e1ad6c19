"""Windowed top-k kernels: correct ones, and one faulty one for each kind that has been reported."""

import torch
import triton
import triton.language as tl

import kernelfuzz

INF = torch.inf


def window(ks, ke, width):
    columns = torch.arange(width, device=ks.device)
    return (columns >= ks[:, None]) & (columns < ke[:, None])


def finish(order, ks, ke, k):
    ids = torch.nn.functional.pad(order[:, :k] - ks[:, None], (0, max(k - order.shape[1], 0)))
    return ids.masked_fill(torch.arange(k, device=ks.device) >= (ke - ks)[:, None], -1).int()


def ranked(scores, inside, k):
    """In float64, where -inf inside a window can still beat everything outside."""
    keys = torch.where(inside, scores.double().clamp(-1e300, 1e300), -INF)
    return keys.topk(min(k, keys.shape[1])).indices


def reference(scores, ks, ke, k):
    return finish(ranked(scores, window(ks, ke, scores.shape[1]), k), ks, ke, k)


def row_by_row(scores, ks, ke, k):
    """int64, the highest index first on ties, worst first."""
    ids = torch.full((len(scores), k), -1, device=scores.device)
    for row, (start, stop) in enumerate(zip(ks.tolist(), ke.tolist(), strict=True)):
        best = scores[row, start:stop].sort(stable=True).indices[-k:]
        ids[row, : len(best)] = best
    return ids


@kernelfuzz.target("window_top_k", indices="absolute", order="by_score")
def absolute(scores, ks, ke, k):
    ids = reference(scores, ks, ke, k)
    return torch.where(ids < 0, -1, ids + ks[:, None])


@kernelfuzz.target(
    "window_top_k", ties="first", order="by_index", negative_lengths=True, deterministic=True
)
def by_threshold(scores, ks, ke, k):
    """Finds the k-th integer key, and compacts the columns that reach it."""
    inside, columns = window(ks, ke, scores.shape[1]), scores.shape[1]
    keys = (scores + 0.0).contiguous().view(torch.int32).long()
    keys = torch.where(keys < 0, -(2**31) - keys, keys).masked_fill(~inside, -(2**40))
    threshold = keys.sort(descending=True).values[:, min(k, columns) - 1, None]
    above, tied = keys > threshold, keys == threshold
    chosen = inside & (above | (tied & (tied.cumsum(1) <= k - above.sum(1, keepdim=True))))
    rows, places = chosen.nonzero().unbind(1)
    ids = ks.new_full((len(scores), k), -1)
    ids[rows, chosen.cumsum(1)[rows, places] - 1] = places.int() - ks[rows]
    return ids


CORRECT = ("reference", "row_by_row", "absolute", "by_threshold")


def kth(scores, ks, ke, k):
    last = reference(scores, ks, ke, k)[:, -1:].clamp(min=0) + ks[:, None]
    return scores.gather(1, last.clamp(max=scores.shape[1] - 1).long())


def with_candidate_buffer(size, scores, ks, ke, k):
    """Bins by the top byte of fp16, and keeps the first `size` of the boundary bin."""
    inside = window(ks, ke, scores.shape[1])
    bins = scores.half().view(torch.int16) >> 8
    boundary = inside & (bins == kth(scores, ks, ke, k).half().view(torch.int16) >> 8)
    lost = boundary & (boundary.cumsum(1) > max(size, k))
    return finish(ranked(scores, inside & ~lost, k), ks, ke, k)


def overflows_its_candidate_buffer(scores, ks, ke, k):
    return with_candidate_buffer(4096, scores, ks, ke, k)


def overflows_its_tie_buffer(scores, ks, ke, k):
    ids = reference(scores, ks, ke, k)
    values = scores.gather(1, (ids + ks[:, None]).clamp(0, scores.shape[1] - 1).long())
    tied = (values == kth(scores, ks, ke, k)) & (ke - ks > k)[:, None]
    return ids.masked_fill(tied & (tied.cumsum(1) > 1024), -1)


def pads_lanes_with_the_lowest_float(scores, ks, ke, k):
    lanes = window(ks // 4 * 4, (ke + 3) // 4 * 4, scores.shape[1]) & (ke - ks > k)[:, None]
    inside = window(ks, ke, scores.shape[1])
    padded = torch.where(inside, scores, torch.finfo(torch.float32).min)
    return finish(ranked(padded, inside | lanes, k), ks, ke, k)


@kernelfuzz.target("window_top_k", nan_rows=True)
def leaves_slots_unwritten_after_nan(scores, ks, ke, k):
    out = torch.empty(len(scores), k, dtype=torch.int32, device=scores.device)
    sound = ~(scores.isnan() & window(ks, ke, scores.shape[1])).any(1)
    out[sound] = reference(scores, ks, ke, k)[sound]
    return out


@kernelfuzz.target("window_top_k", negative_lengths=True)
def reads_a_negative_length_as_unsigned(scores, ks, ke, k):
    return reference(scores, ks, torch.where(ke < ks, scores.shape[1], ke), k)


def stops_its_search_unconverged(scores, ks, ke, k):
    """Ranks by all but the last three bits."""
    coarse = (scores.contiguous().view(torch.int32) & ~7).view(torch.float32)
    return reference(coarse, ks, ke, k)


def underflows_on_a_short_row(scores, ks, ke, k):
    """The second half of a wide row belongs to a block whose share may be negative."""
    half = scores.shape[1] // 2
    return reference(scores, ks, torch.where((ke - ks < half) & (half > 4096), ke + 1, ke), k)


def ignores_the_start_of_long_rows(scores, ks, ke, k):
    start = torch.where(ke - ks > 4096, 0, ks)
    return reference(scores, start, start + ke - ks, k)


@triton.jit
def _peek(scores_ptr, ks_ptr, ke_ptr, width, stride_row, stride_col):
    row = tl.program_id(0).to(tl.int64)
    last = tl.load(ke_ptr + row)
    tl.load(scores_ptr + row * stride_row + last * stride_col, last < width)


def reads_one_past_the_window(scores, ks, ke, k):
    """It makes no use of what it reads."""
    _peek[(min(len(scores), 4),)](scores, ks, ke, scores.shape[1], *scores.stride())
    return reference(scores, ks, ke, k)


@kernelfuzz.target("window_top_k", ties="first")
def breaks_its_tie_rule(scores, ks, ke, k):
    return row_by_row(scores, ks, ke, k)


@kernelfuzz.target("window_top_k", order="by_index")
def breaks_its_order(scores, ks, ke, k):
    return reference(scores, ks, ke, k)


def repeats_an_index(scores, ks, ke, k):
    ids = reference(scores, ks, ke, k)
    ids[:, -1] = torch.where(ke - ks == k + 1, ids[:, 0], ids[:, -1])
    return ids


FAULTY = {
    "overflows_its_candidate_buffer": "wrong",
    "overflows_its_tie_buffer": "invalid",
    "pads_lanes_with_the_lowest_float": "invalid",
    "leaves_slots_unwritten_after_nan": "invalid",
    "reads_a_negative_length_as_unsigned": "invalid",
    "stops_its_search_unconverged": "wrong",
    "underflows_on_a_short_row": "invalid",
    "ignores_the_start_of_long_rows": "wrong",
    "reads_one_past_the_window": "memory",
    "breaks_its_tie_rule": "wrong",
    "breaks_its_order": "wrong",
    "repeats_an_index": "invalid",
}
