"""Registers vLLM's CUDA operators, as the real module does, and names those that we call."""

from pathlib import Path

import torch

for _library in Path(__file__).parent.glob("_*C_stable_libtorch.abi3.so"):
    torch.ops.load_library(_library)


def topk_softmax(*args):
    torch.ops._moe_C.topk_softmax(*args, None)


def topk_sigmoid(*args):
    torch.ops._moe_C.topk_sigmoid(*args, 1.0, None)


def grouped_topk(*args):
    return torch.ops._moe_C.grouped_topk(*args, None)


def merge_attn_states(out, a, a_lse, b, b_lse, lse=None, tokens_with_context=None, scale=None):
    torch.ops._C.merge_attn_states(out, lse, a, a_lse, b, b_lse, tokens_with_context, scale)


def reshape_and_cache_flash(*args):
    torch.ops._C_cache_ops.reshape_and_cache_flash(*args)


def moe_align_block_size(*args):
    torch.ops._moe_C.moe_align_block_size(*args)


def moe_sum(parts, out):
    torch.ops._moe_C.moe_sum(parts, out, None, None)
