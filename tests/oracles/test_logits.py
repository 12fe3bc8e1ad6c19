"""The number formats against ml_dtypes, and the logits' bound against exact arithmetic."""

import itertools
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import torch

from kernelfuzz._core.errors import Failure
from kernelfuzz.oracles import formats, mqa_logits, paged_mqa_logits
from kernelfuzz.oracles.window_top_k import window_mask

from helpers import CPU, judge, specs

CODES = torch.arange(256, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("decode", "theirs"),
    [
        (lambda c: formats.from_fp8(c.view(torch.float8_e4m3fn)), ml_dtypes.float8_e4m3fn),
        (lambda c: formats.from_fp8(c.view(torch.float8_e4m3fnuz)), ml_dtypes.float8_e4m3fnuz),
        (formats.from_e8m0, ml_dtypes.float8_e8m0fnu),
    ],
)
def test_every_byte_decodes_as_in_ml_dtypes(decode, theirs):
    np.testing.assert_array_equal(decode(CODES), CODES.numpy().view(theirs).astype(np.float64))


def test_e2m1_has_its_even_element_in_the_low_nibble():
    nibbles = np.stack([CODES.numpy() & 15, CODES.numpy() >> 4], 1).ravel()
    expected = nibbles.view(ml_dtypes.float4_e2m1fn).astype(np.float64)
    np.testing.assert_array_equal(formats.from_e2m1(CODES), expected)


def test_the_shuffle_follows_aiters_formula():
    matrix = torch.arange(32 * 64).view(32, 64)
    n, k = matrix // 64, matrix % 64
    offsets = n // 16 * 16 * 64 + k // 16 * 256 + n % 16 * 16 + k % 16
    assert torch.equal(formats.shuffle(matrix).flatten()[offsets], matrix)
    assert torch.equal(formats.unshuffle(formats.shuffle(matrix)), matrix)


def test_the_scale_shuffle_follows_aiters_formula():
    scales = torch.arange(64 * 16).view(64, 16)
    r, c = scales // 16, scales % 16
    offsets = r // 32 * 32 * 16 + c // 8 * 256 + c % 4 * 64 + r % 16 * 4 + c // 4 % 2 * 2
    assert torch.equal(formats.shuffle_scales(scales).flatten()[offsets + r // 16 % 2], scales)
    assert torch.equal(formats.unshuffle_scales(formats.shuffle_scales(scales)), scales)


def test_a_block_holds_its_values_and_then_its_scales():
    cache = paged_mqa_logits.pack(CODES[:64].view(1, 2, 32), torch.tensor([[1.0, 2.0]]), False)
    assert cache.flatten().tolist() == [*range(64), 0, 0, 0x80, 0x3F, 0, 0, 0, 0x40]


def small_cases(count):
    tiny = (d for d in specs("mqa_logits") if 0 < d.shape["M"] * d.shape["N"] <= 200)
    return [spec.expand(CPU) for spec in itertools.islice(tiny, count)]


def test_logits_agree_with_rational_arithmetic():
    checked = 0
    for args in small_cases(12):
        ((_, logits, bound),) = mqa_logits.answers(args, 13)
        window = window_mask(args["ks"], args["ke"], len(args["kv"]))
        for row, column in window.nonzero()[:2].tolist():
            key = [Fraction(x) for x in args["kv"][column].float().tolist()]
            exact = Fraction(args["kv_scale"][column].item()) * sum(
                Fraction(weight)
                * max(sum(Fraction(a) * b for a, b in zip(head, key, strict=True)), 0)
                for weight, head in zip(
                    args["weights"][row].tolist(), args["q"][row].float().tolist(), strict=True
                )
            )
            error = abs(Fraction(logits[row, column].item()) - exact)
            assert error <= bound[row, column].item() * 1e-6
            checked += 1
    assert checked >= 12


def test_a_thousandth_of_a_term_is_a_fault_but_an_ulp_is_not():
    ones = torch.ones(300, 8, 32).to(torch.float8_e4m3fn)
    args = {"q": ones, "kv": ones[:, 0], "kv_scale": torch.ones(300), "weights": torch.ones(300, 8)}
    args |= {"ks": torch.zeros(300).int(), "ke": torch.full((300,), 300).int()}
    out = torch.full((300, 300), 256.0)
    judge("mqa_logits", args, out)
    out[123, 45] += 2**-15
    judge("mqa_logits", args, out)
    out[123, 45] = 256 + 2**-10
    words = r"out\[123, 45\] is 256.000977, but should be from 255.99951\d to 256.00048\d"
    with pytest.raises(Failure, match=words):
        judge("mqa_logits", args, out)
