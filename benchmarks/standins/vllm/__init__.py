"""Stands in for vLLM's top-level package, so that a few of its files import without the rest."""

import collections
import contextlib
import enum
import logging
import math
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
import triton.language as tl
from standin import module, placeholders
from triton.language.extra import libdevice

__version__ = (Path(__file__).parent / "VERSION").read_text()


# The real package registers its CUDA operators as it finds its platform.
for _library in Path(__file__).parent.glob("_*C_stable_libtorch.abi3.so"):
    if torch.cuda.is_available():
        torch.ops.load_library(_library)


def _compute_units(index: int | None = None) -> int:
    if not torch.cuda.is_available():
        return 132
    return torch.cuda.get_device_properties(index).multi_processor_count


_Capability = collections.namedtuple("_Capability", "major minor")


def _device_name() -> str:
    return torch.cuda.get_device_name().replace(" ", "_") if torch.cuda.is_available() else "none"


def _capability() -> tuple[int, int]:
    return torch.cuda.get_device_capability() if torch.cuda.is_available() else (9, 0)


def _logger(name: str) -> logging.Logger:
    logger = logging.getLogger(name)
    logger.debug_once = logger.info_once = logger.warning_once = lambda *_, **__: None
    return logger


class _CustomOp:
    @staticmethod
    def register(name: str):
        return lambda layer: layer


@triton.jit
def _no_draft_cache(row, mapping):
    return row


_platform = SimpleNamespace(
    device_type="cuda",
    import_kernels=lambda: None,
    is_cuda=torch.cuda.is_available,
    is_cuda_alike=torch.cuda.is_available,
    is_cpu=lambda: False,
    is_rocm=lambda: False,
    is_xpu=lambda: False,
    is_integrated_gpu=lambda index: False,
    fp8_dtype=lambda: torch.float8_e4m3fn,
    get_device_name=torch.cuda.get_device_name,
    is_arch_support_pdl=lambda: torch.cuda.is_available() and _capability() >= (9, 0),
    get_device_capability=lambda: _Capability(*_capability()),
    has_device_capability=lambda least: _capability() >= divmod(least, 10),
    is_device_capability_family=lambda family: _capability()[0] == family // 10,
)
module("vllm.envs", VLLM_TRITON_JIT_WARMUP_NUM_THREADS=1, VLLM_BATCH_INVARIANT=False)
module("vllm.logger", init_logger=_logger)
module("vllm.config.model", LogprobsMode=str, PROCESSED_LOGPROBS_MODES=())
module("vllm.platforms", current_platform=_platform, CpuArchEnum=None)
module("vllm.platforms.interface", DeviceCapability=object)
_ROCM = ("on_rdna", "on_gfx115x", "use_rocm_custom_paged_attention")
module("vllm.platforms.rocm", **dict.fromkeys(_ROCM, lambda *_: False))
module("vllm._aiter_ops", rocm_aiter_ops=None)
module(
    "vllm.triton_utils",
    tl=tl,
    tldevice=libdevice,
    triton=triton,
    HAS_TRITON=True,
    LOG2E=math.log2(math.e),
    LOGE2=math.log(2),
    use_tensor_descriptor=lambda *_: False,
    tensor_descriptor_compatible=lambda *_: False,
)
_LAYERS = "vllm.model_executor.layers"
placeholders(
    *(f"{_LAYERS}.quantization.utils.{name}_utils" for name in ("quant", "w8a8")),
    *(f"{_LAYERS}.rotary_embedding.{name}" for name in ("base", "yarn_scaling_rope")),
    *(f"vllm.model_executor.{name}" for name in ("parameter", "utils")),
    *(f"vllm.utils.{name}" for name in ("deep_gemm", "mem_utils", "nccl", "platform_utils")),
    "vllm.ir",
    "vllm.scalar_type",
    "vllm.utils.flashinfer",
)
module("vllm.utils.collection_utils", LazyDict=dict)
module("vllm.utils.torch_utils", direct_register_custom_op=lambda *_, **__: None)
module("vllm.model_executor.custom_op", CustomOp=_CustomOp)
module("vllm.triton_utils.allocation", set_triton_allocator=lambda *_: None)
module("vllm.utils.flashinfer", has_flashinfer=lambda: False)
module("vllm.utils.gpu_sync_debug", gpu_sync_allowed=contextlib.nullcontext)
module("vllm.utils.math_utils", next_power_of_2=triton.next_power_of_2, cdiv=triton.cdiv)
module("vllm.utils.platform_utils", num_compute_units=_compute_units)
_MODES = "NONE FP8_PER_TENSOR INT8_PER_TOKEN_HEAD FP8_PER_TOKEN_HEAD INT4_PER_TOKEN_HEAD"
module("vllm.v1.kv_cache_interface", KVQuantMode=enum.IntEnum("KVQuantMode", _MODES, start=0))
module("vllm.v1.kv_cache_interface", is_quantized_kv_cache=lambda kind: kind.startswith("fp8"))
module(
    "vllm.model_executor.layers.quantization.utils.quant_utils",
    FP8_DTYPE=torch.float8_e4m3fn,
    get_fp8_min_max=lambda: (-448.0, 448.0),
)
module("vllm.v1.attention.backends.utils", NULL_BLOCK_ID=0, PAD_SLOT_ID=-1)
module("vllm.third_party.flash_linear_attention.ops")
module(
    "vllm.utils.torch_utils",
    async_tensor_h2d=lambda data, device, dtype=None: torch.as_tensor(data).to(device, dtype),
)
module("vllm.v1.worker.gpu.spec_decode.draft_logits", draft_logits_row=_no_draft_cache)
module("vllm.envs", VLLM_TUNED_CONFIG_FOLDER=None, VLLM_ROCM_FP8_MFMA_PAGE_ATTN=False)
module("vllm.utils.math_utils", round_up=lambda count, unit: count + -count % unit)
module("vllm.utils.mem_utils", get_max_shared_memory_bytes=lambda: 227 * 1024)  # as on Hopper
module("vllm.utils.platform_utils", get_device_name_as_file_name=_device_name)
