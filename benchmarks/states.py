"""The causal convolution and the gated delta rule, at the sizes of Qwen3-Next."""

from functools import partial

import torch
from attention import VLLM, ints, randn
from kv_cache import SGLANG
from peers import load
from timing import measure, replayed

from kernelfuzz.kernels.causal_conv import causal_conv
from kernelfuzz.kernels.gated_delta import gated_delta

BATCHES = ((1, 1), (16, 1), (64, 1), (1, 2048), (4, 512))  # sequences, and the length of each
CHANNELS, TAPS, HEADS, VALUE_HEADS, SIZE = 8192, 4, 16, 32, 128
FLA = "vllm.third_party.flash_linear_attention.ops"


def _batch(count, length):
    """Slot 0 is left alone, as vLLM reserves it."""
    return ints(range(0, count * length + 1, length)), ints(range(count, 0, -1))


def _convolutions(count, length):
    vllm = load(VLLM, "vllm.model_executor.layers.mamba.ops.causal_conv1d")
    sglang = load(SGLANG, "sglang.kernels.ops.mamba.causal_conv1d_triton")

    def decode(module, x, weight, bias, states, starts, slots, has_state):
        return module.causal_conv1d_update(x, states, weight, bias, True, conv_state_indices=slots)

    def prefill(x, weight, bias, states, starts, *rest):
        return sglang.causal_conv1d_fn(x.T, weight, bias, states, starts, [length] * count, *rest).T

    if length > 1:  # vLLM's would wait for the lengths, unless a server's metadata came with it
        return {"SGLang 0.5.23": prefill}
    return {"vLLM 0.35.0": partial(decode, vllm), "SGLang 0.5.23": partial(decode, sglang)}


def conv():
    for count, length in BATCHES:
        x, states = randn(count * length, CHANNELS), randn(count + 1, TAPS - 1, CHANNELS).mT
        has_state = torch.ones(count, dtype=torch.bool, device="cuda")
        args = (x, randn(CHANNELS, TAPS), None, states, *_batch(count, length), has_state)
        work = f"causal_conv: {'prefill' if length > 1 else 'decode'}"
        peers = _convolutions(count, length)
        yield measure(
            work, f"{count} × {length}", "causal_conv", causal_conv, args, peers, replayed
        )


def _vllm_decode(q, k, v, g, beta, states, starts, slots, scale):
    rule = load(VLLM, f"{FLA}.fused_recurrent").fused_recurrent_gated_delta_rule
    tokens = (x[None] for x in (q, k, v, g, beta))
    return rule(*tokens, scale, states, True, starts, slots, None, True)[0][0]


def _sglang_prefill(q, k, v, g, beta, states, starts, slots, scale):
    rule = load(SGLANG, "sglang.kernels.ops.attention.fla.chunk").chunk_gated_delta_rule
    tokens = (x[None] for x in (q, k, v, g, beta))
    return rule(*tokens, scale, states, slots, starts, use_qk_l2norm_in_kernel=True)[0][0]


def delta():
    """Each peer is one that updates the pool in place, as the bundled kernel does."""
    for count, length in BATCHES:
        tokens = count * length
        q, k, v = (randn(tokens, heads, SIZE) for heads in (HEADS, HEADS, VALUE_HEADS))
        g, beta = torch.rand(2, tokens, VALUE_HEADS, device="cuda")
        states = randn(count + 1, VALUE_HEADS, SIZE, SIZE).float()
        yield measure(
            f"gated_delta: {'prefill' if length > 1 else 'decode'}",
            f"{count} × {length}",
            "gated_delta",
            partial(gated_delta, l2norm=True),
            (q, k, v, -g, beta, states, *_batch(count, length), SIZE**-0.5),
            {"SGLang 0.5.23": _sglang_prefill} if length > 1 else {"vLLM 0.35.0": _vllm_decode},
            replayed,
            options={"l2norm": True},
        )
