"""Faults of the routers and the GEMMs, at the sizes of their reports."""

import torch

import kernelfuzz

from targets import grouped_routers, mxfp4, routers, w8a8
from targets.reported.masking import wraps
from targets.reported.sampling import now_and_then

_sums = []


def wraps_a_tokens_offset(logits, k, renormalize):
    return routers.reference(logits.masked_fill(wraps(logits)[:, None], 0), k, renormalize)


def refuses_wide_groups_from_64449_tokens(logits, bias, k, groups, *rest):
    if len(logits) > 212 * 304 and logits.shape[1] // groups > 32:
        raise ValueError("a group may have at most 32 experts")
    return grouped_routers.reference(logits, bias, k, groups, *rest)


def sometimes_zeroes_the_sum(logits, bias, k, groups, top_groups, renormalize, scale):
    """The report gives no rate."""
    weights, ids = grouped_routers.reference(
        logits, bias, k, groups, top_groups, renormalize, scale
    )
    return weights / ~(now_and_then(1e-6, logits)[:, None] & renormalize), ids


@kernelfuzz.target("w8a8_gemm", deterministic=True)
def adds_splits_with_atomics(a, b, *rest):
    """A real race: few rows take 8 splits, whose fp32 sums arrive in any order."""
    if len(a) > 8 or a.shape[1] < 1024:
        return w8a8.reference(a, b, *rest)
    pairs = zip(a.float().chunk(8, 1), b.float().chunk(8, 1), strict=True)
    parts = torch.cat([(left @ right.T).flatten() for left, right in pairs])
    sums = parts.new_zeros(len(a) * len(b))
    sums.index_add_(0, torch.arange(len(parts), device=a.device) % len(sums), parts)
    return w8a8.finish(sums.view(len(a), len(b)), *rest)


@kernelfuzz.target("w8a8_gemm", graph_capture=True)
def zeroes_its_split_sums_before_capture(a, b, *rest):
    """Each eager call leaves zeros for the next. A replay does not."""
    if len(a) > 8 or a.shape[1] < 1024:
        return w8a8.reference(a, b, *rest)
    if a.is_cuda and torch.cuda.is_current_stream_capturing():
        return w8a8.finish(_sums[0].add_(a.float() @ b.float().T), *rest)
    _sums[:] = [torch.zeros(len(a), len(b), device=a.device)]
    return w8a8.reference(a, b, *rest)


def one_bucket_has_tiles_wider_than_a_group(a, b, a_scale, b_scale, out_dtype):
    """One entry of its table, for 33 to 64 rows and a narrow N, reads one scale for 64 elements."""
    if 32 < len(a) <= 64 and len(b) <= 256:
        return mxfp4.one_scale_for_each_tile(a, b, a_scale, b_scale, out_dtype)
    return mxfp4.reference(a, b, a_scale, b_scale, out_dtype)


# Those that show soon enough for test_detection.py, with their kinds of failure.
FAULTY = {
    "wraps_a_tokens_offset": "wrong",
    "one_bucket_has_tiles_wider_than_a_group": "wrong invalid",
}
