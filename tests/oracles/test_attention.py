"""The attention oracle against worked examples and the formula, and where its bound lies."""

import itertools
import math

import pytest
import torch
from attention_calls import latent, paged, sparse
from torch.utils._python_dispatch import TorchDispatchMode

from kernelfuzz._core.errors import Failure, SetupError
from kernelfuzz._core.legality import check, outside
from kernelfuzz._ops.catalogue import find_operation
from kernelfuzz.oracles import _paged, mla_decode, paged_attention, sparse_mla

from helpers import judge

OP, ZERO = find_operation("paged_attention"), torch.zeros(1)


def answer(args, oracle=paged_attention):
    return _paged.answer(oracle.as_paged(args))


@pytest.mark.parametrize(
    ("args", "due"),
    [
        (paged([0, 0], [math.nan, 1], window=1), [1]),
        (paged([0, 0], [1, 0], window=2), [1 / 2]),
        (paged([0, 0, 0], [3, 6, 9], [0, 0]), [4.5, 6]),
        (paged([0, 0, 0], [3, 6, 9], [0, 0, 0], window=2, causal=False), [4.5, 6, 7.5]),
        (paged([0, 20], [0, 1], softcap=1.0), [math.e / (1 + math.e)]),
        (paged([0, 0], [1, 0], alibi=ZERO + 1), [1 / (1 + math.e)]),
        (paged([0], [1], sinks=ZERO), [1 / 2]),
        (paged([0, 4], [0, 1], k_scale=0.25, v_scale=3.0), [3 * math.e / (1 + math.e)]),
    ],
)
def test_worked_examples(args, due):
    assert answer(args).out.flatten().tolist() == pytest.approx(due)


def test_mla_scores_by_its_rotary_lanes_and_sparse_mla_skips_ids():
    dense = answer(latent([0, 1], [0, 1]), mla_decode)
    assert dense.out.flatten().tolist() == pytest.approx([math.e / (1 + math.e)] * 512)
    chosen = answer(sparse([100, 2, 4, 100], [-1, 2, -1, 1]), sparse_mla)
    assert chosen.out.flatten().tolist() == pytest.approx([3] * 512)
    assert chosen.lse.item() == pytest.approx(math.log(2))


def test_a_mixed_batch_follows_the_formula_row_by_row():
    torch.manual_seed(0)
    counts, lengths, slopes = [3, 0, 1, 2, 1], [7, 4, 12, 8, 9], torch.rand(6)
    starts = [0, *itertools.accumulate(counts)]
    q, (k, v) = torch.randn(7, 6, 4).half(), torch.randn(2, 20, 3, 2, 4).half()
    table = torch.randperm(20).view(5, 4)
    found = _paged.answer(
        _paged.Call(
            q, k, v, *map(torch.tensor, (starts, lengths)), table, 0.7, 6, True, 2.0, slopes
        )
    )
    for request, head in itertools.product(range(5), range(6)):
        keys, values = (c[table[request]].flatten(0, 1)[:, head // 3].double() for c in (k, v))
        for token in range(*starts[request : request + 2]):
            own = lengths[request] - (starts[request + 1] - token)
            seen = torch.arange(max(own - 5, 0), own + 1)
            scores = 2 * torch.tanh(0.7 * keys[seen] @ q[token, head].double() / 2)
            scores -= slopes[head].double() * (own - seen)
            torch.testing.assert_close(found.out[token, head], scores.softmax(0) @ values[seen])
            torch.testing.assert_close(found.lse[token, head], scores.logsumexp(0))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_output_may_be_off_by_two_units_in_its_last_place_but_not_three(dtype):
    args, step = paged([0] * 8, [1] * 8, dtype=dtype), torch.finfo(dtype).eps
    judge("paged_attention", args, torch.full((1, 1, 1), 1 + 2 * step, dtype=dtype))
    with pytest.raises(Failure):
        judge("paged_attention", args, torch.full((1, 1, 1), 1 + 3 * step, dtype=dtype))


def test_an_offset_that_all_keys_share_leaves_the_bound_close():
    args = paged([256, 256], [0, 1], [-4], size=2)
    args["q"][..., 1], args["k_cache"][1, ..., 1] = 1, 1
    found = answer(args)
    assert (found.out_error < found.out / 32).all()


def test_the_lse_is_judged():
    args, out = paged([0, 0], [1, 1], return_lse=True), torch.ones(1, 1, 1).bfloat16()
    judge("paged_attention", args, (out, torch.tensor([[math.log(2)]])))
    with pytest.raises(Failure, match="gives its lse in base 2"):
        judge("paged_attention", args, (out, torch.ones(1, 1)))


def test_the_term_says_what_a_query_without_keys_gets():
    args = paged([0], [1], length=0)
    zero, nan = (torch.full((1, 1, 1), value).bfloat16() for value in (0, math.nan))
    assert "sees no key" in outside(OP, OP.contract(), args, {})
    judge("paged_attention", args, nan, OP.contract(empty_rows="ignored"))
    judge("paged_attention", args, zero, OP.contract(empty_rows="zero"))
    with pytest.raises(Failure, match="has 0 keys to see"):
        judge("paged_attention", args, nan, OP.contract(empty_rows="zero"))


@pytest.mark.parametrize(
    ("args", "term"),
    [
        (paged([0], [1, math.nan]), "nan_padding"),
        (paged([0], [1]) | {"block_table": torch.tensor([[0, -1]]).int()}, "wild_unused_ids"),
    ],
)
def test_what_no_query_sees_is_tame_unless_a_term_says_otherwise(args, term):
    check(OP, args)
    assert outside(OP, OP.contract(), args, {})
    assert outside(OP, OP.contract(**{term: True}), args, {}) is None


@pytest.mark.parametrize(
    ("name", "args", "words"),
    [
        ("paged_attention", paged([0], [1], [0, 0]), "hold the request's queries"),
        ("paged_attention", paged([0], [1], sinks=ZERO, return_lse=True), "exclude each other"),
        ("paged_attention", paged([0], [1], alibi=ZERO, causal=False), "needs causal"),
        ("paged_attention", paged([0], [1], k_scale=1.0), "need k_scale and v_scale"),
        ("paged_attention", paged([0], [1], softcap=0.0), "softcap is 0.0"),
        ("paged_attention", paged([0], [math.nan]), "a value should be at most"),
        ("paged_attention", paged([4096], [1], [4096]), "a score could be over"),
        ("sparse_mla", sparse([1, 2], [1, -1, 1]), "has that id already"),
    ],
)
def test_an_illegal_call_is_refused_with_its_reason(name, args, words):
    with pytest.raises(SetupError, match=words):
        check(find_operation(name), args)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.elements = max(self.elements, result.numel() if torch.is_tensor(result) else 0)
        return result


def test_the_oracle_never_holds_all_of_a_requests_scores(monkeypatch):
    monkeypatch.setattr(_paged, "_WORKING_COPIES", 2**10)  # so that a chunk has 2¹³ scores
    with LargestTensor() as largest:
        found = answer(paged([0] * 2048, range(2048), [1] * 32, dtype=torch.float16, block=16))
    assert found.out.flatten().tolist() == pytest.approx([n / 2 for n in range(2016, 2048)])
    assert largest.elements == 2**13
