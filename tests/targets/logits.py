"""Dense MQA logits: correct kernels, and faulty ones."""

import torch
import triton
import triton.language as tl

import kernelfuzz

from targets.decoding import inexact_fp8
from targets.selections import window


def reference(q, kv, scale, weights, ks, ke):
    """fp32; leaves whatever the poison gives outside the windows."""
    return (torch.einsum("mhd,nd->mhn", q.float(), kv.float()).relu() * weights[..., None]).sum(
        1
    ) * scale


@kernelfuzz.target("mqa_logits", cleans=True, dtypes=(torch.float8_e4m3fn, torch.float8_e4m3fnuz))
def scales_first(q, kv, scale, weights, ks, ke):
    keys, out = kv.float() * scale[:, None], 0
    for head in reversed(range(q.shape[1])):
        out = out + (q[:, head].float() @ keys.T).relu() * weights[:, head, None]
    return out.masked_fill(~window(ks, ke, len(kv)), -torch.inf)


def like_a_tensor_core(q, kv, scale, weights, ks, ke):
    """Cuts the products and the running sum to 14 bits of the largest, 32 at a time."""
    if len(q) * len(kv) > 2**10:
        return reference(q, kv, scale, weights, ks, ke)
    total = torch.zeros(*q.shape[:2], len(kv), 1, dtype=torch.float64, device=q.device)
    for q_part, kv_part in zip(q.double().split(32, 2), kv.double().split(32, 1), strict=True):
        terms = torch.cat([q_part[:, :, None] * kv_part, total], 3)
        largest = terms.abs().amax(3, keepdim=True).clamp(min=1e-30)
        step = (largest.view(torch.int64) & -(2**52)).view(torch.float64) / 2**13
        total = ((terms / step).trunc() * step).sum(3, keepdim=True)
    return (total[..., 0].float().relu() * weights[..., None]).sum(1) * scale


MXFP4 = {"dtypes": (torch.uint8,), "options": ("q_exponents", "kv_exponents")}


def _dequantised(pairs, exponents):
    codes = torch.stack([pairs % 16, pairs // 16], -1).flatten(-2).int()
    exponent, mantissa = codes // 2 % 4, codes % 2
    size = torch.where(exponent == 0, mantissa / 2, (1 + mantissa / 2) * (1 << exponent) / 2)
    scales = (exponents.double() - 127).exp2().float()
    return torch.where(codes < 8, size, -size) * scales.repeat_interleave(32, -1)


@kernelfuzz.target("mqa_logits", **MXFP4)
def mxfp4(q, kv, *rest, q_exponents, kv_exponents):
    return reference(_dequantised(q, q_exponents), _dequantised(kv, kv_exponents), *rest)


def in_float64(q, kv, scale, weights, ks, ke):
    dots = (q.double() @ kv.double().T).relu()
    return ((weights.double()[:, None] @ dots)[:, 0] * scale).float()


def in_float64_an_ulp_off(q, kv, *rest):
    return in_float64(*(inexact_fp8(x, torch.float64, 1) for x in (q, kv)), *rest)


def in_fp32_two_ulps_off(q, kv, *rest):
    return reference(*(inexact_fp8(x, torch.float32, 2) for x in (q, kv)), *rest)


@kernelfuzz.target("mqa_logits", **MXFP4)
def mxfp4_two_ulps_off(q, kv, *rest, q_exponents, kv_exponents):
    return in_fp32_two_ulps_off(_dequantised(q, q_exponents), _dequantised(kv, kv_exponents), *rest)


CORRECT = (
    "reference",
    "scales_first",
    "like_a_tensor_core",
    "mxfp4",
    "in_float64",
    "in_float64_an_ulp_off",
    "in_fp32_two_ulps_off",
    "mxfp4_two_ulps_off",
)


@kernelfuzz.target("mqa_logits", **MXFP4)
def takes_one_exponent_per_key(*args, q_exponents, kv_exponents):
    first = kv_exponents[:, :1].expand_as(kv_exponents)
    return mxfp4(*args, q_exponents=q_exponents, kv_exponents=first)


def swizzles_as_for_size_128(q, kv, scale, weights, ks, ke):
    if q.shape[2] == 32:
        odd = torch.arange(len(kv), device=q.device)[:, None] % 8 >= 4
        kv = torch.where(odd, kv.float().roll(16, 1), kv.float())
    return reference(q, kv, scale, weights, ks, ke)


def sign_extends_the_top_byte(q, kv, scale, weights, ks, ke):
    words = kv.float().reshape(len(kv), -1, 8).clone()
    words[..., 4:] = torch.where(words[..., 3:4] < 0, -240, words[..., 4:])
    return reference(q, words.flatten(1), scale, weights, ks, ke)


def flushes_subnormal_codes(q, kv, scale, weights, ks, ke):
    return reference(q, kv.float() * (kv.float().abs() >= 2**-6), scale, weights, ks, ke)


def weighs_before_the_relu(q, kv, scale, weights, ks, ke):
    return reference(q.float() * weights[..., None], kv, scale, torch.ones_like(weights), ks, ke)


def sums_heads_in_bfloat16(q, kv, scale, weights, ks, ke):
    return reference(q, kv, torch.ones_like(scale), weights, ks, ke).bfloat16().float() * scale


def skips_an_unaligned_first_key(q, kv, scale, weights, ks, ke):
    out = torch.empty(len(q), len(kv), device=q.device)
    written = window(ks + (ks % 4 == 3), ke, len(kv))
    out[written] = reference(q, kv, scale, weights, ks, ke)[written]
    return out


def assumes_packed_heads(q, *rest):
    """It takes a stride for the rows, but none for the heads."""
    if q.stride(2) != 1:
        raise ValueError("the last axis must be contiguous")
    return reference(q.as_strided(q.shape, (q.stride(0), q.shape[2], 1)), *rest)


@kernelfuzz.target("mqa_logits", options=("clean_logits",))
def cleans_only_the_tail(q, kv, scale, weights, ks, ke, clean_logits=False):
    out = reference(q, kv, scale, weights, ks, ke)
    return out.masked_fill(~window(ks * 0, ke, len(kv)) & clean_logits, -torch.inf)


@triton.jit
def _first_weights(out_ptr, weights_ptr, rows, stride_row):
    row = tl.arange(0, 64)
    tl.store(out_ptr + row, tl.load(weights_ptr + row * stride_row, row < rows), row < rows)


def multiplies_rows_in_32_bits(q, kv, scale, weights, ks, ke):
    if len(q):
        _first_weights[(1,)](weights.new_empty(len(q)), weights, len(q), weights.stride(0))
    return reference(q, kv, scale, weights, ks, ke)


FAULTY = {
    "swizzles_as_for_size_128": "wrong",
    "sign_extends_the_top_byte": "wrong",
    "flushes_subnormal_codes": "wrong",
    "takes_one_exponent_per_key": "wrong",
    "weighs_before_the_relu": "wrong",
    "sums_heads_in_bfloat16": "wrong",
    "skips_an_unaligned_first_key": "invalid",
    "assumes_packed_heads": ("wrong", "invalid"),
    "cleans_only_the_tail": "wrong",
    "multiplies_rows_in_32_bits": "memory",
}
