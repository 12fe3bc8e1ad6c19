"""Stands in for SGLang's top-level package, so that its Triton router imports without the rest."""

from pathlib import Path
from types import SimpleNamespace

from standin import module

__version__ = (Path(__file__).parent / "VERSION").read_text()

_off = SimpleNamespace(get=lambda: False)
module("sglang.kernels.jit.utils", is_arch_support_pdl=lambda: False, get_jit_cuda_arch=None)
module("sglang.kernels.kernel_api_logging", debug_kernel_api=lambda function: function)
module("sglang.kernels.ops.moe.moe_route_radix", covered=lambda *_: False)
module("sglang.srt.environ", envs=SimpleNamespace(SGLANG_OPT_SM120_MTP_ROUTER_TOP22=_off))
