"""Merges of attention states: correct kernels, and faulty ones of each kind."""

import math

import torch
import torch.nn.functional as F

import kernelfuzz

from targets.reported.masking import wraps

LOG2E = math.log2(math.e)


def weighed(a, a_lse, b, b_lse, top=None, weights=torch.float32, sums=torch.float32):
    top = torch.maximum(a_lse, b_lse) if top is None else top
    a_weight, b_weight = (a_lse - top).exp(), (b_lse - top).exp()
    total = a_weight + b_weight
    a_weight, b_weight = ((w / total).to(weights).to(sums)[..., None] for w in (a_weight, b_weight))
    return (a_weight * a.to(sums) + b_weight * b.to(sums)).to(a.dtype), top + total.log()


def reference(a, a_lse, b, b_lse):
    return weighed(a, a_lse, b, b_lse)


@kernelfuzz.target("merge_states", empty_rows="zero")
def by_the_formula(a, a_lse, b, b_lse):
    """In fp32, so that the rounding of the lse goes into both weights."""
    lse = torch.logaddexp(a_lse, b_lse)
    a_weight, b_weight = ((side - lse).exp().nan_to_num(0)[..., None] for side in (a_lse, b_lse))
    return (a_weight * a + b_weight * b).to(a.dtype), lse


@kernelfuzz.target("merge_states", empty_rows="ignored")
def in_base_2(a, a_lse, b, b_lse):
    """It normalises last, by a reciprocal."""
    a_lse, b_lse = a_lse * LOG2E, b_lse * LOG2E
    top = torch.maximum(a_lse, b_lse)
    a_weight, b_weight = (a_lse - top).exp2(), (b_lse - top).exp2()
    total = a_weight + b_weight
    out = (a_weight[..., None] * a + b_weight[..., None] * b) * total.reciprocal()[..., None]
    return out.to(a.dtype), (top + total.log2()) * math.log(2)


def by_a_sigmoid(a, a_lse, b, b_lse):
    """As ring attention updates its running state."""
    out = a.float() - torch.sigmoid(b_lse - a_lse)[..., None] * (a.float() - b.float())
    lse = torch.where(a_lse.isneginf(), b_lse, a_lse - F.logsigmoid(a_lse - b_lse))
    return out.to(a.dtype), lse


CORRECT = ["reference", "by_the_formula", "in_base_2", "by_a_sigmoid"]


@kernelfuzz.target("merge_states", empty_rows="zero")
def subtracts_infinity_from_itself(a, a_lse, b, b_lse):
    return reference(a, a_lse, b, b_lse)


def gives_base_2_to_a_natural_merge(a, a_lse, b, b_lse):
    out, lse = reference(a, a_lse * LOG2E, b, b_lse * LOG2E)
    return out, lse / LOG2E


def mixes_bases_beyond_64_heads(a, *rest):
    too_many = a.shape[1] > 64 and a.shape[2] >= 128
    return (gives_base_2_to_a_natural_merge if too_many else reference)(a, *rest)


def subtracts_no_maximum(a, a_lse, b, b_lse):
    return weighed(a, a_lse, b, b_lse, top=torch.zeros_like(a_lse))


def takes_minus_50000_for_empty(a, a_lse, b, b_lse):
    return reference(a, a_lse.clamp(min=-5e4), b, b_lse.clamp(min=-5e4))


def takes_an_lse_of_zero_for_empty(a, a_lse, b, b_lse):
    return reference(a, a_lse, b, b_lse.masked_fill((b_lse == 0) & a_lse.isfinite(), -math.inf))


def keeps_the_larger_lse(a, a_lse, b, b_lse):
    return reference(a, a_lse, b, b_lse)[0], torch.maximum(a_lse, b_lse)


def drops_a_side_10_below(a, a_lse, b, b_lse):
    out, lse = reference(a, a_lse, b, b_lse)
    return torch.where((a_lse - b_lse > 10)[..., None], a, out), lse


def rounds_its_weights(a, a_lse, b, b_lse):
    return weighed(a, a_lse, b, b_lse, weights=a.dtype)


def sums_in_fp16(a, a_lse, b, b_lse):
    return weighed(
        a, a_lse, b, b_lse, sums=torch.float16 if a.dtype == torch.bfloat16 else torch.float32
    )


def reads_the_lse_heads_first(a, a_lse, b, b_lse):
    a_lse, b_lse = (lse.reshape(lse.shape[::-1]).T for lse in (a_lse, b_lse))
    return reference(a, a_lse, b, b_lse)


def gives_b_the_strides_of_a(a, a_lse, b, b_lse):
    """Only where that stays inside b, as it does if only b's heads are padded."""
    if a.is_contiguous() and b.stride(2) == 1 and b.stride(0) < 2**20:
        b = b.as_strided(b.shape, a.stride())
    return reference(a, a_lse, b, b_lse)


def merges_whole_vectors_only(a, a_lse, b, b_lse):
    out, lse = reference(a, a_lse, b, b_lse)
    out[..., a.shape[2] // 8 * 8 :] = 0
    return out, lse


def stops_at_512_columns(a, a_lse, b, b_lse):
    out, lse = reference(a, a_lse, b, b_lse)
    out[..., 512:] = a[..., 512:]
    return out, lse


def has_tokens_on_the_grids_second_axis(a, *rest):
    if len(a) > 65535:
        raise RuntimeError("invalid configuration argument")
    return reference(a, *rest)


def wraps_a_tokens_offset(a, a_lse, b, b_lse):
    return reference(a.masked_fill(wraps(a)[:, None, None], 0), a_lse, b, b_lse)


def wraps_the_outputs_offset(a, a_lse, b, b_lse):
    """The bundled kernel does the work, as plain torch has no room for it at this size."""
    from kernelfuzz.kernels.merge_states import merge_states

    out, lse = merge_states(a, a_lse, b, b_lse)
    out[-(-(2**31) // max(out.stride(0), 1)) :] = 0
    return out, lse


# engine/test_detection.py takes this one through a worker, and ops/test_kv_cache.py has them all.
FAULTY = {"wraps_a_tokens_offset": "wrong"}
