"""Chain rejection sampling: the bundled kernel, FlashInfer, SGLang and vLLM."""

from typing import Any

import torch

from kernelfuzz._core.layout import ALL_LAYOUTS
from kernelfuzz._ops.adapter import NVIDIA, Adapter
from kernelfuzz._ops.declare import target


@target(
    "speculative_sample",
    deterministic=True,
    graph_capture=True,
    noise_bits=48,
    layouts=ALL_LAYOUTS,
    options=("uniforms",),
    negative_ids=True,
    nan_rows=True,
)
def bundled(draft_probs: Any, draft_ids: Any, target_probs: Any, seed: int, **options: Any) -> Any:
    from kernelfuzz.kernels.speculative_sample import speculative_sample

    # Both variants get their turn. A graph cannot look at the ids, and may be replayed on any.
    capturing = draft_ids.is_cuda and torch.cuda.is_current_stream_capturing()
    padded = capturing or bool((draft_ids < 0).any())
    return speculative_sample(draft_probs, draft_ids, target_probs, seed, padded=padded, **options)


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


@target(
    "speculative_sample",
    sizes={"B": range(1, 2**31)},
    layouts=("fenced",),
    options=("uniforms",),
    nan_rows=True,
    deterministic=True,
)
def sglang(
    draft_probs: Any, draft_ids: Any, target_probs: Any, seed: int, uniforms: Any = None
) -> Any:
    from sglang.kernels.ops.speculative.reject_sampling import chain_speculative_sampling_triton

    (batch, slots, _), device = target_probs.shape, target_probs.device
    if uniforms is None:
        generator = torch.Generator(device).manual_seed(seed)
        coins = torch.rand(batch, slots, generator=generator, device=device)
    else:
        coins = ((uniforms * 2**24).floor() / 2**24).float()  # as torch.rand would give them
    # A chain starts with the last token that was verified, and has a slot of `out` for each node.
    candidates = torch.nn.functional.pad(draft_ids, (1, 0)).long()
    nodes = torch.arange(batch * slots, device=device).view(batch, slots)
    out, accepted = (torch.full_like(nodes, -1, dtype=torch.int32) for _ in range(2))
    counts = torch.empty(batch, dtype=torch.int32, device=device)
    chain_speculative_sampling_triton(
        *(out, accepted, counts, candidates, nodes, None, None),
        *(coins, coins[:, -1].contiguous(), target_probs, draft_probs, 1.0, 1.0, True),
    )
    return out


@target(
    "speculative_sample",
    sizes={"B": range(1, 2**31)},
    layouts=("fenced",),
    negative_ids=True,
    nan_rows=True,
    deterministic=True,
)
def vllm(draft_probs: Any, draft_ids: Any, target_probs: Any, seed: int) -> Any:
    from types import SimpleNamespace

    from vllm.v1.worker.gpu.spec_decode.rejection_sampler_utils import rejection_sample

    (batch, slots, _), device = target_probs.shape, target_probs.device
    # Each request has a logit row for its last verified token, and one for each draft token.
    places = torch.arange(batch * slots, device=device)
    bounds = torch.arange(batch + 1, dtype=torch.int32, device=device)
    requests, steps = (places // slots).int(), (places % slots).int()
    sampled, counts = rejection_sample(
        target_probs.log().flatten(0, 1),
        SimpleNamespace(values=draft_probs.log(), row_mapping=None),
        torch.nn.functional.pad(draft_ids, (1, 0)).flatten(),
        bounds * slots,
        places,  # as positions. Its noise follows from those and the seed, so they have to differ
        *(bounds[:-1], requests, steps),
        torch.ones(batch, device=device),
        torch.full((batch,), seed, device=device),
        slots - 1,
    )
    return sampled.masked_fill(steps[:slots] >= counts[:, None], -1)


_BUNDLED_RUN = "run on an H100"
_SGLANG = "sglang.kernels.ops.speculative.reject_sampling"
_VLLM = "vllm.v1.worker.gpu.spec_decode.rejection_sampler_utils"
ADAPTERS = [
    Adapter("bundled", bundled, "kernelfuzz.kernels.speculative_sample", _BUNDLED_RUN),
    Adapter("flashinfer", flashinfer, "flashinfer.sampling", "run on an H200 at 0.7.8", NVIDIA),
    Adapter("sglang", sglang, _SGLANG, "run in the interpreter at 0.5.23"),
    Adapter("vllm", vllm, _VLLM, "run in the interpreter at 0.35.0"),
]
