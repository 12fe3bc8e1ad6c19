"""Faults fall outside the bound, exact steps stay exact, and each term is needed."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from core.bounds import references
from core.bounds.compositions import written_out_softmax

from kernelfuzz._core.bounds.derive import Allowances, derive

FP8 = torch.float8_e4m3fn


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def bound_of(reference, *args, **terms):
    return derive(reference, args, {}, Allowances(**terms)).returned


def worst(reference, kernel, *args, **terms):
    return bound_of(reference, *args, **terms).ratio(kernel(*args)).max()


def rms_norm_with(root):
    return lambda x, weight: (x.float() / root(x.float()) * weight).to(x.dtype)


RIGHT_NORM = rms_norm_with(lambda x: (x.square().mean(-1, True) + 1e-6).sqrt())
WRONG_NORMS = {
    "eps outside the root": (1e-3, lambda x: x.square().mean(-1, True).sqrt() + 1e-6),
    "last column unsummed": (1, lambda x: (x[:, :-1].square().sum(-1, True) / 9 + 1e-6).sqrt()),
    "divides by n - 1": (1, lambda x: (x.square().sum(-1, True) / 8 + 1e-6).sqrt()),
    "squares in fp16": (300, lambda x: (x.half().square().float().mean(-1, True) + 1e-6).sqrt()),
}


@pytest.mark.parametrize("fault", WRONG_NORMS)
def test_faults_of_rms_norm_show(fault):
    scale, root = WRONG_NORMS[fault]
    args = (randn(8, 9) * scale).bfloat16(), randn(9).bfloat16()
    assert worst(references.rms_norm, RIGHT_NORM, *args) <= 1
    assert worst(references.rms_norm, rms_norm_with(root), *args) > 5


def test_a_gate_clamped_at_7_shows():
    def kernel(x, limit=7):
        gate, up = x.float().chunk(2, -1)
        return (F.silu(gate.clamp(max=limit)) * up).to(x.dtype)

    x = (randn(4, 32) * 10).bfloat16()
    assert worst(references.swiglu, lambda x: kernel(x, math.inf), x) <= 1
    assert worst(references.swiglu, kernel, x) > 50


@pytest.mark.parametrize("reference", [references.attention, F.scaled_dot_product_attention])
def test_the_last_of_1025_keys_shows_when_it_is_lost(reference):
    query, key, value = (torch.zeros(1, 1, rows, 8).bfloat16() for rows in (1, 1025, 1025))
    value[..., -1, 0] = 1
    assert worst(reference, reference, query, key, value) <= 1
    lost = reference(query, key[:, :, :-1], value[:, :, :-1])
    assert bound_of(reference, query, key, value).ratio(lost).max() > 50


@pytest.mark.parametrize(
    "reference",
    [
        lambda x, counts: torch.cat([x.flip(0), x[[1, 1]]]).T,
        lambda x, counts: x * 0.25,
        lambda x, counts: x * (counts[:, :8] > 0),
        lambda x, counts: x / 2 ** counts[:, :8],
        lambda x, counts: counts.float().sum(-1),
        lambda x, counts: counts.float() @ counts.float().T + 1,
        lambda x, counts: x.float().to(x.dtype).abs().amax(-1),
        lambda x, counts: x.to(FP8),
    ],
)
def test_exact_steps_admit_one_value(reference):
    bound = bound_of(reference, randn(4, 8).bfloat16(), randn(4, 50_000).round().bfloat16())
    assert bound.low.equal(bound.high)


def test_a_sum_of_integers_is_no_longer_exact_once_it_is_scaled():
    x = torch.tensor([1.0, 2.0, 4.0, -7.0])
    scaled_first = (x * 0.1).cumsum(0)[-1] + 2.0**-25
    assert not bound_of(lambda x: x.sum() * 0.1, x).outside(scaled_first)
    assert bound_of(torch.sum, x).outside(scaled_first)


def test_a_cast_that_truncates_shows():
    x = randn(64)
    truncated = (x.view(torch.int32) & -(2**16)).view(torch.float32).bfloat16()
    assert bound_of(torch.Tensor.bfloat16, x).outside(truncated).equal(truncated != x.bfloat16())


def test_a_reference_in_float64_is_held_to_fp32_and_no_looser():
    x = randn(4, 100)
    bound = bound_of(lambda x: x.double().softmax(-1).float(), x)
    assert not bound.outside(x.softmax(-1)).any()
    assert bound.outside(x.softmax(-1) * 1.0001).all()


def test_both_sides_of_a_jump_are_right_and_no_more():
    bound = bound_of(lambda x: (x / 0.3).round().to(torch.int8), torch.tensor([0.75, 0.8]))
    assert (bound.low.tolist(), bound.high.tolist()) == ([2, 3], [3, 3])
    bound = bound_of(lambda x: (x / 0.3).to(FP8), torch.tensor([5.1, 5.2]))
    assert (bound.low.tolist(), bound.high.tolist()) == ([16, 18], [18, 18])


@pytest.mark.parametrize("softmax", [lambda x: x.softmax(-1), written_out_softmax])
def test_the_error_of_a_dominant_score_cancels_in_softmax(softmax):
    bound = bound_of(lambda x: softmax((x * 3).float()), torch.tensor([[99.0, 1, 2]]).bfloat16())
    assert 0.999 < bound.low[0, 0] <= 1 <= bound.high[0, 0] < 1.001


def test_large_scores_that_round_to_one_value_may_share_the_weight():
    def reference(x):
        return x.bfloat16().float().softmax(-1)

    x = torch.tensor([1e6, 998_000])
    assert reference(x).tolist() == [0.5, 0.5]
    assert not bound_of(reference, x).outside(reference(x)).any()


def test_dividing_by_the_largest_element_stays_sharp():
    def reference(x):
        x = (x * 3).float()
        return x / x.abs().amax()

    bound = bound_of(reference, randn(50).bfloat16())
    assert ((bound.high - bound.low) / bound.value.abs()).max() < 5 * 2**-8


def test_a_kernel_may_go_on_with_the_residual_that_it_stored():
    def reference(x, residual):
        wide = x.float() + residual.float()
        residual.copy_(wide)
        return wide * 3

    x, residual = randn(2, 64).bfloat16()
    assert not bound_of(reference, x, residual).outside((x + residual).float() * 3).any()


def _to_tf32(x):
    return (x.view(torch.int32) & -(2**13)).view(torch.float32)


def _short_accumulator(a, b):
    total = a.new_zeros(len(a), b.shape[1])
    for k in range(len(b)):
        total = ((total + a[:, k, None] * b[k]).view(torch.int32) & -(2**10)).view(torch.float32)
    return total


def _one_pass(x):
    return x.square().mean(-1) - x.mean(-1).square()


def _two_passes(x):
    return (x - x.mean(-1, keepdim=True)).square().mean(-1)


MATRICES = randn(8, 16), randn(16, 8, seed=1)
OFFSET = (randn(16, 8) + 3000,)
TERMS = [
    ({"tf32": True}, torch.matmul, lambda a, b: _to_tf32(a) @ _to_tf32(b), MATRICES),
    ({"accumulator_bits": 14}, torch.matmul, _short_accumulator, MATRICES),
    (
        {"intermediates": torch.bfloat16},
        lambda a, b: a.softmax(-1) @ b,
        lambda a, b: a.softmax(-1).bfloat16().float() @ b.bfloat16().float(),
        MATRICES,
    ),
    ({"tanh_bits": 11}, torch.tanh, lambda x: x.tanh().half().float(), MATRICES[:1]),
    (
        {"tanh_bits": 11},
        torch.sigmoid,
        lambda x: (x / 2).tanh().half().float() / 2 + 0.5,
        MATRICES[:1],
    ),
    ({"one_pass_variance": True}, lambda x: x.var(-1, correction=0), _one_pass, OFFSET),
    ({"one_pass_variance": True}, _two_passes, _one_pass, OFFSET),
]


@pytest.mark.parametrize(("term", "reference", "kernel", "args"), TERMS)
def test_each_term_is_needed_and_is_enough(term, reference, kernel, args):
    assert worst(reference, kernel, *args) > 1
    assert worst(reference, kernel, *args, **term) <= 1


def test_a_running_sum_in_16_bits_may_round_every_partial_sum_unless_the_reference_widens_it():
    def stepwise(x):
        return torch.stack(list(itertools.accumulate(x.unbind(-1))), -1)

    x = randn(8, 40).abs().bfloat16()
    assert worst(lambda x: x.cumsum(-1), stepwise, x) <= 1
    assert worst(lambda x: x.cumsum(-1), lambda x: stepwise(x) - x, x) > 5
    assert worst(lambda x: x.float().cumsum(-1).bfloat16(), stepwise, x) > 1


def test_a_cast_to_fp8_has_one_bound_whether_it_is_returned_or_read_again():
    x = randn(40, 50) * 700  # some overflow
    returned = bound_of(lambda x: (x / 3).to(FP8), x)
    read = bound_of(lambda x: (x / 3).to(FP8).clone(), x)
    assert returned.unjudged.any()
    assert torch.equal(returned.unjudged, read.unjudged)
    assert torch.equal(returned.low, read.low)
    assert torch.equal(returned.high, read.high)


def test_a_group_norm_is_as_sharp_as_a_layer_norm_on_a_common_offset():
    def one_pass(x):
        mean = x.mean((1, 2), True)
        return (x - mean) * (x.square().mean((1, 2), True) - mean.square() + 1e-5).rsqrt()

    def multiplied_out(x):
        variance, mean = torch.var_mean(x, (1, 2), correction=0, keepdim=True)
        return x * (scale := (variance + 1e-5).rsqrt()) - mean * scale

    x = randn(16, 2, 10) + 1000
    assert worst(lambda x: F.group_norm(x, 1), multiplied_out, x) <= 1
    assert worst(lambda x: F.group_norm(x, 1), one_pass, x) > 5
    assert worst(lambda x: F.group_norm(x, 1), one_pass, x, one_pass_variance=True) <= 1
