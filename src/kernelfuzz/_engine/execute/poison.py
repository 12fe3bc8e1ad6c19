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

# What else `torch.empty` may hold. The first is far below 0 as a float.
OTHER_BYTES = (0xFE, 0)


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
    has no wrong value, so it is true in some cases and false in the others. `byte` takes the
    place of either poison.
    """

    _ALLOCATORS = (
        torch.empty,
        torch.empty_like,
        torch.empty_permuted,
        torch.empty_strided,
        torch.Tensor.new_empty,
        torch.Tensor.new_empty_strided,
    )

    def __init__(self, high: bool = False, byte: int | None = None) -> None:
        super().__init__()
        self._high, self._byte = high, byte
        self.filled: dict[int, tuple[int, int]] = {}  # by address: the size and bits of an element

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        allocates = func in self._ALLOCATORS and not torch.compiler.is_compiling()
        if allocates and result.layout == torch.strided and not result.is_quantized:
            parts = torch.view_as_real(result.detach()) if result.is_complex() else result.detach()
            bits(parts).fill_(fill := self._bits(parts.dtype))
            if type(parts) is torch.Tensor and parts.is_cpu and parts.numel():
                self.filled[parts.data_ptr()] = parts.itemsize, fill
        return result

    def _bits(self, dtype: torch.dtype) -> int:
        if dtype == torch.bool:
            return int(not self._high if self._byte is None else self._byte > 0)
        if self._byte is not None:
            return int.from_bytes(bytes([self._byte]) * dtype.itemsize, signed=dtype.itemsize > 1)
        if not self._high:
            with contextlib.suppress(TypeError, RuntimeError):  # raw bits have no values
                return poison("nan", dtype)
        return int.from_bytes(b"\x7f" * dtype.itemsize)
