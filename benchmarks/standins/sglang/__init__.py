"""Stands in for SGLang's top-level package, so that `sglang.kernels` imports without the server.

Everything that chooses a kernel is SGLang's own code.
"""

from pathlib import Path
from types import SimpleNamespace

import torch
from standin import module, placeholders

__version__ = (Path(__file__).parent / "VERSION").read_text()


def _cuda_version() -> tuple[int, ...]:
    return tuple(map(int, (torch.version.cuda or "0.0").split(".")))


def _core_count(index: int = 0) -> int:
    if not torch.cuda.is_available():
        return 132
    return torch.cuda.get_device_properties(index).multi_processor_count


def _device_name() -> str:
    return torch.cuda.get_device_name() if torch.cuda.is_available() else "none"


def _is_hopper() -> bool:
    return torch.cuda.is_available() and torch.cuda.get_device_capability()[0] == 9


module("sglang.utils", is_in_ci=lambda: False)
for _name in ("sglang.srt.utils.common", "sglang.srt.utils.device"):
    module(_name, is_cuda=torch.cuda.is_available, get_cuda_version=_cuda_version)
module("sglang.srt.utils.common", torch_release=tuple(map(int, torch.__version__.split(".")[:2])))
module(
    "sglang.srt.utils",
    is_cuda=torch.cuda.is_available,
    get_device_core_count=_core_count,
    **dict.fromkeys(("is_hip", "is_gfx95_supported", "is_gfx1250_supported"), lambda: False),
)
module("sglang.srt.utils", **dict.fromkeys(("is_cpu", "cpu_has_amx_support"), lambda: False))
module("sglang.srt.layers.moe.utils", get_moe_padding_size=lambda aiter: 0)
placeholders("sglang.srt.utils")
# The GEMMs take their Triton paths, as on Hopper without DeepGEMM.
placeholders("sglang.srt.utils.common")
module("sglang.srt.layers.deep_gemm_wrapper.configurer", ENABLE_JIT_DEEPGEMM=False)
module("sglang.srt.runtime_context", get_platform=lambda: SimpleNamespace(is_sm90=True))
module("sglang.srt.utils.custom_op", register_custom_op=lambda *_, **__: lambda function: function)
module(
    "sglang.srt.utils",
    is_npu=lambda: False,
    get_device_name=_device_name,
    log_info_on_rank0=lambda *_: None,
)
module(
    "sglang.srt.utils.common",
    get_bool_env_var=lambda name, default="0": default == "1",
    get_device_core_count=_core_count,
)

# The experts, with a server's default settings, on one GPU.
_SETTINGS = SimpleNamespace(
    moe=SimpleNamespace(enable_fused_moe_sum_all_reduce=False),
    deterministic=SimpleNamespace(enable_deterministic_inference=False),
)
placeholders(
    "sglang.srt.distributed.device_communicators.pynccl_allocator",
    "sglang.srt.layers.dp_attention",
    "sglang.srt.layers.moe.moe_runner",
    "sglang.srt.layers.moe.utils",
    "sglang.srt.runtime_context",
    "sglang.srt.server_args",
)
module(
    "sglang.srt.runtime_context",
    get_exec=lambda: _SETTINGS,
    get_context=lambda: SimpleNamespace(is_config_namespace_published=lambda name: True),
)
module("sglang.srt.utils.patch_torch", register_fake_if_exists=lambda name: lambda fake: fake)
module(
    "sglang.srt.utils",
    ceil_align=lambda size, unit: -(-size // unit) * unit,
    get_bool_env_var=lambda name, default="0": default == "1",
    is_sm90_supported=_is_hopper,
    **dict.fromkeys(("is_musa", "is_xpu"), lambda: False),
)

# The Triton backend, for its choice of a window's keys. On a GPU it also imports `sgl_kernel`.
placeholders(
    *(f"sglang.srt.configs.{name}" for name in ("hybrid_arch", "model_config")),
    *(f"sglang.srt.layers.{name}" for name in ("dcp", "radix_attention")),
    *(f"sglang.srt.layers.attention.{name}" for name in ("base_attn_backend", "verify_mask")),
    *(f"sglang.srt.mem_cache.{name}memory_pool" for name in ("", "swa_", "base_swa_")),
    *(f"sglang.srt.model_executor.{name}" for name in ("cuda_graph_config", "forward_batch_info")),
    *(f"sglang.srt.speculative.{name}_utils" for name in ("eagle", "spec")),
    "sglang.srt.mem_cache.kv_loc_plan",
)
