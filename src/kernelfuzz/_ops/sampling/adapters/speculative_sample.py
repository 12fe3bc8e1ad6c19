"""Chain rejection sampling: the bundled kernel and FlashInfer."""

from typing import Any

from kernelfuzz._core.layout import ALL_LAYOUTS
from kernelfuzz._ops.adapter import NVIDIA, Adapter
from kernelfuzz._ops.declare import target


@target(
    "speculative_sample",
    deterministic=True,
    graph_capture=True,
    noise_bits=48,
    layouts=ALL_LAYOUTS,
)
def bundled(draft_probs: Any, draft_ids: Any, target_probs: Any, seed: int) -> Any:
    from kernelfuzz.kernels.speculative_sample import speculative_sample

    return speculative_sample(draft_probs, draft_ids, target_probs, seed)


@target(
    "speculative_sample",
    sizes={"B": range(1, 2**31)},
    devices=("cuda",),
    layouts=("fenced",),
    deterministic=True,
)
def flashinfer(draft_probs: Any, draft_ids: Any, target_probs: Any, seed: int) -> Any:
    from flashinfer.sampling import chain_speculative_sampling

    return chain_speculative_sampling(draft_probs, draft_ids, target_probs, seed=seed, offset=0)[0]


ADAPTERS = [
    Adapter("bundled", bundled, "kernelfuzz.kernels.speculative_sample", "run on an H200"),
    Adapter("flashinfer", flashinfer, "flashinfer.sampling", "run on an H200 at 0.7.8", NVIDIA),
]
