"""The quantiser, the norm, the activation and RoPE, each beside the libraries' Triton kernels."""

import itertools
from functools import partial

import torch
from attention import VLLM, randn
from kv_cache import SGLANG
from peers import load
from timing import measure, replayed

from kernelfuzz._ops.adapter import adapters
from kernelfuzz.kernels.act_and_mul import act_and_mul
from kernelfuzz.kernels.quantize import quantize
from kernelfuzz.kernels.rms_norm import rms_norm
from kernelfuzz.kernels.rope import rope

LIGER = "liger_kernel-0.8.7"
RELEASES = {"vllm": VLLM, "sglang": SGLANG, "liger": LIGER}
TOKENS = (1, 256, 4096)
HIDDEN = (4096, 7168)  # Llama 3 8B and DeepSeek V3
INTERMEDIATE = (2048, 14336)  # an expert of DeepSeek V3, and Llama 3 8B
HEADS = ((32, 8, 128), (64, 8, 64))  # Llama 3 8B and gpt-oss


def _peers(op, *names):
    for name in names:
        load(RELEASES[name.partition(".")[0]], adapters(op)[name].needs)
    return {name: adapters(op)[name].function for name in names}


def _by_groups(x):
    """vLLM takes its Triton kernel only for rows that are not packed, so it gets a padded copy."""
    padded = torch.nn.functional.pad(x, (0, 128))[:, :-128]
    ((name, peer),) = _peers("quantize", "vllm.group_fp8").items()
    return {name: lambda packed, *others: peer(padded, *others)}


def quantisers():
    for width, tokens in itertools.product(HIDDEN, TOKENS):
        case, x = f"{tokens} × {width}", randn(tokens, width)
        peers = _peers("quantize", "vllm.token_int8", "sglang.token_int8")
        args = (x, width, torch.int8)
        yield measure("quantize: int8 tokens", case, "quantize", quantize, args, peers, replayed)
        x = randn(max(tokens, 2), width)
        args, case, peers = (x, 128, torch.float8_e4m3fn), f"{len(x)} × {width}", _by_groups(x)
        yield measure("quantize: FP8 groups", case, "quantize", quantize, args, peers, replayed)


def norms():
    peers = _peers("rms_norm", "vllm.batch_invariant", "liger")
    for width, tokens in itertools.product(HIDDEN, TOKENS):
        args, case = (randn(tokens, width), randn(width), 1e-6), f"{tokens} × {width}"
        yield measure("rms_norm", case, "rms_norm", rms_norm, args, peers, replayed)


def activations():
    peers = _peers("act_and_mul", "sglang.triton", "vllm.step")
    peers["vllm.step"] = partial(peers["vllm.step"], limit=100.0)  # which nothing reaches
    for width, tokens in itertools.product(INTERMEDIATE, TOKENS):
        args, case = (randn(tokens, 2 * width), "silu"), f"{tokens} × {width}"
        yield measure("act_and_mul", case, "act_and_mul", act_and_mul, args, peers, replayed)


def _rotators(positions, table):
    """The peers get their rows of the table ready made, as several layers could share those."""
    mrope = load(VLLM, adapters("rope")["vllm.mrope"].needs).triton_mrope
    liger = load(LIGER, adapters("rope")["liger"].needs).rope_forward
    cos, sin = (part.contiguous() for part in table[positions.expand(3, -1)].chunk(2, dim=-1))
    size = table.shape[1]

    def by_vllm(q, k, *others):
        mrope(q.flatten(1), k.flatten(1), cos, sin, [size // 2, 0, 0], size, size, False, True)

    def by_liger(q, k, *others):
        liger(q.transpose(0, 1)[None], k.transpose(0, 1)[None], cos[0], sin[0], rotary_dim=size)

    return {"vllm.mrope": by_vllm, "liger": by_liger}


def rotations():
    for (heads, groups, size), tokens in itertools.product(HEADS, TOKENS):
        angles, positions = randn(8192, size // 2), torch.randperm(8192, device="cuda")[:tokens]
        table = torch.cat([angles.cos(), angles.sin()], 1)
        args = (randn(tokens, heads, size), randn(tokens, groups, size), positions, table, True)
        case, moved = f"{tokens} × {heads} × {size}", 2 * (args[0].nbytes + args[1].nbytes)
        yield measure(
            "rope", case, "rope", rope, args, _rotators(positions, table), replayed, moved
        )
