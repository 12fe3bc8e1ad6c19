"""MXFP4 GEMMs: the bundled kernel and aiter."""

from typing import Any

import torch

from kernelfuzz._ops.adapter import AITER_SOURCE, Adapter, Gpus
from kernelfuzz._ops.declare import target
from kernelfuzz._ops.gemm.adapters.w8a8_gemm import BUNDLED

_AITER: dict[str, Any] = {"out_dtypes": (torch.bfloat16, torch.float16), "devices": ("cuda",)}


@target("mxfp4_gemm", **BUNDLED)
def bundled(*args: Any, **options: Any) -> Any:
    from kernelfuzz.kernels.mxfp4_gemm import mxfp4_gemm

    return mxfp4_gemm(*args, **options)


@target("mxfp4_gemm", **_AITER)
def aiter(a: Any, b: Any, a_scale: Any, b_scale: Any, out_dtype: Any) -> Any:
    from aiter.ops.triton.gemm.basic.gemm_afp4wfp4 import gemm_afp4wfp4

    return gemm_afp4wfp4(a, b, a_scale, b_scale, out_dtype)


@target(
    "mxfp4_gemm",
    sizes={"N": range(32, 2**31, 32), "K/32": range(8, 2**26, 8)},
    layouts=(),
    **_AITER,
)
def aiter_preshuffled(a: Any, b: Any, a_scale: Any, b_scale: Any, out_dtype: Any) -> Any:
    from aiter.ops.shuffle import shuffle_scale, shuffle_weight
    from aiter.ops.triton.gemm.basic.gemm_afp4wfp4 import gemm_afp4wfp4_preshuffle

    def in_tiles(scales: Any) -> Any:
        return shuffle_scale(scales).view(torch.uint8).view(-1, 32 * scales.shape[1])

    weights = shuffle_weight(b, (16, 16)).view(len(b) // 16, -1)
    a_scale = in_tiles(a_scale) if len(a) >= 32 else a_scale
    return gemm_afp4wfp4_preshuffle(a, weights, a_scale, in_tiles(b_scale), out_dtype)


_MODULE = "aiter.ops.triton.gemm.basic.gemm_afp4wfp4"
_FP4 = Gpus("an AMD GPU with MXFP4 (gfx950 or gfx1250)", ("gfx950", "gfx1250"))
ADAPTERS = [
    Adapter("bundled", bundled, "kernelfuzz.kernels.mxfp4_gemm", "run on an H200"),
    Adapter("aiter", aiter, _MODULE, AITER_SOURCE, _FP4),
    Adapter("aiter.preshuffled", aiter_preshuffled, _MODULE, AITER_SOURCE, _FP4),
]
