"""A kept launch serves only the tensors that it was compiled for."""

from types import SimpleNamespace

import pytest
import torch
import triton

from kernelfuzz.kernels import _launch
from kernelfuzz.kernels.sample import sample
from kernelfuzz.kernels.top_k_top_p import top_k_top_p

from helpers import DEVICE, needs_gpu


@pytest.fixture
def plan(monkeypatch):
    monkeypatch.setattr(_launch, "_IS_DIRECT", True)
    return _launch.planned(lambda *tensors: object())


@pytest.mark.parametrize(
    "other",
    [
        None,
        torch.zeros(3, 4),
        torch.zeros(4, 8)[:, :4],
        torch.zeros(4, 4).int(),
        torch.zeros(17)[1:].view(4, 4),
        torch.zeros(4, 4, device="meta"),
    ],
    ids=["none", "shape", "strides", "dtype", "alignment", "device"],
)
def test_a_plan_is_kept_only_for_like_tensors(plan, other):
    assert plan(torch.zeros(4, 4)) is plan(torch.ones(4, 4)) is not plan(other)


def test_the_plans_are_bounded(plan, monkeypatch):
    monkeypatch.setattr(_launch, "_MOST_PLANS", 2)
    first, *_ = [plan(torch.zeros(size)) for size in (1, 2, 3)]
    assert plan(torch.zeros(1)) is not first


def test_a_direct_launch_passes_what_triton_would(monkeypatch):
    """Against the installed Triton's own launch of a kernel that is already compiled."""
    calls = []
    compiled = SimpleNamespace(
        run=lambda *words: calls.append(words),
        function="function",
        packed_metadata="metadata",
        launch_metadata=lambda *_: None,
        _init_handles=lambda: None,
    )

    class Kernel:
        arg_names = ("ptr", "size", "A", "B")

        def __getitem__(self, grid):
            return lambda *arguments, **keywords: compiled

    monkeypatch.setattr(_launch, "_IS_DIRECT", True)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: 0, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 7, raising=False)
    launch = _launch.bind(Kernel(), torch.device("cuda:0"), (3, 2, 1), 5, B=2, num_warps=4, A=1)
    launch("first")
    launch("second")
    monkeypatch.setattr(triton.knobs.runtime, "launch_exit_hook", print)
    launch("profiled, and so left to Triton")
    for hook in ("launch_enter_hook", "launch_exit_hook"):
        monkeypatch.setattr(triton.knobs.runtime, hook, None)
    triton.compiler.CompiledKernel.__getitem__(compiled, (3, 2, 1))("second", 5, 1, 2, stream=7)
    ours, tritons = calls
    assert ours == tritons


@needs_gpu
def test_later_calls_take_new_values_and_the_current_stream():
    k = torch.ones(2, dtype=torch.int32, device=DEVICE)
    for _ in range(3):
        logits = torch.randn(2, 40000, device=DEVICE)
        best, graph = logits.argmax(1), torch.cuda.CUDAGraph()
        assert torch.equal(sample(logits, k, None, 0).long(), best)
        top_k_top_p(logits.clone(), None, k * 1e-9)
        with torch.cuda.graph(graph):
            top_k_top_p(logits, None, k * 1e-9)
        assert logits.isfinite().all()
        graph.replay()
        assert torch.equal(logits.isfinite().nonzero()[:, 1], best)
