"""Where each registered target is admitted, and which inputs its contract claims."""

import sys
from contextlib import ExitStack
from dataclasses import replace
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import pytest
import torch

from kernelfuzz._core.errors import Failure, Skip
from kernelfuzz._engine.corpus.files import load_case
from kernelfuzz._engine.execute.fences import fenced_bytes
from kernelfuzz._ops.adapter import adapters
from kernelfuzz._ops.declare import declaration

from helpers import ROOT, judge
from targets.grouped_routers import router

FN, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz


@pytest.fixture
def gpu(monkeypatch):
    def pretend(name):
        card = SimpleNamespace(multi_processor_count=4)
        if name.startswith("gfx"):
            card.gcnArchName = f"{name}:sramecc+:xnack-"
        else:
            card.major, card.minor = divmod(int(name.removeprefix("sm_")), 10)
        monkeypatch.setattr(torch.version, "hip", "7.2" if name.startswith("gfx") else None)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)

    return pretend


@pytest.fixture
def install(monkeypatch):
    """Makes up a module. Of the libraries, only those that were made up can be imported."""
    for name in ("vllm", "deep_gemm", "aiter", "flashinfer", "tensorrt_llm"):
        monkeypatch.setitem(sys.modules, name, None)

    def make_up(name, **contents):
        module = ModuleType(name)
        vars(module).update(contents, __spec__=ModuleSpec(name, None))
        monkeypatch.setitem(sys.modules, name, module)

    return make_up


def takes(op, name, *args, **options):
    return declaration(adapters(op)[name].function).accepts(*args, **options)


@pytest.mark.parametrize(
    ("op", "name", "fits", "misfits"),
    [
        ("sample", "flashinfer", "sm_90", "gfx942"),
        ("window_top_k", "trtllm", "sm_100", "gfx950"),
        ("w8a8_gemm", "vllm.cutlass", "sm_90", "gfx942"),
        ("w8a8_gemm", "torch.scaled_mm", "gfx942", "sm_80"),
        ("grouped_moe_gate", "vllm", "sm_80", "gfx942"),
        ("paged_mqa_logits", "deep_gemm", "sm_90", "gfx942"),
        ("moe_gate", "aiter", "gfx942", "sm_90"),
        ("mxfp4_gemm", "aiter", "gfx950", "gfx942"),
    ],
)
def test_a_target_is_admitted_only_on_gpus_that_it_has_a_kernel_for(
    op, name, fits, misfits, gpu, install
):
    adapter = adapters(op)[name]
    install(adapter.needs.partition(":")[0].partition(".")[0].replace("torch", "aiter"))
    gpu(fits)
    assert adapter.why_unavailable("cuda:0") is None
    gpu(misfits)
    assert adapter.why_unavailable("cuda:0").endswith(f"and this one is {misfits}")


def test_guard_pages_are_skipped_on_amd(gpu):
    gpu("gfx942")
    with pytest.raises(Skip, match="need an NVIDIA GPU"), ExitStack() as cleanup:
        fenced_bytes(2**21, [range(8)], torch.device("cuda:0"), cleanup)


def test_vllms_lookups_say_that_they_need_aiter(install):
    install("vllm")
    assert adapters("tuned_lookup")["vllm.w8a8"].why_unavailable("cpu") == "aiter is not installed"


def newer_deep_gemm(q, kv, weights, ks, ke, max_seqlen_k):
    return torch.arange(max_seqlen_k)[None]


def older_deep_gemm(q, kv, weights, ks, ke, clean_logits=True, max_seqlen_k=0):
    assert not clean_logits
    return torch.arange(max_seqlen_k)[None]


@pytest.mark.parametrize("function", [newer_deep_gemm, older_deep_gemm])
@pytest.mark.parametrize("module", ["deep_gemm", "vllm.third_party.deep_gemm"])
def test_deep_gemm_is_found_and_called_in_either_copy(module, function, gpu, install):
    adapter = adapters("mqa_logits")["deep_gemm"]
    gpu("sm_90")
    assert adapter.why_unavailable("cuda:0") == "deep_gemm is not installed"
    install(module.partition(".")[0])
    install(module, fp8_fp4_mqa_logits=function)
    assert (adapter.why_unavailable("cuda:0"), adapter.import_library()) == (None, None)
    x, ks, ke = torch.zeros(4), torch.tensor([2]), torch.tensor([4])
    assert adapter.function(x, x, x, x, ks, ke)[0, 2:].tolist() == [0, 1]


