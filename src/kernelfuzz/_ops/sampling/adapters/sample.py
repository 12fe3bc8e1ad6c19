"""Sampling: the bundled kernel, FlashInfer, vLLM and torch."""

from typing import Any

import torch

from kernelfuzz._ops.adapter import NVIDIA, Adapter
from kernelfuzz._ops.declare import target
from kernelfuzz._ops.sampling.adapters.top_k_top_p import BUNDLED

_BUNDLED: dict[str, Any] = {
    **BUNDLED,
    "options": ("temperature", "min_p", "row_seeds", "uniforms", "indices", "output_seeds"),
    "sizes": {"B": range(2**31)},
    "ranks": "logits",
    "noise_bits": 48,  # its float64 sums lose a few of the uniform's 53
}


@target("sample", **_BUNDLED)
def bundled(logits: Any, k: Any, p: Any, seed: int, **options: Any) -> Any:
    from kernelfuzz.kernels.sample import sample

    if "output_seeds" in options:
        options["row_seeds"] = options.pop("output_seeds")
    return sample(logits, k, p, seed, **options)


def _flashinfer_takes(logits: Any, k: Any, p: Any, seed: int, **options: Any) -> bool:
    # It keeps a token if the mass above it is less than p, so for p=0 it promises nothing.
    return len(logits) > 0 and (p is None or bool((p > 0).all()))


_FLASHINFER: dict[str, Any] = {
    "devices": ("cuda",),
    "layouts": ("huge_batch", "fenced"),
    "deterministic": True,
    "options": ("indices",),  # at 0.7.8 it looks k, p and min_p up by row; 0.6.18 mixes that up
}


@target("sample", accepts=_flashinfer_takes, **_FLASHINFER)
def flashinfer(logits: Any, k: Any, p: Any, seed: int, indices: Any = None) -> Any:
    from flashinfer import sampling

    rest = {"indices": indices, "seed": seed, "offset": 0}
    if k is None and p is None:
        return sampling.sampling_from_logits(logits, **rest)
    if k is None:
        return sampling.top_p_sampling_from_probs(logits.softmax(1), p, **rest)
    if p is None:
        return sampling.top_k_sampling_from_probs(logits.softmax(1), k, **rest)
    return sampling.top_k_top_p_sampling_from_logits(logits, k, p, **rest)


@target("sample", accepts=_flashinfer_takes, filter_order="joint", **_FLASHINFER)
def flashinfer_joint(logits: Any, k: Any, p: Any, seed: int, indices: Any = None) -> Any:
    from flashinfer.sampling import top_k_top_p_sampling_from_probs

    k, p = logits.shape[1] if k is None else k, 1.0 if p is None else p
    return top_k_top_p_sampling_from_probs(
        logits.softmax(1), k, p, indices, filter_apply_order="joint", seed=seed, offset=0
    )


@target("sample", accepts=_flashinfer_takes, **_FLASHINFER | {"options": ("min_p", "indices")})
def flashinfer_min_p(
    logits: Any, k: Any, p: Any, seed: int, min_p: Any = 0.0, indices: Any = None
) -> Any:
    from flashinfer.sampling import min_p_sampling_from_probs

    from kernelfuzz.kernels.top_k_top_p import top_k_top_p

    probs = top_k_top_p(logits, k, p).softmax(1)  # our mask, so that only the sampler is on trial
    return min_p_sampling_from_probs(probs, min_p, indices, seed=seed, offset=0)


@target("sample", deterministic=True)
def vllm_random(logits: Any, k: Any, p: Any, seed: int) -> Any:
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch, random_sample

    torch.manual_seed(seed)
    return random_sample(apply_top_k_top_p_pytorch(logits, k, p).softmax(1), {})


@target(
    "sample",
    options=("temperature", "row_seeds"),
    sizes={"B": range(1, 2**31)},
    deterministic=True,
    batch_invariant=True,
    layouts=("offset", "padded", "huge_stride", "huge_batch", "fenced"),
)
def vllm_gumbel(
    logits: Any, k: Any, p: Any, seed: int, temperature: Any = None, row_seeds: Any = None
) -> Any:
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch
    from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample

    if temperature is not None:
        logits.div_(temperature[:, None])
    rows = torch.arange(len(logits), device=logits.device)
    # Its noise follows from the seed and the position, so rows under one seed need positions.
    seeds, positions = (rows * 0 + seed, rows) if row_seeds is None else (row_seeds, rows * 0)
    masked, ones = apply_top_k_top_p_pytorch(logits, k, p), torch.ones_like(rows).float()
    return gumbel_sample(masked, rows.int(), ones, seeds, positions, False, False)


@target("sample", deterministic=True)
def multinomial(logits: Any, k: Any, p: Any, seed: int) -> Any:
    ranked, order = logits.sort(descending=True, stable=True)
    if k is not None:
        ranked[torch.arange(ranked.shape[1], device=k.device) >= k[:, None]] = -torch.inf
    if p is not None:
        above = ranked.double().softmax(1).cumsum(1)[:, :-1]
        ranked[:, 1:][(above >= p[:, None]) & (p[:, None] < 1)] = -torch.inf
    probs = torch.empty_like(ranked).scatter_(1, order, ranked.softmax(1))
    generator = torch.Generator(logits.device).manual_seed(seed)
    return torch.multinomial(probs, 1, generator=generator).flatten()


_BUNDLED_RUN = "run on an H100"
_FLASHINFER_RUN = "run on an H200 at 0.7.8; with indices, only checked against the source"
ADAPTERS = [
    Adapter("bundled", bundled, "kernelfuzz.kernels.sample", _BUNDLED_RUN),
    Adapter("bundled.invariant", bundled, "kernelfuzz.kernels.sample", "the same as bundled"),
    Adapter("flashinfer", flashinfer, "flashinfer.sampling", _FLASHINFER_RUN, NVIDIA),
    Adapter("flashinfer.joint", flashinfer_joint, "flashinfer.sampling", _FLASHINFER_RUN, NVIDIA),
    Adapter("flashinfer.min_p", flashinfer_min_p, "flashinfer.sampling", _FLASHINFER_RUN, NVIDIA),
    Adapter(
        "vllm.random",
        vllm_random,
        "vllm.v1.sample.ops.topk_topp_sampler:random_sample",
        "run on an H200 at 0.17.0; gone by 0.35.0",
    ),
    Adapter(
        "vllm.gumbel",
        vllm_gumbel,
        "vllm.v1.worker.gpu.sample.gumbel",
        "run on an H200 at 0.35.0; a whole vLLM runs it only on a GPU",
    ),
    Adapter("torch.multinomial", multinomial, "torch", "run on an H200 at 2.11.0"),
]
