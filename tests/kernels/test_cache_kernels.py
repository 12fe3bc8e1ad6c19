"""What the bundled merge and cache write do beyond the inputs that the fuzzer gives them."""

import pytest
import torch

from kernelfuzz.kernels import _narrow
from kernelfuzz.kernels.cache_write import cache_write
from kernelfuzz.kernels.merge_states import merge_states

from helpers import DEVICE


@pytest.mark.parametrize("format_name", ["native", "e4m3fn"])
def test_every_finite_fp16_is_rounded_to_the_nearest_fp8(format_name, monkeypatch):
    if format_name != "native":  # as on a GPU that lacks the format
        monkeypatch.setattr(_narrow, "format_of", lambda dtype, device: format_name)
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16)
    # Below 2^-12 all round to zero, and above 2^10 all saturate.
    k = every[(every.abs() > 2**-12) & (every.abs() <= 2**10)].view(1, 1, -1).to(DEVICE)
    caches = torch.zeros(2, 1, *k.shape, device=DEVICE).to(torch.float8_e4m3fn)
    cache_write(k, k, *caches, torch.tensor([0], device=DEVICE))
    expected = k.float().clamp(-448, 448).to(torch.float8_e4m3fn)
    assert torch.equal(caches[0, 0].view(torch.uint8), expected.view(torch.uint8))


def test_a_scale_for_a_16_bit_cache_is_refused():
    k, slots = torch.ones(1, 1, 8, device=DEVICE).half(), torch.tensor([0], device=DEVICE)
    with pytest.raises(ValueError, match="1 unless the caches are FP8"):
        cache_write(k, k, k[None], k[None], slots, k_scale=2.0)


def test_a_head_may_be_wider_than_a_tile():
    a, lse = torch.arange(1100.0, device=DEVICE).half().view(1, 1, -1), torch.zeros(1, 1).to(DEVICE)
    out, merged = merge_states(a, lse, torch.zeros_like(a), lse)
    assert torch.equal(out, a / 2)
    assert merged.item() == pytest.approx(0.693147)
