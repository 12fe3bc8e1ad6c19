"""The experts of a mixture: the bundled kernel, vLLM, SGLang and FlashInfer."""

from typing import Any

import torch

from kernelfuzz._core.layout import ALL_LAYOUTS
from kernelfuzz._ops.adapter import HOPPER, NVIDIA, Adapter
from kernelfuzz._ops.declare import target
from kernelfuzz.oracles.moe_experts import FP8_OPTIONS

_OPTIONS = ("activation", "expert_map", "weight_on_input", *FP8_OPTIONS)
# The CUDA kernels around their products load 16 bytes at once.
_EIGHTS, _SIXTEENS = range(8, 2**31, 8), range(16, 2**31, 16)


@target(
    "moe_experts",
    options=_OPTIONS,
    blocks=((128, 128), (128, 128), (32, 64)),
    negative_ids=True,
    nan_experts=True,
    sizes={"T": range(2**31)},
    deterministic=True,
    graph_capture=True,
    layouts=ALL_LAYOUTS,
)
def bundled(*args: Any, **options: Any) -> Any:
    from kernelfuzz.kernels.moe_experts import moe_experts

    return moe_experts(*args, **options)


def _packed_routes(x: Any, w1: Any, w2: Any, weights: Any, ids: Any, **options: Any) -> bool:
    """A router gives them so."""
    return bool(weights.is_contiguous() and ids.is_contiguous())


@target(
    "moe_experts",
    accepts=_packed_routes,
    options=_OPTIONS,
    nan_experts=True,
    sizes={"D": _EIGHTS, "I": _EIGHTS, "G": range(1, 993)},
    devices=("cuda",),
    layouts=("padded", "huge_stride", "huge_batch", "fenced"),
)
def vllm(x: Any, w1: Any, w2: Any, weights: Any, ids: Any, **options: Any) -> Any:
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts_impl

    expert_map, block = options.get("expert_map"), options.get("block")
    return fused_experts_impl(
        *(x, w1, w2, weights, ids),
        activation=options.get("activation", "silu"),
        apply_router_weight_on_input=options.get("weight_on_input", False),
        use_fp8_w8a8=block is not None,
        global_num_experts=len(w1 if expert_map is None else expert_map),
        expert_map=expert_map,
        w1_scale=options.get("w1_scale"),
        w2_scale=options.get("w2_scale"),
        block_shape=block and list(block),
    )


@target(
    "moe_experts",
    options=("activation", "weight_on_input", *FP8_OPTIONS),
    negative_ids=True,
    nan_experts=True,
    sizes={"D": _SIXTEENS, "I": _SIXTEENS},
    devices=("cuda",),
    layouts=("huge_batch", "fenced"),
)
def sglang(x: Any, w1: Any, w2: Any, weights: Any, ids: Any, **options: Any) -> Any:
    from sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe import fused_experts_impl
    from sglang.srt.runtime_context import get_context, publish
    from sglang.srt.server_args import ServerArgs

    if not get_context().is_config_namespace_published("exec"):  # it reads a server's settings
        publish(ServerArgs(model_path="dummy"), role="scheduler")
    block = options.get("block")
    return fused_experts_impl(
        *(x, w1, w2, weights, ids),
        inplace=True,
        activation=options.get("activation", "silu"),
        apply_router_weight_on_input=options.get("weight_on_input", False),
        use_fp8_w8a8=block is not None,
        w1_scale=options.get("w1_scale"),
        w2_scale=options.get("w2_scale"),
        block_shape=block and list(block),
    )


def _fp8_only_in_bfloat16(x: Any, *args: Any, **options: Any) -> bool:
    return not options or x.dtype == torch.bfloat16


@target(
    "moe_experts",
    accepts=_fp8_only_in_bfloat16,
    options=FP8_OPTIONS,
    nan_experts=True,
    sizes={"D": range(128, 2**31, 128), "I": range(128, 2**31, 128)},
    devices=("cuda",),
    layouts=("fenced",),
)
def flashinfer(x: Any, w1: Any, w2: Any, weights: Any, ids: Any, **options: Any) -> Any:
    from flashinfer.fused_moe import cutlass_fused_moe

    def up_first(tensor: Any) -> Any:
        return tensor.view(torch.uint8).roll(tensor.shape[1] // 2, 1).view(tensor.dtype)

    scales = [up_first(options["w1_scale"]), options["w2_scale"]] if options else []
    out = torch.empty_like(x)
    cutlass_fused_moe(
        *(x, ids, weights, up_first(w1), w2, x.dtype, scales),
        output=out,
        use_deepseek_fp8_block_scale=bool(options),
        use_fused_finalize=False,  # that would add the experts by atomics in 16 bits
    )
    return out


_VLLM = "vllm.model_executor.layers.fused_moe.fused_moe"
_SGLANG = "sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe"
_FLASHINFER = "flashinfer.fused_moe:cutlass_fused_moe"
_OLDER_KERNELS = "run on an H100 at 0.5.23, over sglang-kernel 0.4.5"
_ONE_TACTIC = "run on an H100 at 0.7.8, with its default tactic and without DeepGEMM"
ADAPTERS = [
    Adapter("bundled", bundled, "kernelfuzz.kernels.moe_experts", "run on an H100"),
    Adapter("vllm", vllm, _VLLM, "run on an H100 at 0.35.0"),
    Adapter("sglang", sglang, _SGLANG, _OLDER_KERNELS, NVIDIA, ("sgl_kernel",)),
    Adapter("flashinfer", flashinfer, _FLASHINFER, _ONE_TACTIC, HOPPER),
]
