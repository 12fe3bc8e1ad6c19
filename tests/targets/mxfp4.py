"""MXFP4 GEMMs: correct ones, and a faulty one for each kind that has been reported."""

import torch

import kernelfuzz
from kernelfuzz.oracles import formats

from targets.decoding import inexact_power
from targets.w8a8 import beyond, cut_off

VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def values(pairs, table=VALUES):
    codes = torch.stack([pairs % 16, pairs // 16], 2).flatten(1).long()
    return torch.tensor([*table, *(-x for x in table)], device=pairs.device)[codes]


def powers(exponents):
    return torch.where(exponents == 255, torch.nan, (exponents.double() - 127).exp2().float())


def widened(pairs, scales, table=VALUES):
    return values(pairs, table) * scales.repeat_interleave(32, 1)


def reference(a, b, a_scale, b_scale, out_dtype):
    return (widened(a, powers(a_scale)) @ widened(b, powers(b_scale)).T).to(out_dtype)


def scales_each_groups_dot(a, b, a_scale, b_scale, out_dtype):
    out = torch.zeros(len(a), len(b), device=a.device)
    left, right = values(a).split(32, 1), values(b).split(32, 1)
    for group in reversed(range(len(left))):
        scale = powers(a_scale[:, group, None]) * powers(b_scale[:, group])
        out += left[group] @ right[group].T * scale
    return out.to(out_dtype)


def shifted(exponents):
    return (exponents.int() << 23).view(torch.float32)


@kernelfuzz.target("mxfp4_gemm", lowest_scale=2, options=("preshuffled",))
def through_bfloat16(a, b, a_scale, b_scale, out_dtype, preshuffled=False):
    if preshuffled:
        b, b_scale = formats.unshuffle(b), formats.unshuffle_scales(b_scale)
    left, right = (widened(x, shifted(s)).bfloat16() for x, s in ((a, a_scale), (b, b_scale)))
    return (left.double() @ right.double().T).to(out_dtype)


def _with_powers(power):
    def gemm(a, b, a_scale, b_scale, out_dtype):
        left, right = (widened(x, power(s.long() - 127)) for x, s in ((a, a_scale), (b, b_scale)))
        return (left @ right.T).to(out_dtype)

    return gemm


in_float64 = _with_powers(lambda exponents: 2 ** exponents.double())
in_float64_an_ulp_off = _with_powers(lambda exponents: inexact_power(exponents, torch.float64, 1))
in_fp32_two_ulps_off = _with_powers(lambda exponents: inexact_power(exponents, torch.float32, 2))

CORRECT = (
    "reference",
    "scales_each_groups_dot",
    "through_bfloat16",
    "in_float64",
    "in_float64_an_ulp_off",
    "in_fp32_two_ulps_off",
)


def one_scale_for_each_tile(a, b, a_scale, b_scale, out_dtype):
    """Large batches take tiles of 64."""
    groups = torch.arange(a_scale.shape[1], device=a.device)
    return reference(
        a, b, a_scale[:, groups // 2 * 2 if len(a) > 16 else groups], b_scale, out_dtype
    )


@kernelfuzz.target("mxfp4_gemm", options=("split_k",))
def splits_by_elements_not_bytes(a, b, a_scale, b_scale, out_dtype, split_k=1):
    left, right = widened(a, powers(a_scale)), widened(b, powers(b_scale))
    each = -(-left.shape[1] // split_k)
    parts = [slice(start, start + 2 * each) for start in range(0, left.shape[1], each)]
    return sum(left[:, part] @ right[:, part].T for part in parts).to(out_dtype)


def loads_scales_past_the_end(a, b, a_scale, b_scale, out_dtype):
    """The values are masked, so it takes a NaN scale to show."""
    groups = b_scale.shape[1] + -b_scale.shape[1] % 4
    a, b = (torch.nn.functional.pad(x, (0, 16 * groups - x.shape[1])) for x in (a, b))
    a_scale = torch.nn.functional.pad(a_scale, (0, groups - a_scale.shape[1]))
    return reference(a, b, a_scale, beyond(b_scale, groups), out_dtype)


@kernelfuzz.target("mxfp4_gemm", options=("preshuffled",))
def leaves_the_scales_shuffled(a, b, a_scale, b_scale, out_dtype, preshuffled=False):
    return reference(a, formats.unshuffle(b) if preshuffled else b, a_scale, b_scale, out_dtype)


def swaps_the_weights_nibbles(a, b, a_scale, b_scale, out_dtype):
    return reference(a, b % 16 * 16 + b // 16, a_scale, b_scale, out_dtype)


def takes_the_subnormal_for_a_normal(a, b, a_scale, b_scale, out_dtype):
    right = widened(b, powers(b_scale), (0, 0.75, *VALUES[2:]))
    return (widened(a, powers(a_scale)) @ right.T).to(out_dtype)


def takes_the_lowest_scale_for_zero(a, b, a_scale, b_scale, out_dtype):
    return (widened(a, shifted(a_scale)) @ widened(b, shifted(b_scale)).T).to(out_dtype)


def widens_to_float16(a, b, a_scale, b_scale, out_dtype):
    left, right = (widened(x, powers(s)).half().float() for x, s in ((a, a_scale), (b, b_scale)))
    return (left @ right.T).to(out_dtype)


def one_element_lacks_its_last_term(a, b, a_scale, b_scale, out_dtype):
    left, right = widened(a, powers(a_scale)), widened(b, powers(b_scale))
    sums = left @ right.T
    if left.shape[1] >= 1024:
        sums[-1, -1] -= left[-1, -1] * right[-1, -1]
    return sums.to(out_dtype)


def cuts_bfloat16_off(a, b, a_scale, b_scale, out_dtype):
    return cut_off(reference(a, b, a_scale, b_scale, torch.float32), out_dtype)


def sums_splits_in_the_output_dtype(a, b, a_scale, b_scale, out_dtype):
    splits = zip(
        a.split(256, 1), b.split(256, 1), a_scale.split(16, 1), b_scale.split(16, 1), strict=True
    )
    return sum(reference(*split, out_dtype) for split in splits)


FAULTY = {
    "one_element_lacks_its_last_term": "wrong",
    "cuts_bfloat16_off": "wrong",
    "sums_splits_in_the_output_dtype": "wrong invalid",
    "one_scale_for_each_tile": "wrong invalid",
    "splits_by_elements_not_bytes": "wrong invalid",
    "loads_scales_past_the_end": "invalid",
    "leaves_the_scales_shuffled": "wrong invalid",
    "swaps_the_weights_nibbles": "wrong invalid",
    "takes_the_subnormal_for_a_normal": "wrong",
    "takes_the_lowest_scale_for_zero": "wrong",
    "widens_to_float16": "wrong invalid",
}
