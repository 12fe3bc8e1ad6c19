"""GEMMs in 16 bits: correct kernels, and faulty ones of each kind."""

import torch

import kernelfuzz

from targets.reported.masking import wraps
from targets.w8a8 import beyond, cut_off


def finish(sums, bias, out_dtype):
    return (sums if bias is None else sums + bias.float()).to(out_dtype)


def splits(a, b, count):
    pairs = zip(a.float().chunk(count, 1), b.float().chunk(count, 1), strict=True)
    return [left @ right.T for left, right in pairs]


def reference(a, b, bias, out_dtype):
    return finish(a.float() @ b.float().T, bias, out_dtype)


@kernelfuzz.target("gemm", options=["split_k"])
def starts_from_the_bias(a, b, bias, out_dtype, split_k=3):
    return sum(splits(a, b, split_k)[::-1], 0 if bias is None else bias.float()).to(out_dtype)


def in_float64_with_the_bias_last(a, b, bias, out_dtype):
    out = (a.double() @ b.double().T).to(out_dtype)
    return out if bias is None else out + bias.to(out_dtype)


def added_in_the_output(a, b, bias, out_dtype, split_k=1):
    start = 0 if bias is None else bias.to(out_dtype)
    return sum((part.to(out_dtype) for part in splits(a, b, split_k)), start)


@kernelfuzz.target("gemm", options=["split_k"], partial_sums="output")
def says_that_it_adds_in_the_output(*args, **options):
    return added_in_the_output(*args, **options)


CORRECT = [
    "reference",
    "starts_from_the_bias",
    "in_float64_with_the_bias_last",
    "says_that_it_adds_in_the_output",
]


def wraps_a_rows_offset(a, b, *rest):
    return reference(a.masked_fill(wraps(a)[:, None], 0), b, *rest)


def wraps_a_weights_offset(a, b, *rest):
    return reference(a, b.masked_fill(wraps(b)[:, None], 0), *rest)


def wraps_the_outputs_offset(*args):
    """The bundled kernel does the work, as plain torch has no room for it at this size."""
    from kernelfuzz.kernels.gemm import gemm

    out = gemm(*args)
    out[-(-(2**31) // out.shape[1]) :] = 0
    return out


def one_row_loses_an_incomplete_warp(a, b, *rest):
    """A thread takes 8 elements, and the sum is shuffled across whole warps of 32."""
    depth = a.shape[1]
    if len(a) == 1 and depth % 8 == 0 and depth > 256:
        a, b = a[:, : depth // 256 * 256], b[:, : depth // 256 * 256]
    return reference(a, b, *rest)


def masks_only_one_operand(a, b, *rest):
    depth = a.shape[1] + -a.shape[1] % 64
    left = torch.nn.functional.pad(a.float(), (0, depth - a.shape[1]))
    return finish(left @ beyond(b, depth).T, *rest)


@kernelfuzz.target("gemm", options=["split_k"])
def drops_the_remainder_of_its_splits(a, b, bias, out_dtype, split_k=1):
    depth = a.shape[1] // split_k * split_k or a.shape[1]
    return reference(a[:, :depth], b[:, :depth], bias, out_dtype)


@kernelfuzz.target("gemm", options=["split_k"])
def adds_the_bias_in_every_split(a, b, bias, out_dtype, split_k=1):
    return reference(a, b, None if bias is None else bias.float() * split_k, out_dtype)


@kernelfuzz.target("gemm", options=["split_k"])
def adds_splits_in_the_output(*args, **options):
    return added_in_the_output(*args, **options)


def rounds_through_the_operands_dtype(a, b, bias, out_dtype):
    return reference(a, b, bias, a.dtype).to(out_dtype)


def narrows_bfloat16_to_fp16(a, b, *rest):
    return reference(a.half(), b.half(), *rest)


def rounds_fp16_to_bfloat16(a, b, *rest):
    return reference(a.bfloat16(), b.bfloat16(), *rest)


def flushes_subnormals(a, b, *rest):
    return reference(a, b * (b.abs() >= torch.finfo(b.dtype).smallest_normal), *rest)


def cuts_bfloat16_off(a, b, bias, out_dtype):
    return cut_off(reference(a, b, bias, torch.float32), out_dtype)


# engine/test_detection.py takes this one through a worker, and ops/test_experts.py has them all.
FAULTY = {"wraps_a_rows_offset": "wrong"}
