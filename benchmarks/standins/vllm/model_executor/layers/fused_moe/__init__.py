"""Stands in for what `fused_moe.py` takes from its package, for 16 bits and for FP8 in blocks."""

from types import SimpleNamespace

from standin import module, placeholders
from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8


def get_config() -> None:
    """There is no override of the tuned configurations."""


def _quantised(A, block_shape, **_):
    if block_shape is None:
        return A, None
    return per_token_group_quant_fp8(A, block_shape[1], use_ue8m0=False)


placeholders(*(f"{__name__}.{name}" for name in ("config", "utils")))
module(
    f"{__name__}.config",
    _get_config_dtype_str=lambda use_fp8_w8a8, **_: "fp8_w8a8" if use_fp8_w8a8 else None,
)
module(
    f"{__name__}.modular_kernel",
    FusedMoEExpertsModular=SimpleNamespace(adjust_N_for_activation=lambda n, _: n // 2),
)
module(
    f"{__name__}.utils",
    moe_kernel_quantize_input=_quantised,
    enable_swap_ab=lambda rows, columns: rows < 64 <= columns,  # as on Hopper
    resolve_moe_use_td=lambda: False,
    warn_if_moe_use_td_ineffective=lambda *_, **__: None,
)
