"""Faults of the windowed top-k at the buffer sizes and thresholds of their reports."""

import torch
import triton
import triton.language as tl

import kernelfuzz

from targets.selections import finish, kth, ranked, reference, window, with_candidate_buffer

# The fp32 scores that one block's 227 KiB of shared memory holds. Wider rows take several blocks.
ONE_BLOCK = 57344
_workspaces = {}
_scratch = []


def overflows_16384_candidates(scores, ks, ke, k):
    return with_candidate_buffer(16384, scores, ks, ke, k)


def overflows_from_33_long_rows(scores, ks, ke, k):
    if len(scores) <= 32 or k not in (512, 1024, 2048):
        return reference(scores, ks, ke, k)
    truncated = with_candidate_buffer(4096, scores, ks, ke, k)
    return torch.where((ke - ks > 16384)[:, None], truncated, reference(scores, ks, ke, k))


def bins_low_scores_with_the_padding(scores, ks, ke, k):
    """Below the range of fp16, a score ties with the lanes past the window's end."""
    inside = window(ks, ke, scores.shape[1])
    lanes = window(ks, (ke + 3) // 4 * 4, scores.shape[1]) & ~inside & (ke - ks > k)[:, None]
    return finish(ranked(scores.masked_fill(lanes, -65520), inside | lanes, k), ks, ke, k)


@kernelfuzz.target("window_top_k", nan_rows=True)
def bins_nan_above_infinity(scores, ks, ke, k):
    """The slots that k or more positive NaNs claim stay unwritten."""
    ids, inside = reference(scores, ks, ke, k), window(ks, ke, scores.shape[1])
    claimed = (scores.isnan() & ~scores.signbit() & inside).sum(1)
    return torch.where(((claimed >= k) & (ke - ks > k))[:, None], torch.empty_like(ids), ids)


@kernelfuzz.target("window_top_k", negative_lengths=True, starts="zero")
def waits_for_blocks_that_left(scores, ks, ke, k):
    """As unsigned, a negative length asks for every block of a wide buffer."""
    while scores.shape[1] > ONE_BLOCK and (ke < ks).any():
        pass
    return reference(scores, ks, ke, k)


def loses_winners_behind_a_plateau(scores, ks, ke, k):
    """On its path for long rows, it gathers the first 6144 scores that reach the threshold."""
    inside = window(ks, ke, scores.shape[1])
    gathered = inside & (scores >= kth(scores, ks, ke, k))
    lost = gathered & (gathered.cumsum(1) > max(6144, k)) & (ke - ks >= 8192)[:, None]
    return finish(ranked(scores, inside & ~lost, k), ks, ke, k)


def underflows_a_blocks_share(scores, ks, ke, k):
    """A block whose chunk starts past the end of a row longer than k reads the whole chunk."""
    width = scores.shape[1]
    blocks = -(-width // ONE_BLOCK)
    last = (blocks - 1) * -(-width // blocks)
    stray = (torch.arange(width, device=ks.device) >= last) & ((ke < last) & (ke - ks > k))[:, None]
    return finish(ranked(scores, window(ks, ke, width) | stray, k), ks, ke, k)


def pads_its_workspace_only_once(scores, ks, ke, k):
    """A short row keeps what an earlier call of the same shape left in its unused slots."""
    ids = reference(scores, ks, ke, k)
    before = _workspaces.get(ids.shape, ids)
    _workspaces.clear()
    _workspaces[ids.shape] = torch.where(ids < 0, before, ids)
    return _workspaces[ids.shape].clone()


@kernelfuzz.target("window_top_k", graph_capture=True)
def frees_the_scratch_of_long_rows(scores, ks, ke, k):
    """The scratch is let go after each call, but a graph keeps its address."""
    if scores.is_cuda and scores.shape[1] >= 100_000:
        if torch.cuda.is_current_stream_capturing():
            _scratch.pop().zero_()
        else:
            _scratch[:] = [torch.empty(2**20, dtype=torch.int64, device=scores.device)]
    return reference(scores, ks, ke, k)


@triton.jit
def _take_tickets(tickets_ptr, tied_ptr, counters_ptr, width, tiles):
    row = (tl.program_id(0) // tiles).to(tl.int64)
    columns = tl.program_id(0) % tiles * 1024 + tl.arange(0, 1024)
    tied = tl.load(tied_ptr + row * width + columns, columns < width, 0).to(tl.int32)
    first = tl.atomic_add(counters_ptr + row, tl.sum(tied))
    tl.store(tickets_ptr + row * width + columns, first + tl.cumsum(tied), tied != 0)


@kernelfuzz.target("window_top_k", deterministic=True)
def gives_tied_slots_to_the_first_block(scores, ks, ke, k):
    """A real race: each block of 1024 columns claims slots for its ties from one counter."""
    (rows, width), threshold = scores.shape, kth(scores, ks, ke, k)
    inside, tiles = window(ks, ke, width), triton.cdiv(width, 1024)
    tied = (inside & (scores == threshold)).to(torch.int8).contiguous()
    tickets = ks.new_zeros(rows, width)
    if rows:
        _take_tickets[(rows * tiles,)](tickets, tied, ks.new_zeros(rows), width, tiles)
    lost = tickets > k - (inside & (scores > threshold)).sum(1, keepdim=True)
    lost &= (ke - ks > k)[:, None]
    return finish(ranked(scores, inside & ~lost, k), ks, ke, k)


# Those that show soon enough for test_detection.py, with their kinds of failure.
FAULTY = {
    "overflows_16384_candidates": "wrong",
    "bins_low_scores_with_the_padding": "invalid",
    "loses_winners_behind_a_plateau": "wrong",
    "underflows_a_blocks_share": "invalid",
    "pads_its_workspace_only_once": "invalid",
}
