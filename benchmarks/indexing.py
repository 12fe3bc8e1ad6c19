"""The sparse-attention indexer's kernels."""

from functools import partial

import torch
from peers import load
from timing import cold, measure

from kernelfuzz._ops.indexing.adapters.window_top_k import vllm_prefill
from kernelfuzz.kernels.mqa_logits import mqa_logits
from kernelfuzz.kernels.paged_mqa_logits import paged_mqa_logits
from kernelfuzz.kernels.window_top_k import window_top_k
from kernelfuzz.oracles.paged_mqa_logits import pack

HEADS, HEAD_SIZE, PAGE = 64, 128, 64


def windows(rows, width, causal):
    ke = torch.full((rows,), width, dtype=torch.int32, device="cuda")
    if causal:
        ke -= torch.arange(rows, device="cuda").flip(0)
    return torch.zeros_like(ke), ke


def fp8(*shape):
    return torch.randn(shape, device="cuda").to(torch.float8_e4m3fn)


def window():
    load("vllm-0.35.0", "vllm._custom_ops")
    peers = {
        "torch.topk": lambda scores, ks, ke, k: scores.topk(k, sorted=False).indices,
        "vLLM 0.35.0": vllm_prefill,
    }
    for rows, width in ((4096, 8192), (4096, 32768), (2048, 131072)):
        args = (torch.randn(rows, width, device="cuda"), *windows(rows, width, False), 2048)
        case = f"{rows} × {width}"
        yield measure("window_top_k", case, "window_top_k", window_top_k, args, peers, cold)


def dense():
    deep_gemm = load("vllm-0.35.0", "deep_gemm")

    def theirs(q, kv, scale, weights, ks, ke):
        return deep_gemm.fp8_fp4_mqa_logits((q, None), (kv, scale), weights, ks, ke, len(kv))

    cleaned = partial(mqa_logits, clean_logits=True)
    peers = {"DeepGEMM": theirs, "ours with the clean pass": cleaned}
    for rows, width, causal in ((2048, 8192, False), (4096, 4096, True), (2048, 65536, True)):
        args = (
            *(fp8(rows, HEADS, HEAD_SIZE), fp8(width, HEAD_SIZE)),
            *(torch.rand(width, device="cuda") + 0.5, torch.randn(rows, HEADS, device="cuda")),
            *windows(rows, width, causal),
        )
        case = f"{rows} × {width}{', causal' * causal}"
        yield measure("mqa_logits", case, "mqa_logits", mqa_logits, args, peers, cold)


def paged_case(batch, next_n, mean):
    lengths = (mean * (0.7 + 0.6 * torch.rand(batch, device="cuda"))).int()
    pages = -(-int(lengths.max()) // PAGE)
    keys = fp8(batch * pages, PAGE, HEAD_SIZE).view(torch.uint8)
    cache = pack(keys, torch.rand(batch * pages, PAGE, device="cuda") + 0.5, False)
    table = torch.randperm(batch * pages, device="cuda").int().view(batch, pages)
    weights = torch.randn(batch * next_n, HEADS, device="cuda")
    return fp8(batch, next_n, HEADS, HEAD_SIZE), cache, weights, lengths, table, pages * PAGE


def paged():
    deep_gemm = load("vllm-0.35.0", "deep_gemm")
    for batch, next_n, mean in ((64, 1, 8192), (256, 2, 8192), (64, 1, 65536)):
        args = paged_case(batch, next_n, mean)
        # A server makes the schedule once for all layers, so that is not timed.
        ends = args[3][:, None] + torch.arange(1 - next_n, 1, dtype=torch.int32, device="cuda")
        schedule = deep_gemm.get_paged_mqa_logits_metadata(ends, PAGE, deep_gemm.get_num_sms())

        def theirs(q, cache, weights, lengths, table, max_len, ends=ends, schedule=schedule):
            return deep_gemm.fp8_fp4_paged_mqa_logits(
                (q, None), cache, weights, ends, table, schedule, max_len
            )

        cleaned = partial(paged_mqa_logits, clean_logits=True)
        peers = {"DeepGEMM": theirs, "ours with the clean pass": cleaned}
        moved = int(args[3].sum()) * (HEAD_SIZE + 4 + 4 * next_n)
        op, case = "paged_mqa_logits", f"{batch} × {mean}, next_n={next_n}"
        yield measure(op, case, op, paged_mqa_logits, args, peers, cold, moved)
