"""The bundled attention kernels: paths that small cases in the interpreter miss, and refusals."""

import pytest
import torch

from kernelfuzz._ops.adapter import adapters
from kernelfuzz.kernels import _attention_launch, _narrow
from kernelfuzz.kernels.mla_decode import mla_decode
from kernelfuzz.kernels.paged_attention import paged_attention
from kernelfuzz.kernels.sparse_mla import sparse_mla

from helpers import DEVICE, InProcess, judge, needs_gpu, small_specs

FP8 = torch.float8_e4m3fn


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).half().to(DEVICE)


def batch(head_size=24, stored=torch.float16):
    """A chunk of prefill, a request without queries, and a decode. Three heads share a KV head."""
    k_cache, v_cache = randn(2, 9, 16, 2, head_size).to(stored)
    return {
        "q": randn(13, 6, head_size),
        "k_cache": k_cache,
        "v_cache": v_cache,
        "query_starts": ints([0, 12, 12, 13]),
        "context_lens": ints([40, 5, 33]),
        "block_table": ints([[8, 2, 5], [1, 0, 0], [7, 3, 4]]),
        "scale": 0.5,
    }


def assert_right(args):
    judge("paged_attention", args, paged_attention(**args))


@pytest.mark.parametrize(
    "options",
    [
        {"return_lse": True},
        {"window": 20, "causal": False, "softcap": 2.0},
        {"sinks": torch.linspace(-2, 4, 6)},
        {"alibi": torch.linspace(0.1, 1, 6), "window": 3},
    ],
    ids=lambda options: "-".join(options),
)
@pytest.mark.parametrize("splits", [1, 3])
def test_a_request_may_span_several_tiles_of_rows_and_keys(options, splits, monkeypatch):
    monkeypatch.setattr(_attention_launch, "_tiling", lambda *_: _attention_launch.Tiling(16, 16))
    on_device = {k: v.to(DEVICE) if torch.is_tensor(v) else v for k, v in options.items()}
    assert_right(batch() | on_device | {"splits": splits})


def test_an_fp8_cache_is_read_on_a_gpu_that_lacks_the_format(monkeypatch):
    monkeypatch.setattr(_narrow, "format_of", lambda dtype, device: "e4m3fn")
    assert_right(batch(stored=FP8) | {"k_scale": 0.5, "v_scale": 3.0})


@pytest.mark.parametrize("stored", [torch.float16, FP8])
@pytest.mark.parametrize("head_size", [1, 512])
def test_the_narrowest_and_the_widest_head(head_size, stored):
    scales = {"k_scale": 1.0, "v_scale": 1.0} if stored == FP8 else {}
    assert_right(batch(head_size, stored) | scales)


@needs_gpu
def test_attention_never_waits_for_the_gpu():
    args = batch() | {"splits": 2}
    torch.cuda.set_sync_debug_mode("error")
    try:
        out = paged_attention(**args)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    judge("paged_attention", args, out)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"q": randn(13, 5, 24)}, "5 heads, which is no multiple of the caches' 2"),
        (batch(520), "size 520, but can have up to 512"),
        ({"query_starts": ints([0, 13])}, r"query_starts has shape \[2\]"),
        ({"v_cache": randn(9, 16, 2, 24).bfloat16()}, "v_cache is torch.bfloat16"),
        ({"window": 0}, "window is 0"),
        ({"sinks": randn(6)}, "sinks is torch.float16"),
        ({"alibi": randn(6).float(), "causal": False}, "alibi needs causal attention"),
    ],
)
def test_bad_arguments_are_named(change, complaint):
    with pytest.raises(ValueError, match=complaint):
        paged_attention(**batch() | change)


def test_latent_attention_takes_only_its_own_widths():
    with pytest.raises(ValueError, match=r"should have \[any, any, any, 576\]"):
        mla_decode(randn(1, 1, 1, 512), randn(1, 1, 512), ints([1]), ints([[0]]), 1.0)
    with pytest.raises(ValueError, match="size 64, but should have 512 or 576"):
        sparse_mla(randn(1, 1, 64), randn(1, 64), ints([[0]]), 1.0)


def test_the_adapter_of_torchs_attention_passes():
    adapter = adapters("paged_attention")["torch.sdpa"]
    target = InProcess("paged_attention", adapter.function, options=adapter.contract.options)
    outcomes = [target.run(spec) for spec in small_specs("paged_attention", adapter.contract, 20)]
    assert {(outcome.fault, outcome.skipped) for outcome in outcomes} == {(None, None)}
