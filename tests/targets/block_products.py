"""GEMMs with a scale for each block: correct kernels, and faulty ones of each kind."""

import torch

import kernelfuzz

from targets.reported.masking import wraps
from targets.w8a8 import cut_off


def by_column(b_scale, block, columns):
    return b_scale.repeat_interleave(block[0], 0)[:columns]


def terms(a, b, a_scale, column_scales, block, each=lambda dots: dots):
    pairs = zip(a.float().split(block[1], 1), b.float().split(block[1], 1), strict=True)
    for number, (left, right) in enumerate(pairs):
        yield each(left @ right.T) * a_scale[:, number, None] * column_scales[:, number]


def reference(a, b, a_scale, b_scale, block, out_dtype):
    return sum(terms(a, b, a_scale, by_column(b_scale, block, len(b)), block)).to(out_dtype)


@kernelfuzz.target("block_gemm", blocks=[(128, 128), (1, 32), (48, 80)], accumulator_bits=23)
def dequantises_first(a, b, a_scale, b_scale, block, out_dtype):
    scales = a_scale, by_column(b_scale, block, len(b))
    left, right = (s.repeat_interleave(block[1], 1)[:, : a.shape[1]] for s in scales)
    return ((a.float() * left) @ (b.float() * right).T).to(out_dtype)


def like_a_tensor_core(a, b, a_scale, b_scale, block, out_dtype):
    """FP8 sums are cut to 13 bits, and the blocks are added backwards."""

    def cut(dots):
        return (
            dots if a.dtype == torch.int8 else (dots.view(torch.int32) & -(2**10)).view(dots.dtype)
        )

    parts = list(terms(a, b, a_scale, by_column(b_scale, block, len(b)), block, cut))
    return sum(parts[::-1]).to(out_dtype)


@kernelfuzz.target("block_gemm", scales="power_of_two")
def says_that_it_keeps_only_exponents(*args):
    return keeps_only_exponents(*args)


CORRECT = [
    "reference",
    "dequantises_first",
    "like_a_tensor_core",
    "says_that_it_keeps_only_exponents",
]


def keeps_only_exponents(a, b, a_scale, b_scale, *rest):
    scales = ((s.view(torch.int32) & 0x7F800000).view(torch.float32) for s in (a_scale, b_scale))
    return reference(a, b, *scales, *rest)


def reuses_the_first_128_rows_scales(a, b, a_scale, *rest):
    """In a tile of 256 rows, b's scale has been multiplied by those already."""
    second_half = (torch.arange(len(a), device=a.device) % 256 >= 128)[:, None]
    return reference(a, b, a_scale * a_scale.roll(128, 0).where(second_half, 1), *rest)


def indexes_scales_by_launch_order(a, b, a_scale, b_scale, block, out_dtype):
    """Tiles of 128 are swizzled in pairs, if there are two each way."""
    out = reference(a, b, a_scale, b_scale, block, out_dtype)
    if min(out.shape) >= 256:
        out[:128, 128:256] = reference(
            a[:128], b[128:256], a_scale[128:256], b_scale[:1], block, out_dtype
        )
    return out


def wraps_a_rows_offset(a, b, a_scale, *rest):
    return reference(a, b, a_scale * ~wraps(a)[:, None], *rest)


def reads_column_major_scales_by_row(a, b, a_scale, *rest):
    if a_scale.T.is_contiguous():
        a_scale = a_scale.T.reshape(a_scale.shape)
    return reference(a, b, a_scale, *rest)


def rounds_the_blocks_of_k_down(a, b, a_scale, b_scale, block, out_dtype):
    depth = a.shape[1] // block[1] * block[1] or a.shape[1]
    return reference(a[:, :depth], b[:, :depth], a_scale, b_scale, block, out_dtype)


def gives_a_partial_block_the_scale_before(a, b, a_scale, b_scale, block, out_dtype):
    if len(b) % block[0] and len(b_scale) > 1:
        b_scale = torch.cat([b_scale[:-1], b_scale[-2:-1]])
    return reference(a, b, a_scale, b_scale, block, out_dtype)


@kernelfuzz.target("block_gemm", blocks=[(128, 128), (64, 64)])
def has_one_scale_for_a_tile_of_128(a, b, a_scale, b_scale, block, out_dtype):
    return reference(a, b, a_scale, b_scale[:: 128 // block[0]], (128, block[1]), out_dtype)


def keeps_its_scales_in_fp16(a, b, a_scale, b_scale, *rest):
    return reference(a, b, a_scale.half().float(), b_scale.half().float(), *rest)


def adds_blocks_in_the_output(a, b, a_scale, b_scale, block, out_dtype):
    parts = terms(a, b, a_scale, by_column(b_scale, block, len(b)), block)
    return sum(part.to(out_dtype) for part in parts)


def cuts_bfloat16_off(a, b, a_scale, b_scale, block, out_dtype):
    return cut_off(reference(a, b, a_scale, b_scale, block, torch.float32), out_dtype)


# engine/test_detection.py takes this one through a worker, and ops/test_experts.py has them all.
FAULTY = {"wraps_a_rows_offset": "wrong"}
