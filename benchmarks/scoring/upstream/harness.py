"""Runs the rebuilt upstream test of a kernel's operation, on plain tensors, as upstream would."""

import signal

import torch
from scoring.alarms import correct_kernels
from scoring.jobs import Spoilt
from scoring.upstream import (
    attention,
    experts,
    indexing,
    kv_cache,
    layers,
    mixtures,
    sampling,
    states,
)
from scoring.upstream.bench import Bench

from kernelfuzz._core.errors import one_line
from kernelfuzz._engine.execute.targets import load_target
from kernelfuzz._ops.catalogue import find_operation

TESTS = {
    test.__name__: test
    for test in (
        *(sampling.top_k_top_p, sampling.sample, sampling.speculative_sample),
        *(indexing.window_top_k, indexing.mqa_logits, indexing.paged_mqa_logits, indexing.indexer),
        *(experts.moe_gate, experts.grouped_moe_gate, experts.w8a8_gemm, experts.mxfp4_gemm),
        *(mixtures.moe_experts, mixtures.moe_align, mixtures.gemm, mixtures.block_gemm),
        *(layers.quantize, layers.rms_norm, layers.act_and_mul, layers.rope),
        *(states.causal_conv, states.gated_delta),
        *(kv_cache.merge_states, kv_cache.cache_write),
        *(attention.paged_attention, attention.mla_decode, attention.sparse_mla),
        experts.tuned_lookup,
    )
}
# The GPU's holds vLLM's largest batch, 1024 × 128256.
LARGEST = {"cpu": 2**20, "cuda": 2**27}
_HANG_SECONDS = 20


class _OutOfTime(BaseException):
    pass


def controls(ops):
    """For each operation, the correct kernel from which most of the faulty ones are made."""
    return [
        kernel for op, kernel in {k.op: k for k in correct_kernels()[::-1]}.items() if op in ops
    ]


def _hang(*unused):
    raise TimeoutError(f"no answer after {_HANG_SECONDS} s")


def failure(kernel, device, largest, is_over=lambda: False):
    """Why the test fails, or nothing if it passes."""
    target = load_target(find_operation(kernel.op), f"targets.{kernel.name}", device)

    def call(*args, **keywords):
        if is_over():
            raise _OutOfTime
        signal.alarm(_HANG_SECONDS)
        try:
            return target.function(*args, **keywords)
        finally:
            signal.alarm(0)

    before = signal.signal(signal.SIGALRM, _hang)
    torch.manual_seed(42)
    try:
        with torch.device(device):
            TESTS[kernel.op](Bench(call, target.contract, largest))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return one_line(error)
    finally:
        signal.signal(signal.SIGALRM, before)
    return ""


def test(run, kernel, largest):
    torch.set_num_threads(1)
    largest = largest or LARGEST[torch.device(run.device).type]
    try:
        message = failure(kernel, run.device, largest, run.is_over)
    except _OutOfTime:
        return
    run.record(by="upstream", name=kernel.name, found=bool(message), largest=largest, why=message)
    try:
        if run.device != "cpu":
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
    except RuntimeError as error:
        raise Spoilt from error


def record_death(job):
    if job.func is test:
        run, kernel, _ = job.args
        run.record(by="upstream", name=kernel.name, found=True, why="the process died")
