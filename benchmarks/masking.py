"""Masking and sampling, on the grid that vLLM's kernel was published with."""

import itertools

import torch
from peers import load
from timing import eager, measure

from kernelfuzz.kernels.sample import sample
from kernelfuzz.kernels.top_k_top_p import top_k_top_p

ROWS = (1, 4, 16, 24, 32, 48, 56, 64, 96, 128, 192, 256, 512, 1024)
WIDTHS = (32768, 131072)
# Which rows, by their number modulo 6, have k=50 and which have p=0.9.
FILTERS = {
    "top-k": (range(6), ()),
    "top-k on half": ((0, 2, 4), ()),
    "top-p": ((), range(6)),
    "top-p on half": ((), (0, 2, 4)),
    "both": (range(6), range(6)),
    "mixed thirds": ((0, 2, 3, 5), (1, 2, 4, 5)),
}
_TRITON = "vllm.v1.sample.ops.topk_topp_triton"


def language_like(rows, width):
    """Zipf's law with noise, from flat to peaked, shuffled and rounded to bf16."""
    slopes = torch.linspace(0.9, 2.0, 7, device="cuda")[torch.arange(rows) % 7, None]
    ranks = torch.rand(rows, width, device="cuda").argsort() + 1
    return (12 - slopes * ranks.log() + 0.3 * torch.randn_like(ranks.float())).bfloat16().float()


LOGITS = {"randn": lambda *shape: torch.randn(shape, device="cuda"), "model-like": language_like}


def settings(name, rows, width):
    def one(on, value, off, dtype):
        values = [value if row % 6 in on else off for row in range(rows)]
        return torch.tensor(values, dtype=dtype, device="cuda") if on else None

    k_on, p_on = FILTERS[name]
    return one(k_on, 50, width, torch.int32), one(p_on, 0.9, 1.0, torch.float32)


def masking():
    by_triton = load("vllm-0.35.0", _TRITON)
    by_sort = load("vllm-0.35.0", "vllm.v1.sample.ops.topk_topp_sampler")
    flashinfer = load("flashinfer-0.7.8", "flashinfer.sampling")
    peers = {
        "vLLM 0.35.0": by_triton.apply_top_k_top_p_triton,
        "PyTorch's sort": by_sort.apply_top_k_top_p_pytorch,
    }
    top_k = {"FlashInfer": lambda logits, k, p: flashinfer.top_k_mask_logits(logits, k)}
    for family, width, rows in itertools.product(LOGITS, WIDTHS, ROWS):
        logits = LOGITS[family](rows, width)
        for name in FILTERS:
            args = (logits, *settings(name, rows, width))
            rivals = peers | top_k if name == "top-k" else peers
            work = f"Masking, {family}: {name}"
            yield measure(
                work, f"{rows} × {width}", "top_k_top_p", top_k_top_p, args, rivals, eager
            )


def sampling():
    flashinfer = load("flashinfer-0.7.8", "flashinfer.sampling")

    def theirs(logits, k, p, seed):
        return flashinfer.top_k_top_p_sampling_from_logits(logits, k, p, seed=seed, offset=0)

    for family, width, rows in itertools.product(LOGITS, WIDTHS, (1, 16, 128, 1024)):
        args = (LOGITS[family](rows, width), *settings("both", rows, width), 0)
        case = f"{rows} × {width}, {family}"
        yield measure("sample", case, "sample", sample, args, {"FlashInfer": theirs}, eager)
