"""What the bundled kernels promise beyond the fuzzer's verdict."""

import pytest
import torch
import triton

from kernelfuzz.kernels.grouped_moe_gate import grouped_moe_gate
from kernelfuzz.kernels.indexer import indexer
from kernelfuzz.kernels.moe_gate import moe_gate
from kernelfuzz.kernels.mqa_logits import mqa_logits
from kernelfuzz.kernels.mxfp4_gemm import mxfp4_gemm
from kernelfuzz.kernels.paged_mqa_logits import paged_mqa_logits
from kernelfuzz.kernels.sample import sample
from kernelfuzz.kernels.speculative_sample import speculative_sample
from kernelfuzz.kernels.top_k_top_p import top_k_top_p, warmup
from kernelfuzz.kernels.w8a8_gemm import w8a8_gemm
from kernelfuzz.kernels.window_top_k import decode_windows, window_top_k
from kernelfuzz.oracles import formats

from helpers import DEVICE, needs_gpu

INF = torch.inf


def tensor(values, dtype=None):
    return torch.as_tensor(values, dtype=dtype).to(DEVICE)


def ints(*values):
    return tensor(values, torch.int32)


def test_masking_is_in_place_and_keeps_every_tie():
    logits = tensor([[2.0, 1, 1, 0], [2, 1, 1, 0]])
    assert top_k_top_p(logits, ints(2, 4), tensor([1, 0.6])) is logits
    assert logits.tolist() == [[2, 1, 1, -INF]] * 2


@needs_gpu
def test_masking_and_sampling_never_wait_for_the_gpu():
    logits, k, p = torch.randn(8, 5000, device=DEVICE), ints(*[50] * 8), tensor([0.9] * 8)
    torch.cuda.set_sync_debug_mode("error")
    try:
        ids, masked = sample(logits, k, p, 0), top_k_top_p(logits, k, p)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert masked.gather(1, ids[:, None].long()).isfinite().all()


def draws(row, uniforms):
    logits = tensor(row, torch.float32).expand(len(uniforms), -1)
    return sample(logits, None, None, 0, uniforms=tensor(uniforms, torch.float64))


@pytest.mark.parametrize("width", [5, 700, 9000])
def test_the_ends_of_the_uniform_draw_no_masked_token(width):
    row = torch.full((width,), -INF)
    row[1], row[width - 2] = 0, -1
    assert sorted(draws(row, [0, 1 - 2**-53]).tolist()) == [1, width - 2]


@pytest.mark.parametrize("width", [50, 1300])
def test_evenly_spaced_uniforms_give_each_token_its_share(width):
    row = torch.randn(width, generator=torch.Generator().manual_seed(0))
    counts = draws(row, (torch.arange(4096) + 0.5) / 4096).cpu().bincount(minlength=width)
    # A token owns one stretch of [0, 1), so it gets within one point of its share.
    assert (counts - 4096 * row.double().softmax(0)).abs().max() <= 1


def test_the_tail_of_a_large_vocabulary_is_reached_token_by_token():
    row = torch.full((262144,), -27.0)  # each has a probability of 2e-12
    row[0] = 0
    share = row.double().softmax(0)[-1]
    last = draws(row, 1 - share * (torch.arange(3).double() + 0.5))
    assert last.tolist() == [262143, 262143 - 4096, 262143 - 2 * 4096]


def test_a_temperature_of_zero_is_greedy():
    logits = tensor([[0.0, 1e-3, 0]] * 32)
    assert sample(logits, None, None, 0, temperature=tensor([0.0] * 32)).tolist() == [1] * 32


def test_a_rejection_that_leaves_no_residual_still_emits_a_token():
    draft, target = tensor([[[1.0, 0]]] * 64), tensor([[[0.5, 0], [0, 1]]] * 64)
    out = speculative_sample(draft, ints(*[0] * 64)[:, None], target, 0)
    assert {tuple(row) for row in out.tolist()} == {(0, 1), (0, -1)}


def test_given_uniforms_decide_a_chain_and_padding_has_no_draft():
    draft = tensor([[[0.5, 0.5, 0]]] * 4)
    target = tensor([[[0, 0.25, 0.75], [1, 0, 0]]] * 4)
    u = tensor([[0, 0], [0.499, 0], [0.5, 0], [0, 0]], torch.float64)
    out = speculative_sample(draft, ints(0, 1, 1, -1)[:, None], target, 0, uniforms=u, padded=True)
    assert out.tolist() == [[2, -1], [1, 0], [2, -1], [1, -1]]


def test_indices_choose_the_row_and_its_filters_but_not_the_noise():
    logits, u = tensor([[1.0, 0], [0, 0]]), tensor([0.25, 0.9, 0.75], torch.float64)
    out = sample(logits, ints(1, 2), None, 0, uniforms=u, indices=ints(1, 0, 1))
    assert out.tolist() == [0, 0, 1]


def test_decode_windows_grow_by_one_and_never_go_negative():
    ks, ke = decode_windows(ints(5, 0), 2)
    ids = window_top_k(tensor([[0.0, 1, 2, 3, 4]] * 4), ks, ke, 2)
    assert ids.tolist() == [[2, 3], [3, 4], [-1, -1], [-1, -1]]


