"""Faults of the dense and paged logits and of the indexer, at the sizes of their reports."""

import torch
import triton
import triton.language as tl

import kernelfuzz

from targets import indexers, logits, pages, selections
from targets.reported.masking import wraps


@kernelfuzz.target("mqa_logits", dtypes=(torch.float8_e4m3fnuz, torch.float8_e4m3fn))
def sign_extends_when_it_converts(q, kv, *rest):
    native = kv.dtype == torch.float8_e4m3fnuz
    return (logits.reference if native else logits.sign_extends_the_top_byte)(q, kv, *rest)


@kernelfuzz.target("mqa_logits", options=("clean_logits",))
def shifts_uncleaned_rows_to_their_start(q, kv, scale, weights, ks, ke, clean_logits=True):
    out = logits.reference(q, kv, scale, weights, ks, ke)
    if clean_logits:
        return out.masked_fill(~selections.window(ks, ke, len(kv)), -torch.inf)
    return out.gather(1, (torch.arange(len(kv), device=q.device) + ks[:, None]) % len(kv))


@triton.jit
def _read_lengths(out_ptr, lengths_ptr, batch):
    units = tl.arange(0, 128)
    tl.store(out_ptr + units, tl.load(lengths_ptr + tl.minimum(units, batch)))


def idle_units_read_past_the_lengths(q, cache, weights, lengths, table, max_len):
    """With fewer chunks of 256 than units. It makes no use of what it reads."""
    if 0 < ((lengths + 255) // 256).sum() < 128:
        _read_lengths[(1,)](lengths.new_empty(128), lengths, len(lengths))
    return pages.reference(q, cache, weights, lengths, table, max_len)


def searches_past_32_empty_contexts(q, cache, weights, lengths, table, max_len):
    """The prefix sums are padded to a multiple of 32, which hides the step too many."""
    if len(lengths):
        sums = torch.nn.functional.pad(lengths, (0, -len(lengths) % 32)).cumsum(0).tolist()
        sums[sum(total == 0 for total in sums[: len(lengths)])]
    return pages.reference(q, cache, weights, lengths, table, max_len)


def wraps_the_outputs_byte_offset(q, cache, weights, lengths, table, max_len):
    """The bundled kernel does the work, as plain torch has no room for it at this size."""
    from kernelfuzz.kernels.paged_mqa_logits import paged_mqa_logits

    out = paged_mqa_logits(q, cache, weights, lengths, table, max_len)
    return out.masked_fill_(wraps(out, out.itemsize)[:, None], torch.nan)


def wraps_a_blocks_offset(q, cache, weights, lengths, table, max_len):
    """Such a block is read from elsewhere."""
    moved = table.masked_fill(wraps(cache)[table.long()], 0)
    return pages.reference(q, cache, weights, lengths, moved, max_len)


def spills_a_chunk_into_the_next_row(q, cache, weights, lengths, table, max_len):
    """Only a context as long as the output has no room for the rest of its last 64 columns."""
    out = pages.reference(q, cache, weights, lengths, table, max_len).contiguous()
    spilling = (lengths[:-1] == max_len).nonzero().flatten()
    out[(spilling + 1) * q.shape[1], : -max_len % 64] = -torch.inf
    return out


@kernelfuzz.target("paged_mqa_logits", wild_unused_ids=True)
def prefetches_the_block_after_the_context(q, cache, weights, lengths, table, max_len):
    """Only if the context fills its last block."""
    block = cache.shape[1]
    for length, ids in zip(lengths.tolist(), table.tolist(), strict=True):
        if 0 < length < max_len and length % block == 0:
            cache[ids[length // block]]
    return pages.by_sequence(q, cache, weights, lengths, table, max_len)


def selects_from_rows_with_a_clean_tail(q, kv, scale, weights, ks, ke, k):
    scores = logits.cleans_only_the_tail(q, kv, scale, weights, ks, ke, clean_logits=True)
    return indexers.whole_row(scores, ks, ke, k)


@kernelfuzz.target("indexer", options=("chunk_rows",))
def gives_a_short_last_chunk_the_wrong_starts(q, kv, scale, weights, ks, ke, k, chunk_rows=None):
    ids = indexers.windowed_without_cleaning(q, kv, scale, weights, ks, ke, k)
    if chunk_rows and len(q) > chunk_rows and (left := len(q) % chunk_rows):
        shift = (ks[-left:] - ks[:left])[:, None]
        ids[-left:] += shift * (ids[-left:] >= 0)
    return ids


def selects_on_another_stream(q, kv, scale, weights, ks, ke, k):
    """A real race: the selection does not wait for the logits."""
    side = torch.cuda.Stream(q.device)
    side.wait_stream(torch.cuda.current_stream())
    scores = logits.reference(q, kv, scale, weights, ks, ke)
    with torch.cuda.stream(side):
        ids = selections.reference(scores, ks, ke, k)
    torch.cuda.synchronize()
    return ids


# Those that show soon enough for test_detection.py, with their kinds of failure.
FAULTY = {
    "sign_extends_when_it_converts": "wrong",
    "shifts_uncleaned_rows_to_their_start": "wrong invalid",
    "idle_units_read_past_the_lengths": "memory",
    "wraps_a_blocks_offset": "wrong invalid",
    "spills_a_chunk_into_the_next_row": "invalid",
    "prefetches_the_block_after_the_context": "error",
    "selects_from_rows_with_a_clean_tail": "invalid",
    "gives_a_short_last_chunk_the_wrong_starts": "invalid wrong",
}
