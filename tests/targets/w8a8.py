"""8-bit GEMMs: correct ones, and a faulty one for each kind that has been reported."""

import torch

import kernelfuzz

from targets.decoding import inexact_fp8


def finish(sums, a_scale, b_scale, bias, out_dtype):
    out = sums * a_scale * b_scale.T
    return (out if bias is None else out + bias).to(out_dtype)


def reference(a, b, *rest):
    return finish(a.float() @ b.float().T, *rest)


def scales_first_bias_last(a, b, a_scale, b_scale, bias, out_dtype):
    out = ((a.float() * a_scale) @ (b.float() * b_scale).T).to(out_dtype)
    return out if bias is None else out + bias.to(out_dtype)


def like_a_tensor_core(a, b, *rest):
    """FP8 sums are cut to 13 bits after each 128 terms, and never move to fp32."""
    sums = torch.zeros(len(a), len(b), device=a.device)
    for left, right in zip(a.float().split(128, 1), b.float().split(128, 1), strict=True):
        sums += left @ right.T
        if a.dtype != torch.int8:
            sums.view(torch.int32).bitwise_and_(-(2**10))
    return finish(sums, *rest)


def cut_off(values, dtype):
    if dtype != torch.bfloat16:
        return values.to(dtype)
    return (values.view(torch.int32) & -(2**16)).view(torch.float32).to(dtype)


@kernelfuzz.target("w8a8_gemm", rounding="any", per_tensor=("a",))
def says_that_it_cuts_off(a, b, a_scale, b_scale, bias, out_dtype):
    return cut_off(reference(a, b, a_scale[:1], b_scale, bias, torch.float32), out_dtype)


def in_float64(a, b, *rest):
    return finish(a.double() @ b.double().T, *rest)


def in_float64_an_ulp_off(a, b, *rest):
    return in_float64(*(inexact_fp8(x, torch.float64, 1) for x in (a, b)), *rest)


def in_fp32_two_ulps_off(a, b, *rest):
    return reference(*(inexact_fp8(x, torch.float32, 2) for x in (a, b)), *rest)


CORRECT = (
    "reference",
    "scales_first_bias_last",
    "like_a_tensor_core",
    "says_that_it_cuts_off",
    "in_float64",
    "in_float64_an_ulp_off",
    "in_fp32_two_ulps_off",
)


def beyond(matrix, columns):
    """What a kernel sees that reads each row up to `columns`."""
    strides = matrix.stride() if matrix.stride(1) == 1 else (0, 0)
    if strides == (0, 0) or matrix.untyped_storage().nbytes() < 2**15 + matrix.numel():
        return torch.nn.functional.pad(matrix.float(), (0, columns - matrix.shape[1]))
    return matrix.as_strided((len(matrix), columns), strides).float()


def rebuilds_strides_from_shapes(a, b, *rest):
    return reference(a.as_strided(a.shape, (a.shape[1], 1)) if a.stride(1) == 1 else a, b, *rest)


def masks_only_one_operand(a, b, *rest):
    """0 times whatever follows b is 0, unless that is NaN."""
    depth = a.shape[1] + -a.shape[1] % 64
    left = torch.nn.functional.pad(a.float(), (0, depth - a.shape[1]))
    return finish(left @ beyond(b, depth).T, *rest)


def splits_overlap(a, b, *rest):
    """Few rows take 8 splits, each rounded up to whole tiles."""
    depth = a.shape[1]
    if len(a) > 8 or depth < 1024:
        return reference(a, b, *rest)
    each = -(-depth // 8)
    parts = [slice(start, start + each + -each % 128) for start in range(0, depth, each)]
    return finish(sum(a[:, part].float() @ b[:, part].float().T for part in parts), *rest)


@kernelfuzz.target("w8a8_gemm", options=("split_k",))
def adds_the_bias_in_every_split(a, b, a_scale, b_scale, bias, out_dtype, split_k=1):
    return reference(a, b, a_scale, b_scale, None if bias is None else bias * split_k, out_dtype)


@kernelfuzz.target("w8a8_gemm", options=("preshuffled",))
def takes_shuffled_weights_for_plain(a, b, a_scale, b_scale, bias, out_dtype, preshuffled=False):
    return reference(a, b, a_scale, b_scale, bias, out_dtype)


def sums_splits_in_the_output_dtype(a, b, a_scale, b_scale, bias, out_dtype):
    halves = zip(a.split(512, 1), b.split(512, 1), strict=True)
    out = sum(reference(x, y, a_scale, b_scale, None, out_dtype) for x, y in halves)
    return out if bias is None else out + bias.to(out_dtype)


def large_batches_need_whole_tiles(a, b, *rest):
    assert len(a) < 256 or len(b) % 64 == 0
    return reference(a, b, *rest)


def one_element_lacks_its_last_term(a, b, *rest):
    sums = a.float() @ b.float().T
    if sums.numel() > 2**16:
        sums[-1, -1] -= a[-1, -1].float() * b[-1, -1].float()
    return finish(sums, *rest)


@kernelfuzz.target("w8a8_gemm", dtypes=(torch.float8_e4m3fn, torch.float8_e4m3fnuz))
def halves_fn_to_get_fnuz(a, b, *rest):
    """Right but for ±240, whose bytes are NaN in e4m3fn."""
    if a.dtype == torch.float8_e4m3fnuz:
        a = a.view(torch.float8_e4m3fn).float() / 2
    return reference(a, b, *rest)


def flushes_subnormals(a, b, *rest):
    return reference(a, torch.where(b.float().abs() < 2**-6, 0, b.float()), *rest)


def negates_int8_to_take_its_size(a, b, *rest):
    return reference(a.clamp(min=-127) if a.dtype == torch.int8 else a, b, *rest)


def cuts_bfloat16_off(a, b, a_scale, b_scale, bias, out_dtype):
    return cut_off(reference(a, b, a_scale, b_scale, bias, torch.float32), out_dtype)


def rounds_ties_away_from_zero(a, b, a_scale, b_scale, bias, out_dtype):
    out = reference(a, b, a_scale, b_scale, bias, torch.float32)
    if out_dtype == torch.bfloat16:
        out = (out.view(torch.int32) + 2**15).view(torch.float32)
    return cut_off(out, out_dtype)


def rounds_before_scaling(a, b, a_scale, b_scale, bias, out_dtype):
    return finish((a.float() @ b.float().T).to(out_dtype), a_scale, b_scale, bias, out_dtype)


FAULTY = {
    "rebuilds_strides_from_shapes": "wrong invalid crash",
    "masks_only_one_operand": "invalid",
    "splits_overlap": "wrong",
    "adds_the_bias_in_every_split": "wrong",
    "takes_shuffled_weights_for_plain": "wrong invalid",
    "sums_splits_in_the_output_dtype": "wrong invalid",
    "large_batches_need_whole_tiles": "error",
    "one_element_lacks_its_last_term": "wrong",
    "halves_fn_to_get_fnuz": "invalid",
    "flushes_subnormals": "wrong",
    "negates_int8_to_take_its_size": "wrong",
    "cuts_bfloat16_off": "wrong",
    "rounds_ties_away_from_zero": "wrong",
    "rounds_before_scaling": "wrong invalid",
}
