"""Masking: the bundled kernel, vLLM, FlashInfer and Hugging Face."""

from typing import Any

import torch

from kernelfuzz._core.layout import ALL_LAYOUTS
from kernelfuzz._ops.adapter import NVIDIA, Adapter
from kernelfuzz._ops.declare import target

BUNDLED: dict[str, Any] = {
    "top_k_ties": "all",
    "top_p_ties": "all",
    "nan_rows": True,
    "deterministic": True,
    "graph_capture": True,
    "batch_invariant": True,
    "layouts": ALL_LAYOUTS,
}


@target("top_k_top_p", **BUNDLED)
def bundled(logits: Any, k: Any, p: Any) -> Any:
    from kernelfuzz.kernels.top_k_top_p import top_k_top_p

    return top_k_top_p(logits, k, p)


# It aims at exactly k tokens but does not promise them, so it gets the default tie rules.
# Since 0.36.0 it does not compile for one token, and its caller sends that elsewhere.
@target("top_k_top_p", sizes={"V": range(2, 2**20)})
def vllm_triton(logits: Any, k: Any, p: Any) -> Any:
    from vllm.v1.sample.ops.topk_topp_triton import apply_top_k_top_p_triton

    return apply_top_k_top_p_triton(logits, k, p)


@target("top_k_top_p", top_k_ties="all", top_p_ties="fewest")
def vllm_pytorch(logits: Any, k: Any, p: Any) -> Any:
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

    return apply_top_k_top_p_pytorch(logits, k, p)


@target(
    "top_k_top_p",
    top_k_ties="all",
    ranks="probabilities",
    devices=("cuda",),
    layouts=("huge_batch", "fenced"),
)
def flashinfer(logits: Any, k: Any, p: Any) -> Any:
    from flashinfer.sampling import top_k_mask_logits, top_p_renorm_probs

    if k is not None and len(logits):
        logits = top_k_mask_logits(logits, k)
    if p is not None and len(logits):
        # It has no switch for p=1 and no promise for p=0, so those rows are settled here.
        kept = top_p_renorm_probs(logits.softmax(1), p) > 0
        kept = torch.where(p[:, None] == 0, logits == logits.amax(1, keepdim=True), kept)
        logits = logits.masked_fill(~kept & (p[:, None] < 1), -torch.inf)
    return logits


@target("top_k_top_p", top_k_ties="all", top_p_ties="fewest")
def transformers(logits: Any, k: Any, p: Any) -> Any:
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    # A warper has one setting, so the rows that share it go together.
    for settings, warper in ((k, TopKLogitsWarper), (p, TopPLogitsWarper)):
        for value in [] if settings is None else settings.unique().tolist():
            logits[settings == value] = warper(value)(None, logits[settings == value])
    return logits


ADAPTERS = [
    Adapter("bundled", bundled, "kernelfuzz.kernels.top_k_top_p", "run on an H200"),
    Adapter("bundled.invariant", bundled, "kernelfuzz.kernels.top_k_top_p", "the same as bundled"),
    Adapter(
        "vllm.triton",
        vllm_triton,
        "vllm.v1.sample.ops.topk_topp_triton",
        "run on an H200 at 0.17.0 and 0.35.0; a whole vLLM runs it only on a GPU",
    ),
    Adapter(
        "vllm.pytorch",
        vllm_pytorch,
        "vllm.v1.sample.ops.topk_topp_sampler",
        "run on an H200 at 0.35.0",
    ),
    Adapter("flashinfer", flashinfer, "flashinfer.sampling", "run on an H200 at 0.7.8", NVIDIA),
    Adapter(
        "transformers", transformers, "transformers:TopPLogitsWarper", "run on a CPU at 5.27.1"
    ),
]
