"""The router and the quantised GEMMs."""

import itertools

import torch
from indexing import fp8
from peers import load
from timing import cold, measure, replayed

from kernelfuzz._ops.routing.adapters.moe_gate import vllm
from kernelfuzz.kernels.moe_gate import moe_gate
from kernelfuzz.kernels.mxfp4_gemm import mxfp4_gemm
from kernelfuzz.kernels.w8a8_gemm import w8a8_gemm
from kernelfuzz.oracles.formats import from_mxfp4

ROUTERS = ((8, 2), (128, 8), (256, 8), (512, 10))  # experts and k
WEIGHTS = ((4096, 4096), (8192, 8192), (28672, 8192), (7168, 16384))  # N and K


def router():
    load("vllm-0.35.0", "vllm._custom_ops")
    for (experts, k), tokens in itertools.product(ROUTERS, (1, 64, 1024, 16384)):
        args = (torch.randn(tokens, experts, device="cuda").bfloat16(), k, True)
        case, peers = f"{tokens} × {experts}, k={k}", {"vLLM 0.35.0": vllm}
        yield measure("moe_gate", case, "moe_gate", moe_gate, args, peers, replayed)


def w8a8_case(m, n, k):
    scales = (torch.rand(rows, 1, device="cuda") + 0.5 for rows in (m, n))
    return (fp8(m, k), fp8(n, k), *scales, None, torch.bfloat16)


def scaled_mm(a, b, a_scale, b_scale, bias, out_dtype):
    return torch._scaled_mm(a, b.T, a_scale, b_scale.T, bias, out_dtype=out_dtype)


def w8a8():
    args, peers = w8a8_case(4096, 4096, 4096), {"torch._scaled_mm": scaled_mm}
    yield measure("w8a8_gemm", "4096³", "w8a8_gemm", w8a8_gemm, args, peers, cold)


def mxfp4_case(m, n, k):
    def codes(low, high, *shape):
        return torch.randint(low, high, shape, dtype=torch.uint8, device="cuda")

    values = (codes(0, 256, rows, k // 2) for rows in (m, n))
    return (*values, *(codes(124, 128, rows, k // 32) for rows in (m, n)), torch.bfloat16)


def mxfp4():
    for (n, k), m in itertools.product(WEIGHTS, (1, 16, 64)):
        args = mxfp4_case(m, n, k)
        a, b = (from_mxfp4(args[side], args[2 + side]).bfloat16() for side in (0, 1))
        peers = {"bf16 matmul": lambda *_, a=a, b=b: a @ b.T}
        yield measure("mxfp4_gemm", f"{m} × {n} × {k}", "mxfp4_gemm", mxfp4_gemm, args, peers, cold)
