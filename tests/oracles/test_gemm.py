"""Where a GEMM's verdict draws the line between rounding and a fault."""

import math

import pytest
import torch

from kernelfuzz._core.errors import Failure
from kernelfuzz.oracles import formats

from helpers import judge, needs_gpu
from targets import mxfp4

ONE, MINUS_ONE = 0x2, 0xA  # in e2m1
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])


def row_by_ones(codes, a_scale, b_scale, dtype, device="cpu"):
    """One row of A, whose groups each start with a code and are otherwise 0, times ones."""
    a = torch.zeros(1, len(codes), 16)
    a[0, :, 0] = torch.tensor(codes)
    tensors = {
        "a": a.flatten(1),
        "b": torch.full_like(a.flatten(1), ONE * 17),
        "a_scale": torch.tensor([a_scale]),
        "b_scale": torch.tensor([b_scale]),
    }
    return {name: x.to(device, torch.uint8) for name, x in tensors.items()} | {"out_dtype": dtype}


def passes(args, value):
    out = torch.tensor([[value]], dtype=args["out_dtype"])
    try:
        judge("mxfp4_gemm" if args["a"].dtype == torch.uint8 else "w8a8_gemm", args, out)
    except Failure:
        return False
    return True


def test_terms_that_cancel_may_leave_a_trace():
    args = row_by_ones([ONE, MINUS_ONE], [127, 128], [127, 126], torch.float32)
    assert passes(args, 0)
    assert passes(args, 1.04e-17)
    assert passes(args, 2**-21)  # two scales, each 2 ulps of fp32 off
    assert not passes(args, 2**-17)


def test_without_terms_the_result_is_exactly_zero():
    assert not passes(row_by_ones([0], [127], [127], torch.float32), 1.04e-17)


@on_each_device
@pytest.mark.parametrize("name", ["in_float64", "in_float64_an_ulp_off", "in_fp32_two_ulps_off"])
def test_an_inexact_power_passes_at_every_scale(name, device):
    for byte in range(12, 243):
        scales = [byte, byte - 1], [254 - byte, 255 - byte]
        args = row_by_ones([ONE, MINUS_ONE], *scales, torch.float32, device)
        judge("mxfp4_gemm", args, getattr(mxfp4, name)(**args))


def test_only_a_tie_may_round_either_way():
    tie = row_by_ones([ONE, ONE], [127 + 8, 127], [127, 127], torch.bfloat16)  # 257
    assert [value for value in (255, 256, 258, 260) if passes(tie, value)] == [256, 258]
    above = row_by_ones([ONE] * 3, [127 + 8, 127, 127 - 8], [127] * 3, torch.bfloat16)
    assert [value for value in (256, 258, 260) if passes(above, value)] == [258]


def test_the_smallest_term_is_missed_among_thousands():
    args = row_by_ones([ONE] * 4096, [127] * 4095 + [127 - 4], [127] * 4096, torch.float32)
    assert passes(args, 4095 + 2**-4)
    assert not passes(args, 4095)


@pytest.mark.parametrize(("dtype", "either"), [(torch.int8, False), (torch.float8_e4m3fn, True)])
def test_integers_need_no_decoding_so_their_ties_go_to_even(dtype, either):
    operand, scale = torch.tensor([[16, 1]]).to(dtype), torch.ones(1, 1)
    args = {"a": operand, "b": operand, "a_scale": scale, "b_scale": scale}
    args |= {"bias": None, "out_dtype": torch.bfloat16}
    assert passes(args, 256)
    assert passes(args, 258) == either


@on_each_device
def test_the_oracles_own_powers_are_exact(device):
    powers = formats.from_e8m0(torch.arange(255, dtype=torch.uint8, device=device))
    assert powers.tolist() == [math.ldexp(1, byte - 127) for byte in range(255)]
    assert torch.equal(formats.lowest_bit(3 * powers), powers)
