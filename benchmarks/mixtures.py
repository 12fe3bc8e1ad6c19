"""The experts of a mixture, their alignment, and the GEMMs in 16 bits and in blocks."""

import itertools
from functools import partial

import torch
from attention import VLLM, randn
from indexing import fp8
from kv_cache import SGLANG
from peers import load
from timing import cold, measure, replayed

from kernelfuzz._ops.adapter import adapters
from kernelfuzz.kernels.block_gemm import block_gemm
from kernelfuzz.kernels.gemm import gemm
from kernelfuzz.kernels.moe_align import moe_align
from kernelfuzz.kernels.moe_experts import moe_experts

TOKENS = (1, 64, 2048)
# E, k, D and I on one of eight GPUs, and the block of their FP8 weights.
MIXTURES = {
    "Mixtral 8x7B": (8, 2, 4096, 1792, None),
    "Qwen3 235B": (128, 8, 4096, 192, None),
    "DeepSeek-V3": (256, 8, 7168, 256, (128, 128)),
}
LLAMA = ((6144, 4096), (4096, 14336))  # N and K of Llama 3 8B's QKV and down projections
DEEPSEEK = ((4608, 7168), (7168, 2048))


def _peers(op, **names):
    found = {}
    for label, name in names.items():
        adapter = adapters(op)[name]
        load(VLLM if label == "vLLM" else SGLANG, adapter.needs)
        found[f"{label} {'0.35.0' if label == 'vLLM' else '0.5.23'}"] = adapter.function
    return found


def _routes(tokens, count, k):
    weights, ids = torch.randn(tokens, count, device="cuda").softmax(1).topk(k)
    return weights, ids.int()


def _scales(*shape):
    return torch.rand(shape, device="cuda") / 64 + 1 / 64


def experts():
    for model, (count, k, width, inner, block) in MIXTURES.items():
        shapes, options = ((count, 2 * inner, width), (count, width, inner)), {}
        matrices = [fp8(*shape) if block else randn(*shape) / shape[2] ** 0.5 for shape in shapes]
        if block:
            scales = (_scales(count, n // block[0], depth // block[1]) for _, n, depth in shapes)
            options = dict(zip(("w1_scale", "w2_scale"), scales, strict=True), block=block)
        kernel = partial(moe_experts, **options)
        peers = {n: partial(f, **options) for n, f in _peers("moe_experts", vLLM="vllm").items()}
        for tokens in TOKENS:
            args = (randn(tokens, width), *matrices, *_routes(tokens, count, k))
            used = len(args[-1].unique()) * sum(matrix[0].nbytes for matrix in matrices)
            work, case = f"moe_experts: {model}", f"{tokens} tokens"
            timer = partial(replayed, calls=4)
            yield measure(work, case, "moe_experts", kernel, args, peers, timer, used, options)


def align():
    for (count, k), tokens in itertools.product(((8, 2), (256, 8)), (1, 8, 64, 2048)):
        args = (_routes(tokens, count, k)[1], 64, count)
        peers = _peers("moe_align", vLLM="vllm")  # it is in CUDA
        if tokens * k <= 64 <= count:
            peers |= _peers("moe_align", SGLang="sglang.triton")
        case = f"{tokens} × {k} of {count}"
        yield measure("moe_align", case, "moe_align", moe_align, args, peers, replayed)


def gemm16():
    peers = _peers("gemm", vLLM="vllm.triton", SGLang="sglang")
    for (n, k), m in itertools.product(LLAMA, TOKENS):
        args = (randn(m, k), randn(n, k), None, torch.bfloat16)
        yield measure("gemm", f"{m} × {n} × {k}", "gemm", gemm, args, peers, cold)


def blocks():
    peers = _peers("block_gemm", vLLM="vllm.triton", SGLang="sglang.fp8")
    for (n, k), m in itertools.product(DEEPSEEK, TOKENS):
        scales = _scales(m, k // 128), _scales(n // 128, k // 128)
        args = (fp8(m, k), fp8(n, k), *scales, (128, 128), torch.bfloat16)
        yield measure("block_gemm", f"{m} × {n} × {k}", "block_gemm", block_gemm, args, peers, cold)
