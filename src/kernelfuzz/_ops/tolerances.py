"""The range that each kind of tolerance gives an element."""

from collections.abc import Mapping
from typing import Any

import torch

from kernelfuzz._core.bounds.derive import Bound
from kernelfuzz._core.case import wide
from kernelfuzz._core.ranges import ends, specified
from kernelfuzz._core.verdict import Range


def numeric_bound(tolerance: Mapping[str, float], value: torch.Tensor, dtype: torch.dtype) -> Any:
    size = wide(value).abs()
    if "ulps" not in tolerance:
        return tolerance.get("atol", 0) + tolerance.get("rtol", 0) * size * dtype.is_floating_point
    if not dtype.is_floating_point:
        return 0
    limits = torch.finfo(dtype)
    return (
        tolerance["ulps"]
        * limits.eps
        * size.clamp(min=limits.smallest_normal).log2().floor().exp2()
    )


def around(
    name: str, value: torch.Tensor, dtype: torch.dtype, bound: Any, where: torch.Tensor | None
) -> Range:
    bound = torch.as_tensor(bound, dtype=torch.float64, device=value.device)
    bound = bound.expand(value.shape).nan_to_num(0, posinf=torch.inf)
    if not value.is_floating_point() and not bound.any():
        return Range(name, value)  # float64 would round large integers
    # No output can do better than to be the nearest value of its dtype.
    exact, nearest = value.double(), value.to(dtype).double()
    low, high = torch.fmin(exact - bound, nearest), torch.fmax(exact + bound, nearest)
    return Range(name, low, high, where=where, expected=exact)


def from_bound(name: str, bound: Bound, dtype: torch.dtype) -> Range:
    low, high = bound.low, bound.high
    if dtype != bound.dtype:  # the reference left its last rounding to the kernel
        low, high = (
            torch.fmin(low, low.to(dtype).double()),
            torch.fmax(high, high.to(dtype).double()),
        )
    return Range(
        name,
        low,
        high,
        where=~bound.unjudged,
        expected=torch.where(bound.unjudged, 0, bound.value)
        if bound.value.dtype != torch.bool
        else bound.value,
    )


def either(one: Range, other: Range) -> Range:
    (low, high), (other_low, other_high) = (ends(right, one.low) for right in (one, other))
    where = specified(one, one.low) & specified(other, one.low)
    low, high = torch.fmin(low, other_low), torch.fmax(high, other_high)
    return Range(one.output, low, high, where=where, expected=one.expected)
