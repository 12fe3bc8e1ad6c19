"""Registers vLLM's CUDA operators, as the real module does, and names its routers."""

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
