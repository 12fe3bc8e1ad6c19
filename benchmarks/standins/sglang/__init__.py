"""Stands in for SGLang's top-level package, so that `sglang.kernels` imports without the server.

Everything that chooses a kernel is SGLang's own code.
"""

from pathlib import Path

import torch
from standin import module, placeholders

__version__ = (Path(__file__).parent / "VERSION").read_text()


def _cuda_version() -> tuple[int, ...]:
    return tuple(map(int, (torch.version.cuda or "0.0").split(".")))


def _core_count(index: int = 0) -> int:
    return torch.cuda.get_device_properties(index).multi_processor_count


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
placeholders(
    "sglang.srt.utils",
    "sglang.srt.batch_invariant_ops",
    "sglang.kernels.ops.quantization.per_token_group_quant",
)
