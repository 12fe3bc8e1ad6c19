"""Windowed top-k: the bundled kernel, vLLM, FlashInfer, SGLang, TensorRT-LLM and aiter."""

from typing import Any

import torch

from kernelfuzz._core.layout import ALL_LAYOUTS
from kernelfuzz._ops.adapter import AITER_SOURCE, AMD, NVIDIA, Adapter
from kernelfuzz._ops.declare import target

_ROWS = range(1, 2**31)
# The CUDA kernels take 32-bit strides, and load whole vectors at a window's edges.
_CUDA: dict[str, Any] = {
    "devices": ("cuda",),
    "layouts": ("offset", "padded", "huge_batch"),
    "reads_padding": True,
}


@target(
    "window_top_k",
    ties="first",
    order="by_index",
    nan_rows=True,
    negative_lengths=True,
    deterministic=True,
    batch_invariant=True,
    graph_capture=True,
    layouts=ALL_LAYOUTS,
)
def bundled(scores: Any, ks: Any, ke: Any, k: int) -> Any:
    from kernelfuzz.kernels.window_top_k import window_top_k

    return window_top_k(scores, ks, ke, k)


@target("window_top_k", sizes={"R": _ROWS}, **_CUDA)
def vllm_prefill(scores: Any, ks: Any, ke: Any, k: int) -> Any:
    import vllm._custom_ops  # noqa: F401

    ids = torch.empty(len(scores), k, dtype=torch.int32, device=scores.device)
    torch.ops._C.top_k_per_row_prefill(scores, ks, ke, ids, len(scores), *scores.stride(), k)
    return ids


@target("window_top_k", sizes={"R": _ROWS}, starts="zero", **_CUDA)
def vllm_decode(scores: Any, ks: Any, ke: Any, k: int) -> Any:
    import vllm._custom_ops  # noqa: F401

    # The largest next_n that these windows could have come from.
    next_n = next(
        n for n in (4, 3, 2, 1) if len(ke) % n == 0 and (ke.view(-1, n).diff() == 1).all()
    )
    lengths = ke[next_n - 1 :: next_n].contiguous()
    ids = torch.empty(len(scores), k, dtype=torch.int32, device=scores.device)
    torch.ops._C.top_k_per_row_decode(
        scores, next_n, lengths, ids, len(scores), *scores.stride(), k
    )
    return ids


@target("window_top_k", sizes={"R": _ROWS, "k": (512, 1024, 2048)}, starts="zero", **_CUDA)
def vllm_persistent(scores: Any, ks: Any, ke: Any, k: int) -> Any:
    import vllm._custom_ops  # noqa: F401

    ids = torch.empty(len(scores), k, dtype=torch.int32, device=scores.device)
    workspace = torch.zeros(2**20, dtype=torch.uint8, device=scores.device)
    torch.ops._C.persistent_topk(scores, ke, ids, workspace, k, scores.shape[1])
    return ids


@target("window_top_k", sizes={"R": _ROWS}, **{**_CUDA, "layouts": ("huge_batch",)})
def flashinfer(scores: Any, ks: Any, ke: Any, k: int) -> Any:
    from flashinfer.topk import top_k_ragged_transform

    return top_k_ragged_transform(scores, torch.zeros_like(ks), ke - ks, k, row_starts=ks)


@target("window_top_k", sizes={"R": _ROWS, "k": (512, 2048)}, **_CUDA)
def sglang(scores: Any, ks: Any, ke: Any, k: int) -> Any:
    from sglang.kernels.ops.attention.fast_topk import fast_topk

    return fast_topk(scores, ke - ks, k, ks)


@target("window_top_k", sizes={"R": _ROWS}, **_CUDA)
def trtllm(scores: Any, ks: Any, ke: Any, k: int) -> Any:
    import tensorrt_llm  # noqa: F401

    ids = torch.empty(len(scores), k, dtype=torch.int32, device=scores.device)
    torch.ops.trtllm.indexer_topk_prefill(scores, ks, ke, ids, k)
    return ids


@target("window_top_k", sizes={"R": _ROWS}, indices="absolute", **_CUDA)
def aiter(scores: Any, ks: Any, ke: Any, k: int) -> Any:
    from aiter import top_k_per_row_prefill

    ids = torch.empty(len(scores), k, dtype=torch.int32, device=scores.device)
    top_k_per_row_prefill(scores, ks, ke, ids, None, len(scores), *scores.stride(), k)
    return ids


ADAPTERS = [
    Adapter("bundled", bundled, "kernelfuzz.kernels.window_top_k", "run on an H200"),
    Adapter("vllm.prefill", vllm_prefill, "vllm._custom_ops", "run on an H200 at 0.35.0"),
    Adapter("vllm.decode", vllm_decode, "vllm._custom_ops", "run on an H200 at 0.35.0"),
    Adapter(
        "vllm.persistent", vllm_persistent, "vllm._custom_ops", "run on an H200 at 0.35.0", NVIDIA
    ),
    Adapter("flashinfer", flashinfer, "flashinfer.topk", "run on an H200 at 0.7.8", NVIDIA),
    Adapter(
        "sglang",
        sglang,
        "sglang.kernels.ops.attention.fast_topk",
        "run on an H200 at 1.0.1",
        NVIDIA,
    ),
    Adapter("trtllm", trtllm, "tensorrt_llm", "never run; 1.2.1 pins too old a torch", NVIDIA),
    Adapter("aiter", aiter, "aiter:top_k_per_row_prefill", AITER_SOURCE, AMD),
]
