"""A finding shows the elements that matter, each output by name, and packed values decoded."""

import torch

from kernelfuzz._core.case import Case
from kernelfuzz._core.evidence import describe_args
from kernelfuzz.oracles.paged_mqa_logits import pack

from helpers import InProcess, mask_args
from targets import masks, mxfp4, pages, routers, w8a8

FP8 = torch.float8_e4m3fn


def shown(op, target, args):
    running, case = InProcess(op, target), Case(args)
    outcome = running.run(case)
    return describe_args(running.op, case, outcome.fault) | dict(outcome.outputs)


def with_one_added(function, *index):
    def target(*args):
        out = function(*args)
        out[index] += 1
        return out

    return target


def test_the_wrong_element_is_shown_with_its_inputs_and_the_expected_value():
    def column(count):
        return torch.arange(1.0, count + 1)[:, None]

    ones = torch.ones(300, 1, dtype=torch.int8)
    args = {"a": ones[:40], "b": ones, "a_scale": column(40), "b_scale": column(300)}
    args |= {"bias": None, "out_dtype": torch.float32}
    lines = shown("w8a8_gemm", with_one_added(w8a8.reference, 29, 199), args)
    assert "at 29: [30]" in lines["a_scale"]
    assert "at 199: [200]" in lines["b_scale"]
    assert lines["out at [29]"] == "[30, …, at 198: 5970, 6001, 6030, …, at 299: 9000]"
    assert lines["expected"] == "[30, …, at 198: 5970, 6000, 6030, …, at 299: 9000]"
    assert list(lines)[-2:] == ["out at [29]", "expected"]


def test_the_tied_tokens_are_shown_however_far_into_a_row_they_lie():
    args = mask_args([torch.linspace(-2, -1, 1000).tolist()], k=[2])
    args["logits"][0, [400, 600, 800]] = torch.tensor([7.0, 5, 5])
    lines = shown("top_k_top_p", masks.drops_ties, args)
    assert all(token in lines["logits"] for token in ("at 400: 7", "at 600: 5", "at 800: 5"))
    assert lines["out"] == "[[-inf × 999, but at 400: 7]]"


def test_the_lowest_float_does_not_keep_a_row_from_being_shown():
    args = mask_args([[torch.finfo().min, *range(30), 29]], k=[1])
    assert "-3.4028235e+38" in shown("top_k_top_p", masks.drops_ties, args)["logits"]


def test_the_failing_row_is_shown_among_many():
    args = mask_args([[100 + row, 2, 1] for row in range(50)], k=[2] * 50)
    args["logits"][37, 2] = 2
    assert "at 37: [137, 2, 2]" in shown("top_k_top_p", masks.drops_ties, args)["logits"]


def test_each_output_has_its_name():
    def takes_the_worst(logits, k, renormalize):
        return routers.finish(logits.softmax(1), logits.argmin(1, keepdim=True), renormalize)

    args = {"logits": torch.tensor([[3.0, 2, 1]]), "k": 1, "renormalize": True}
    lines = shown("moe_gate", takes_the_worst, args)
    assert (lines["weights"], lines["ids"]) == ("[[1]]", "[[2]]")


def test_mxfp4_is_shown_as_numbers():
    codes, scale = torch.zeros(1, 16, dtype=torch.uint8), torch.tensor([[125]], dtype=torch.uint8)
    codes[0, 10] = 0xF3  # 1.5 in the low nibble, and -6
    args = {"a": codes, "b": codes, "a_scale": scale, "b_scale": scale + 5}
    target = with_one_added(mxfp4.reference, 0, 0)
    lines = shown("mxfp4_gemm", target, args | {"out_dtype": torch.float32})
    assert lines["a"] == "[[0 × 30, but at 20: 1.5, at 21: -6]]  (uint8 1×16, decoded)"
    assert lines["a_scale"].startswith("[[0.25]]")
    assert lines["b_scale"].startswith("[[8]]")


def test_a_paged_cache_is_shown_as_keys_and_scales():
    keys = torch.zeros(1, 2, 32)
    keys[0, 1, 20] = 1.5
    args = {
        "q": torch.ones(1, 1, 8, 32).to(FP8),
        "kv_cache": pack(keys.to(FP8).view(torch.uint8), torch.tensor([[0.5, 4]]), False),
        "weights": torch.ones(1, 8),
        "context_lens": torch.tensor([2], dtype=torch.int32),
        "block_table": torch.zeros(1, 1, dtype=torch.int32),
        "max_len": 2,
    }
    lines = shown("paged_mqa_logits", with_one_added(pages.reference, 0, 1), args)
    assert "at 20: 1.5" in lines["kv_cache keys"]
    assert lines["kv_cache scales"].startswith("[[0.5, 4]]")
    assert (lines["out"], lines["expected"]) == ("[[0, 49]]", "[[0, 48]]")
