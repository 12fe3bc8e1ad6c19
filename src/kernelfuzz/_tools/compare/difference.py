"""Says how two right answers differ."""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from kernelfuzz._core.callbacks import by_name
from kernelfuzz._core.case import Args, bits, dtype_name
from kernelfuzz._core.operation import Operation
from kernelfuzz._core.outcome import Result

ORDER, UNSPECIFIED = "order", "unspecified elements"
ROUNDING = "rounding"


def by_checksums(leeway: str, results: list[Result]) -> str:
    """As much as can be told without the outputs."""
    same = len({result.canonical for result in results}) == 1
    return f"{ORDER} or {UNSPECIFIED}" if same else leeway


def difference(
    op: Operation, args: Args, one: tuple[Any, Any], other: tuple[Any, Any]
) -> tuple[str, int]:
    """Each answer is an output and its canonical form. Returns how they differ, and the ulps."""
    if len(tree_leaves(one)) != len(tree_leaves(other)):
        return op.verdict.leeway, 0
    raw, canonical = (
        list(zip(tree_leaves(a), tree_leaves(b), strict=True))
        for a, b in zip(one, other, strict=True)
    )
    if not all(isinstance(leaf, torch.Tensor) for pair in (*raw, *canonical) for leaf in pair):
        return op.verdict.leeway, 0
    if all(_same(a, b) for a, b in canonical):
        for a, b in raw:
            if _same(a, b) and a.dtype != b.dtype:
                return f"dtype: {dtype_name(a.dtype)} against {dtype_name(b.dtype)}", 0
        shuffled = all(_same(a.double().sort().values, b.double().sort().values) for a, b in raw)
        return ORDER if shuffled else f"{UNSPECIFIED}, or a convention", 0
    explain = op.verdict.difference
    if explain and (how := by_name(explain, args, one=one[1], other=other[1])):
        return how, 0
    floats = [(a, b) for a, b in canonical if a.is_floating_point() and a.dtype == b.dtype]
    most = max((ulps(a, b) for a, b in floats), default=0)
    if most:
        return ROUNDING, most
    signs = any(not _same(a, b) for a, b in floats)
    return "the sign of zero" if signs else op.verdict.leeway, 0


def _same(one: torch.Tensor, other: torch.Tensor) -> bool:
    if one.dtype == other.dtype:
        return torch.equal(bits(one), bits(other))
    return torch.equal(one.double(), other.double())


def ulps(one: torch.Tensor, other: torch.Tensor) -> int:
    """The most steps of their dtype that lie between two elements."""

    def place(tensor: torch.Tensor) -> torch.Tensor:
        magnitude = bits(tensor).long() & (2 ** (8 * tensor.itemsize - 1) - 1)
        return torch.where(tensor.double().signbit(), -magnitude, magnitude)

    comparable = ~(one.double().isnan() | other.double().isnan())
    return int(((place(one) - place(other)).abs() * comparable).max()) if one.numel() else 0
