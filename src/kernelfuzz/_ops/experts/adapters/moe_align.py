"""The grouping of tokens by expert: the bundled kernel, vLLM and SGLang."""

from typing import Any

from kernelfuzz._core.layout import ALL_LAYOUTS
from kernelfuzz._ops.adapter import NVIDIA, Adapter
from kernelfuzz._ops.declare import target

# Their CUDA kernels take packed ids, and scan the experts in one block of 1,024 threads.
_CUDA: dict[str, Any] = {"devices": ("cuda",), "layouts": ("offset", "fenced")}
_VLLM_SIZES = {"experts": range(1, 993)}
_SGLANG_SIZES = {"experts": range(1, 1023)}


@target(
    "moe_align",
    options=("expert_map",),
    negative_ids=True,
    sizes={"T": range(2**31)},
    graph_capture=True,
    layouts=ALL_LAYOUTS,
)
def bundled(*args: Any, **options: Any) -> Any:
    from kernelfuzz.kernels.moe_align import moe_align

    return moe_align(*args, **options)


@target("moe_align", options=("expert_map",), sizes=_VLLM_SIZES, **_CUDA)
def vllm(ids: Any, block: int, experts: int, expert_map: Any = None) -> Any:
    from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size

    return moe_align_block_size(ids, block, experts, expert_map)


@target("moe_align", options=("expert_map",), negative_ids=True, sizes=_VLLM_SIZES, **_CUDA)
def vllm_dropping(ids: Any, block: int, experts: int, expert_map: Any = None) -> Any:
    from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size

    return moe_align_block_size(ids, block, experts, expert_map, ignore_invalid_experts=True)


@target("moe_align", negative_ids=True, sizes=_SGLANG_SIZES, **_CUDA)
def sglang(ids: Any, block: int, experts: int) -> Any:
    from sglang.srt.layers.moe.moe_runner.triton_utils.moe_align_block_size import (
        moe_align_block_size,
    )

    return moe_align_block_size(ids, block, experts)


@target("moe_align", negative_ids=True, sizes=_SGLANG_SIZES, **_CUDA)
def sglang_dropping(ids: Any, block: int, experts: int) -> Any:
    from sglang.srt.layers.moe.moe_runner.triton_utils.moe_align_block_size import (
        moe_align_block_size,
    )

    return moe_align_block_size(ids, block, experts, ignore_invalid_expert=True)


@target(
    "moe_align",
    negative_ids=True,
    sizes={"T": range(1, 9), "k": range(1, 9), "experts": range(64, 1026)},
    layouts=("offset", "fenced"),
)
def sglang_triton(ids: Any, block: int, experts: int) -> Any:
    """Its own choice for up to 64 positions, with the buffers that it then makes."""
    from sglang.kernels.ops.moe.moe_align_small_numel import moe_align_small_numel

    places = (ids.numel() * block + 3) // 4 * 4
    outputs = tuple(ids.new_empty(size) for size in (places, -(-places // block), 1))
    moe_align_small_numel(ids, experts + 1, block, *outputs)
    return outputs


_VLLM = "vllm.model_executor.layers.fused_moe.moe_align_block_size"
_SGLANG = "sglang.srt.layers.moe.moe_runner.triton_utils.moe_align_block_size"
_SGLANG_TRITON = "sglang.kernels.ops.moe.moe_align_small_numel"
_OLDER_KERNELS = "run on an H100 at 0.5.23, over sglang-kernel 0.4.5"
ADAPTERS = [
    Adapter("bundled", bundled, "kernelfuzz.kernels.moe_align", "run on an H100"),
    Adapter("vllm", vllm, _VLLM, "run on an H100 at 0.35.0"),
    Adapter("vllm.dropping", vllm_dropping, _VLLM, "run on an H100 at 0.35.0"),
    Adapter("sglang", sglang, _SGLANG, _OLDER_KERNELS, NVIDIA, ("sgl_kernel",)),
    Adapter("sglang.dropping", sglang_dropping, _SGLANG, _OLDER_KERNELS, NVIDIA, ("sgl_kernel",)),
    Adapter("sglang.triton", sglang_triton, _SGLANG_TRITON, "run on an H100 at 0.5.23"),
]