def test_mxfp4_takes_every_code_and_the_lowest_scale():
    kv = tensor(torch.arange(256).repeat(16, 1).T, torch.uint8)
    q = tensor([[[0x02] + [0] * 15, [0x20] + [0] * 15]], torch.uint8)  # 1.0 in lane 0, in lane 1
    exponents = {
        "q_exponents": tensor([[[254], [254]]], torch.uint8),
        "kv_exponents": kv[:, :1] * 0,
    }
    out = mqa_logits(
        q, kv, tensor([1.0] * 256), tensor([[1.0, 16]]), ints(0), ints(256), **exponents
    )
    values = formats.from_e2m1(kv[:, :1]).relu()
    assert out[0].tolist() == (values[:, 0] + 16 * values[:, 1]).tolist()


@pytest.mark.parametrize(("heads", "size"), [(64, 128), (20, 48)])
def test_logits_are_the_same_with_and_without_tma(heads, size, monkeypatch):
    monkeypatch.setattr("kernelfuzz.kernels.mqa_logits._WAVE", 1)  # for long and short programs
    generator = torch.Generator().manual_seed(0)
    q, kv, weights = (
        torch.randint(-3, 4, shape, generator=generator).to(DEVICE, torch.float32)
        for shape in ((85, heads, size), (300, size), (85, heads))
    )
    expected = ((q @ kv.T).relu() * weights[..., None]).sum(1).tril(210)
    ke = tensor(range(211, 296), torch.int32)
    for given in (weights, weights.T.contiguous().T):  # TMA takes only the first
        operands = (q.to(torch.float8_e4m3fn), kv.to(torch.float8_e4m3fn), tensor([1.0] * 300))
        out = mqa_logits(*operands, given, ke * 0, ke, clean_logits=True)
        assert torch.equal(out.nan_to_num(neginf=0), expected)


def paged(block, **options):
    q = torch.ones(1, 1, 8, 32).to(DEVICE, torch.float8_e4m3fn)
    cache = torch.zeros(1, block, 1, 36, dtype=torch.uint8, device=DEVICE)
    return paged_mqa_logits(q, cache, tensor([[1.0] * 8]), ints(1), ints(0)[None], 1, **options)


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda: top_k_top_p(tensor([[1.0]]).half(), ints(1), None), "should be torch.float32"),
        (lambda: top_k_top_p(tensor([[1.0]]), ints(1, 1), None), r"k has shape \[2\]"),
        (lambda: top_k_top_p(tensor([[1.0]]).expand(2, 1), ints(1, 1), None), "expanded view"),
        (lambda: sample(tensor([[]]), None, None, 0), "no columns"),
        (lambda: sample(tensor([[1.0]])[:0], None, None, 0, indices=ints(0)), "no rows"),
        (lambda: window_top_k(tensor([[1.0]]), ints(0), ints(1), -1), "cannot be negative"),
        (lambda: paged(48, chunk=32), "a divisor or a multiple of the block size, 48"),
        (lambda: paged(8, preshuffled=True), "multiples of 16"),
        (lambda: indexer(*[ints(1)] * 6, 1, chunk_rows=0), "at least 1"),
        (lambda: moe_gate(tensor([[1.0]]), 2, True), "k is 2, but should be from 1 to 1"),
        (lambda: moe_gate(tensor([[1.0]]), 1, True, scoring="tanh"), "'softmax' or 'sigmoid'"),
        (lambda: grouped_moe_gate(tensor([[1.0] * 5]), None, 1, 2, 1, True, 1), "form 2 groups"),
        (lambda: w8a8_gemm(*[ints(1)[None].char()] * 4, None, torch.half), "a_scale is torch.int8"),
        (lambda: mxfp4_gemm(*[ints(1)[None].byte()] * 4, torch.half), "whole groups of 16"),
    ],
)
def test_bad_arguments_are_named(call, complaint):
    with pytest.raises(ValueError, match=complaint):
        call()


@needs_gpu
def test_after_a_warmup_masking_neither_compiles_nor_allocates(monkeypatch):
    logits = torch.randn(70, 5004, device=DEVICE)
    before, k, p = logits.clone(), ints(*[50] * 70), tensor([0.9] * 70)
    warmup(logits[:1])
    assert torch.equal(logits, before)
    calls = [(1, k[:1], None), (16, None, p[1:17]), (70, k.long(), p)]
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **_: pytest.fail("compiles"))
    torch.cuda.reset_peak_memory_stats()
    for rows, *filters in calls:
        top_k_top_p(logits[:rows], *filters)
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()


def test_a_warmup_leaves_the_logits_as_they_are():
    logits = tensor([[3.0, 2, -200]])
    warmup(logits)
    assert logits.tolist() == [[3, 2, -200]]


def test_shuffled_mxfp4_scales_may_be_padded_with_anything():
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randint(256, (n, 48), generator=generator).byte() for n in (3, 16))
    a_scale, b_scale = (
        torch.randint(126, 129, (n, 3), generator=generator).byte() for n in (3, 16)
    )
    padded = formats.shuffle_scales(torch.nn.functional.pad(b_scale, (0, 5, 0, 240), value=255))
    given = map(tensor, (a, formats.shuffle(b), a_scale, padded))
    expected = formats.from_mxfp4(a, a_scale) @ formats.from_mxfp4(b, b_scale).T
    assert mxfp4_gemm(*given, torch.float32, preshuffled=True).tolist() == expected.tolist()