@pytest.mark.parametrize(("next_n", "block"), [(4, 64), (1, 32)])
def test_only_vllms_deep_gemm_gets_four_tokens_or_small_blocks(next_n, block, install):
    args = torch.empty(1, next_n), torch.empty(1, block)
    assert takes("paged_mqa_logits", "deep_gemm", *args)
    install("deep_gemm")
    assert not takes("paged_mqa_logits", "deep_gemm", *args)
    assert takes("paged_mqa_logits", "deep_gemm", torch.empty(1, 2), torch.empty(1, 64))


@pytest.mark.parametrize(("card", "native", "other"), [("gfx942", FNUZ, FN), ("gfx950", FN, FNUZ)])
@pytest.mark.parametrize(
    ("op", "name"),
    [("w8a8_gemm", "aiter.ck"), ("w8a8_gemm", "aiter.triton"), ("mqa_logits", "aiter")],
)
def test_aiter_gets_the_gpus_own_fp8(op, name, card, native, other, gpu):
    gpu(card)
    assert native in adapters(op)[name].contract.dtypes
    assert takes(op, name, torch.empty(1, 256, dtype=native))
    assert not takes(op, name, torch.empty(1, 256, dtype=other))


@pytest.mark.parametrize(
    ("dtype", "depth", "taken"),
    [(FN, 192, True), (torch.int8, 192, False), (FN, 128, False), (FN, 208, False)],
)
def test_aiter_preshuffles_only_fp8_in_whole_tiles(dtype, depth, taken, gpu):
    gpu("gfx950")
    a = torch.empty(1, depth, dtype=dtype)
    assert takes("w8a8_gemm", "aiter.ck", a)
    assert takes("w8a8_gemm", "aiter.ck", a, preshuffled=True) == taken


@pytest.mark.parametrize(
    ("tokens", "renormalize", "taken"), [(848, False, True), (849, False, False), (849, True, True)]
)
def test_aiter_must_renormalise_a_large_batch(tokens, renormalize, taken, gpu):
    gpu("gfx942")
    args = torch.empty(tokens, 256), None, 8, 8, 4, renormalize, 1.0
    assert takes("grouped_moe_gate", "aiter", *args) == taken


@pytest.mark.parametrize(
    ("case", "claimed"),
    [
        ("32cf2cd3a99c7642", False),  # a logit of -inf
        ("19083ceee0ffe93b", False),  # several
        ("430e2f55670c8d16", False),  # a bias of 1000
        ("3806dc199ba35978", True),  # nine groups, which is a fault
        ("43205a0d84f4cf0f", True),  # so is a weight of 0 for 1, under a bias of 12
    ],
)
def test_vllms_grouped_router_is_not_held_to_what_it_never_promised(case, claimed):
    args = load_case(ROOT / "corpora" / "grouped_moe_gate" / f"{case}.json")[1].args
    assert takes("grouped_moe_gate", "vllm", **args) == claimed


def test_vllms_allowance_for_its_sigmoid_does_not_hide_a_lost_weight():
    op, case, _ = load_case(ROOT / "corpora" / "grouped_moe_gate" / "43205a0d84f4cf0f.json")
    contract, ids = adapters(op.name)["vllm"].contract, torch.zeros(1, 1, dtype=torch.int32)
    judge(op.name, case.args, (torch.ones(1, 1), ids), contract)
    with pytest.raises(Failure, match="the weight 0"):
        judge(op.name, case.args, (torch.zeros(1, 1), ids), contract)


def test_sglang_may_give_16_of_896_experts_by_id():
    op, case, _ = load_case(ROOT / "corpora" / "grouped_moe_gate" / "b8c141dcbefe84dc.json")
    assert (case.args["logits"].shape[1], case.args["k"], case.args["groups"]) == (896, 16, 1)
    weights, ids = router()(**case.args)
    ids, order = ids.sort()
    by_id, contract = (weights.gather(1, order), ids), adapters(op.name)["sglang"].contract
    judge(op.name, case.args, by_id, contract)
    with pytest.raises(Failure, match="order"):
        judge(op.name, case.args, by_id, replace(contract, order="by_score"))
