"""The values that surround a tensor, and that fill whatever a target leaves unwritten."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from kernelfuzz._core.case import bits, integer_limits
from kernelfuzz._core.layout import Fill


@functools.cache
def poison(fill: Fill, dtype: torch.dtype) -> int:
    """The bits that a fill has in `dtype`."""
    if fill == "zero":
        return 0
    if dtype == torch.float4_e2m1fn_x2:  # it has no NaN, and torch cannot convert to it
        return 0xFF if fill == "low" else 0x77
    if dtype.is_floating_point:
        limits = torch.finfo(dtype)
        values = {"nan": math.nan, "high": limits.max, "low": limits.min}
    else:  # 255 is NaN in FP8 and e8m0 alike; -1 would pass for padding
        top = integer_limits(dtype)[1]
        values = {"nan": top, "high": max(top // 2 - 1, 0), "low": 1}
    return int(bits(torch.tensor([values[fill]], dtype=dtype)))


class DirtyAllocations(TorchFunctionMode):
    """Poisons whatever `torch.empty` and its kin return, so that an unwritten output shows.

    NaN loses every comparison, so `high` gives bytes that win one, as an integer or as fp32. A bool
    has no wrong value, so it is true in some cases and false in the others.
    """

    _ALLOCATORS = (
        torch.empty,
        torch.empty_like,
        torch.empty_permuted,
        torch.empty_strided,
        torch.Tensor.new_empty,
        torch.Tensor.new_empty_strided,
    )

    def __init__(self, high: bool = False) -> None:
        super().__init__()
        self._high = high

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        allocates = func in self._ALLOCATORS and not torch.compiler.is_compiling()
        if allocates and result.layout == torch.strided and not result.is_quantized:
            parts = torch.view_as_real(result.detach()) if result.is_complex() else result.detach()
            bits(parts).fill_(self._bits(parts.dtype))
        return result

    def _bits(self, dtype: torch.dtype) -> int:
        if dtype == torch.bool:
            return int(not self._high)
        if not self._high:
            with contextlib.suppress(TypeError, RuntimeError):  # raw bits have no values
                return poison("nan", dtype)
        return int.from_bytes(b"\x7f" * dtype.itemsize)
