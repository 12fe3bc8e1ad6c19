"""The attention kernels. What a server prepares once for all layers is not timed."""

import torch
from peers import load
from timing import cold, measure

from kernelfuzz._ops.attention.adapters import sparse_mla as sparse_peers
from kernelfuzz.kernels.mla_decode import mla_decode
from kernelfuzz.kernels.paged_attention import paged_attention
from kernelfuzz.kernels.sparse_mla import sparse_mla

VLLM, OPS = "vllm-0.35.0", "vllm.v1.attention.ops"
# Query heads, KV heads and head size, as in Llama 3 8B and gpt-oss.
MODELS = ((32, 8, 128), (64, 8, 64))
# For each request, its queries and its context.
BATCHES = {
    "decode": {
        "1 × 32768": [(1, 32768)],
        "16 × 4096": [(1, 4096)] * 16,
        "128 × 1024": [(1, 1024)] * 128,
        "16 × 4096, 4 queries": [(4, 4096)] * 16,
    },
    "prefill": {
        "8 × 512": [(512, 512)] * 8,
        "1 × 4096": [(4096, 4096)],
        "512 of 16384": [(512, 16384)],
        "1024 with 32 decodes": [(1, 2048)] * 32 + [(1024, 2048)],
    },
}
MLA_CELLS = [
    (heads, *batch) for heads in (16, 128) for batch in ((1, 32768), (16, 4096), (128, 2048))
]
SPARSE_CELLS = [(heads, tokens) for heads in (16, 128) for tokens in (4, 64, 1024)]


def randn(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device="cuda")


def shuffled_table(requests, length, page):
    return torch.randperm(requests * length // page, device="cuda").int().view(requests, -1)


def attention_case(model, requests):
    (heads, kv_heads, head_size), (counts, lengths) = model, zip(*requests, strict=True)
    table = shuffled_table(len(requests), max(lengths), 16)
    k_cache, v_cache = randn(2, table.numel(), 16, kv_heads, head_size)
    q, starts = randn(sum(counts), heads, head_size), ints([0, *counts]).cumsum(0).int()
    return q, k_cache, v_cache, starts, ints(lengths), table, head_size**-0.5


def attention_peers(model, requests):
    unified = load(VLLM, f"{OPS}.triton_unified_attention").unified_attention
    flash = load(VLLM, "vllm.vllm_flash_attn")
    (heads, kv_heads, head_size), (queries, length) = model, map(max, zip(*requests, strict=True))
    # vLLM's backend splits the keys 16 ways if the grid would have 128 programs or fewer.
    threshold = 128 // kv_heads
    rows = threshold * min(queries, 8)
    shapes = [(rows, heads, 16, head_size), (rows, heads, 16), (rows, heads, 16)]
    scratch = [torch.empty(shape, device="cuda") for shape in shapes]
    counts, lengths = zip(*requests, strict=True)
    schedule = flash.get_scheduler_metadata(
        *(len(requests), queries, length, heads, kv_heads, head_size, ints(lengths)),
        cu_seqlens_q=ints([0, *counts]).cumsum(0).int(),
        page_size=16,
        causal=True,
    )

    def vllm(q, k, v, starts, lengths, table, scale):
        out = torch.empty_like(q)
        unified(
            *(q, k, v, out, starts, queries, lengths, length, scale, True, (-1, -1), table),
            *(0, None, None, None, threshold, 16, *scratch),
        )
        return out

    def flash_attention_3(q, k, v, starts, lengths, table, scale):
        return flash.flash_attn_varlen_func(
            *(q, k, v, queries, starts, length, None, lengths),
            softmax_scale=scale,
            causal=True,
            block_table=table,
            scheduler_metadata=schedule,
            fa_version=3,
        )

    return {"vLLM 0.35.0": vllm, "FlashAttention 3": flash_attention_3}


def attention():
    op = "paged_attention"
    for phase, batches in BATCHES.items():
        for model in MODELS:
            for name, requests in batches.items():
                args, peers = attention_case(model, requests), attention_peers(model, requests)
                case = f"{name}, D={model[2]}"
                yield measure(f"{op}: {phase}", case, op, paged_attention, args, peers, cold)


def mla_case(heads, batch, length):
    table = shuffled_table(batch, length, 64)
    q, cache = randn(batch, 1, heads, 576), randn(table.numel(), 64, 576)
    return q, cache, ints([length] * batch), table, 192**-0.5


def mla_peers(heads, batch, length):
    decode = load(VLLM, f"{OPS}.triton_decode_attention").decode_attention_fwd
    flash = load(VLLM, "vllm.third_party.flashmla.flash_mla_interface")
    splits, one = length // 512, torch.ones((), device="cuda")  # as vLLM's backend chooses
    parts = torch.empty(batch, heads, splits, 513, device="cuda")
    schedule = flash.get_mla_metadata()  # the first call fills it

    def vllm(q, cache, lengths, table, scale):
        out, lse, keys = (
            q.new_empty(batch, heads, 512),
            one.new_empty(batch, heads),
            cache[:, :, None],
        )
        decode(
            *(q[:, 0], keys, keys[..., :512], out, lse, table, lengths, parts, splits, scale),
            *(64, 0.0, one, one),
            is_mla=True,
        )
        return out[:, None]

    def flash_mla(q, cache, lengths, table, scale):
        keys = cache[:, :, None]
        return flash.flash_mla_with_kvcache(q, keys, table, lengths, 512, *schedule, scale)[0]

    return {"vLLM 0.35.0": vllm, "FlashMLA": flash_mla}


def mla():
    for cell in MLA_CELLS:
        op, case = "mla_decode", "{1} × {2}, {0} heads".format(*cell)
        yield measure(op, case, op, mla_decode, mla_case(*cell), mla_peers(*cell), cold)


def sparse_case(heads, tokens):
    ids = torch.rand(tokens, 32768, device="cuda").topk(2048).indices.int()
    return randn(tokens, heads, 576), randn(32768, 576), ids, 192**-0.5


def sparse_mla_peers(heads, tokens):
    load(VLLM, "vllm")
    load("sglang-0.5.23", "sglang")
    peers = {"vLLM 0.35.0": sparse_peers.vllm_triton, "FlashMLA": sparse_peers.flashmla}
    if tokens * heads // 16 <= 132:  # beyond that, it first compiles and times 27 variants
        peers["SGLang 0.5.23"] = sparse_peers.sglang
    return peers


def sparse():
    for heads, tokens in SPARSE_CELLS:
        op, case, args = "sparse_mla", f"{tokens} tokens, {heads} heads", sparse_case(heads, tokens)
        moved = args[0].nbytes * 17 // 9 + args[2].nbytes + args[2].unique().numel() * 576 * 2
        yield measure(op, case, op, sparse_mla, args, sparse_mla_peers(heads, tokens), cold, moved)
