"""Tuned-table lookups: the bundled one, aiter's, and vLLM's functions over aiter's.

Upstream lookups answer for the GPU that they run on. To ask about any other, these adapters replace
the functions that name it, and empty the caches when it changes, and only then.
"""

import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kernelfuzz._ops.adapter import Adapter
from kernelfuzz._ops.declare import target
from kernelfuzz.kernels._table_files import BUNDLED


def _in_aiter(folder: str) -> Path:
    spec = importlib.util.find_spec("aiter")
    return Path(spec.origin if spec and spec.origin else "aiter/__init__.py").parent / folder


_CSV, _JSON = _in_aiter("configs"), _in_aiter("ops/triton/configs")


@target("tuned_lookup", tables=BUNDLED, options=("table",))
def bundled(*question: Any, table: str | None = None) -> Any:
    import pathlib
    import tempfile

    from kernelfuzz.kernels.tuned_lookup import read_tables, tuned_lookup

    if table is None:
        return tuned_lookup(*question)
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "table.csv")
        path.write_text(table, encoding="utf-8")
        return tuned_lookup(*question, tables=read_tables(path))


@target("tuned_lookup", tables=_CSV, family="a8w8_bpreshuffle_tuned_gemm")
def aiter_csv(arch: str, cu_num: int, dtype: Any, m: int, n: int, k: int) -> Any:
    from aiter.ops import gemm_op_a8w8 as ops

    if (ops.get_gfx(), ops.get_cu_num()) != (arch, cu_num):
        ops.get_gfx, ops.get_cu_num = lambda: arch, lambda: cu_num
        ops.get_GEMM_config_with_quant_type.cache_clear()
    return ops.get_GEMM_config_with_quant_type(m, n, k, dtype)


@target("tuned_lookup", tables=_JSON, family="GEMM-A8W8")
def aiter_triton(arch: str, cu_num: int, dtype: Any, m: int, n: int, k: int) -> Any:
    from aiter.ops.triton.utils import gemm_config_utils as utils

    if utils.arch_info.get_arch() != arch:
        utils.arch_info.get_arch = lambda: arch
        utils._get_gemm_config_cached.cache_clear()
    try:
        return utils.get_gemm_config("GEMM-A8W8", m, n, k)
    except AssertionError:  # it has no table for this architecture
        return None


@target("tuned_lookup", tables=_CSV, family="a8w8_tuned_gemm", ignores_m=True)
def vllm_w8a8(arch: str, cu_num: int, dtype: Any, m: int, n: int, k: int) -> Any:
    from aiter.ops import gemm_op_a8w8 as ops
    from vllm._aiter_ops import rocm_aiter_ops

    is_tuned = rocm_aiter_ops.is_per_token_w8a8_gemm_tuned
    if (ops.get_gfx(), ops.get_cu_num()) != (arch, cu_num):
        ops.get_gfx, ops.get_cu_num = lambda: arch, lambda: cu_num
        ops.get_GEMM_config_with_quant_type.cache_clear()
        is_tuned.cache_clear()
    return is_tuned(n, k, dtype)


@target("tuned_lookup", tables=_JSON, family="GEMM-A8W8_BLOCKSCALE", ignores_m=True)
def vllm_blockscale(arch: str, cu_num: int, dtype: Any, m: int, n: int, k: int) -> Any:
    from aiter.ops.triton.utils import gemm_config_utils as utils
    from vllm import _aiter_ops

    _aiter_ops.current_platform.is_rocm = lambda: True  # or it calls every shape untuned
    is_tuned = _aiter_ops.rocm_aiter_ops.is_triton_gemm_w8a8_tuned
    if utils.arch_info.get_arch() != arch:
        utils.arch_info.get_arch = lambda: arch
        utils._get_gemm_config_cached.cache_clear()
        is_tuned.cache_clear()
    return is_tuned(n, k)


@target(
    "tuned_lookup", tables=_JSON, family="GEMM-AFP4WFP4_PRESHUFFLED", ignores_m=True, k_unit="bytes"
)
def vllm_mxfp4(arch: str, cu_num: int, dtype: Any, m: int, n: int, k: int) -> Any:
    from aiter.ops.triton.utils import gemm_config_utils as utils
    from vllm import _aiter_ops

    _aiter_ops.current_platform.is_rocm = lambda: True  # or it calls every shape untuned
    is_tuned = _aiter_ops.rocm_aiter_ops.is_triton_gemm_afp4wfp4_presh_ws_tuned
    if utils.arch_info.get_arch() != arch:
        utils.arch_info.get_arch = lambda: arch
        utils._get_gemm_config_cached.cache_clear()
        is_tuned.cache_clear()
    return is_tuned(n, k)


_STOOD_IN = "run on a CPU at aiter e4048607{}, with stand-ins for the rest of each library"
_WHOLE = "called on a CPU at aiter e4048607{}, with only Triton's driver stood in for"
_VLLM = " and vLLM 0.35.0"


def _of_vllm(name: str, function: Callable[..., Any], verified: str) -> Adapter:
    return Adapter(name, function, "vllm._aiter_ops", verified.format(_VLLM), beside=("aiter",))


ADAPTERS = [
    Adapter("bundled", bundled, "kernelfuzz.kernels.tuned_lookup", "run on a CPU; it uses no GPU"),
    Adapter("aiter.csv", aiter_csv, "aiter.ops.gemm_op_a8w8", _STOOD_IN.format("")),
    Adapter(
        "aiter.triton", aiter_triton, "aiter.ops.triton.utils.gemm_config_utils", _WHOLE.format("")
    ),
    _of_vllm("vllm.w8a8", vllm_w8a8, _STOOD_IN),
    _of_vllm("vllm.blockscale", vllm_blockscale, _WHOLE),
    _of_vllm("vllm.mxfp4", vllm_mxfp4, _WHOLE),
]
