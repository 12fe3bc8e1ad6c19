"""Targets for timing the fuzzer itself. They promise nothing, so a case is one call."""

import os
from pathlib import Path

import torch

import kernelfuzz
from kernelfuzz.kernels.top_k_top_p import top_k_top_p


@kernelfuzz.target("top_k_top_p", sizes={"B": range(1, 17), "V": (8, 50, 256, 1000)})
def small(logits, k, p):
    return top_k_top_p(logits, k, p)


def _recording_memory(logits, k, p):
    """The peak so far includes the verdict on the call before."""
    Path(os.environ["PEAK_FILE"]).write_text(str(torch.cuda.max_memory_allocated()))
    return top_k_top_p(logits, k, p)


@kernelfuzz.target("top_k_top_p", sizes={"B": [1024], "V": [131072]}, layouts=())
def production(logits, k, p):
    return _recording_memory(logits, k, p)


@kernelfuzz.target("top_k_top_p", sizes={"B": [10240], "V": [131072]}, layouts=())
def ten_times(logits, k, p):
    return _recording_memory(logits, k, p)
