"""The merge of attention states, and the write to a KV cache."""

import itertools
from functools import partial

import torch
from attention import OPS, VLLM, randn
from peers import load
from timing import measure, replayed

from kernelfuzz._ops.attention.adapters import merge_states as merges
from kernelfuzz.kernels.cache_write import cache_write
from kernelfuzz.kernels.merge_states import merge_states

SGLANG = "sglang-0.5.23"
TOKENS = (1, 64, 1024, 8192)
QUERY_HEADS = ((32, 128), (64, 64), (16, 512))  # Llama 3 8B, gpt-oss, and MLA on one of 8 GPUs
KV_HEADS = ((8, 128), (1, 128))  # Llama 3, on one GPU and on one of eight
BLOCKS, BLOCK_SIZE = 1024, 16


def merge():
    load(VLLM, "vllm._custom_ops")
    load(SGLANG, "sglang.kernels.ops.attention.merge_state")
    peers = {
        "vLLM 0.35.0, Triton": merges.vllm_triton,
        "vLLM 0.35.0, CUDA": merges.vllm_cuda,
        "SGLang 0.5.23, Triton": merges.sglang_triton,
    }
    for (heads, size), tokens in itertools.product(QUERY_HEADS, TOKENS):
        a, b = (randn(tokens, heads, size) for _ in "ab")
        args = (a, randn(tokens, heads).float(), b, randn(tokens, heads).float())
        case = f"{tokens} × {heads} × {size}"
        yield measure("merge_states", case, "merge_states", merge_states, args, peers, replayed)


def _writers(scales):
    """Their adapters make tensors of the scales in each call, and a server does so once."""
    triton = load(VLLM, f"{OPS}.triton_reshape_and_cache_flash").triton_reshape_and_cache_flash
    cuda = load(VLLM, "vllm._custom_ops").reshape_and_cache_flash
    sglang = load(SGLANG, "sglang.kernels.ops.kvcache.cache_ops").launch_reshape_and_cache_flash
    tensors = {name: torch.full((1,), scale, device="cuda") for name, scale in scales.items()}
    rest = ("fp8", *tensors.values()) if scales else ("auto", *torch.ones(2, 1, device="cuda"))

    def call(function, k, v, k_cache, v_cache, slots):
        stored = torch.uint8 if scales else k.dtype  # vLLM allocates an FP8 cache as bytes
        function(k, v, k_cache.view(stored), v_cache.view(stored), slots, *rest)

    return {
        "vLLM 0.35.0, Triton": partial(call, triton),
        "vLLM 0.35.0, CUDA": partial(call, cuda),
        "SGLang 0.5.23, Triton": partial(sglang, **tensors),
    }


def write():
    """The keys and values are slices of a fused projection, and go to shuffled slots."""
    for kind, (heads, size), tokens in itertools.product(("bf16", "FP8"), KV_HEADS, TOKENS):
        scales = {"k_scale": 0.02, "v_scale": 0.03} if kind == "FP8" else {}
        dtype = torch.float8_e4m3fn if scales else torch.bfloat16
        _, k, v = randn(tokens, 6 * heads, size).split([4 * heads, heads, heads], dim=1)
        caches = randn(2, BLOCKS, BLOCK_SIZE, heads, size).to(dtype)
        slots = torch.randperm(BLOCKS * BLOCK_SIZE, device="cuda")[:tokens]
        yield measure(
            f"cache_write: {kind}",
            f"{tokens} × {heads} × {size}",
            "cache_write",
            partial(cache_write, **scales),
            (k, v, *caches, slots),
            _writers(scales),
            replayed,
            moved=2 * k.numel() * (k.itemsize + dtype.itemsize),
            options=scales,
        )
