"""Tensors as text: whole for a script, or the elements that matter for a person."""

import json
from collections.abc import Sequence

import numpy as np
import torch

from kernelfuzz._core.case import bits
from kernelfuzz._core.numbers import encode, shortest

_COLUMNS, _ROWS = 16, 6
_EXCEPTIONS = 8  # that are listed, where all other elements are equal

# For each axis of a tensor, the positions that have to be shown.
Focus = Sequence[Sequence[int]]


def rows_repeat(tensor: torch.Tensor) -> bool:
    return tensor.ndim > 0 and len(tensor) > 3 and bool((bits(tensor) == bits(tensor)[0]).all())


def literal(tensor: torch.Tensor) -> str:
    """A Python expression for the values, given the names inf and nan. Repeats are written once."""
    if rows_repeat(tensor):
        return f"{literal(tensor[:1])} * {len(tensor)}"
    if tensor.is_floating_point():
        tensor = tensor if tensor.dtype == torch.float64 else tensor.float()
        tensor = torch.where(tensor.isnan(), torch.nan, tensor)
    values = encode(tensor.cpu())
    return repr(values) if tensor.dtype == torch.bool else json.dumps(values).replace('"', "")


def preview(tensor: torch.Tensor, focus: Focus = (), only_focus: bool = False) -> str:
    """One line. With `only_focus`, two tensors of one shape show the same positions."""
    if tensor.ndim == 0:
        return _number(tensor)
    wanted, inner = (focus[0] if focus else ()), focus[1:]

    def item(position: int) -> str:
        return preview(tensor[position], inner, only_focus)

    if tensor.ndim > 1 and rows_repeat(tensor):
        return f"[{item(0)}] × {len(tensor)}"
    room = _COLUMNS if tensor.ndim == 1 else _ROWS if tensor[:1].numel() <= _COLUMNS else 1
    room = max(room, 2 * (tensor.ndim == 2))
    if len(tensor) <= room:
        return f"[{', '.join(map(item, range(len(tensor))))}]"
    usual, unusual = _unusual(tensor)
    if tensor.ndim == 1 and len(unusual) <= _EXCEPTIONS and not only_focus:
        but = ", but " + ", ".join(f"at {at}: {item(at)}" for at in unusual) if unusual else ""
        return f"[{preview(usual)} × {len(tensor) - len(unusual)}{but}]"
    candidates = [*wanted, *([] if only_focus else _telling(tensor, unusual)), 0, len(tensor) - 1]
    shown = sorted(list(dict.fromkeys(at for at in candidates if 0 <= at < len(tensor)))[:room])
    parts = [
        item(at) if at == before + 1 else f"…, at {at}: {item(at)}"
        for before, at in zip([-1, *shown], shown, strict=False)
    ]
    return f"[{', '.join(parts + ['…'] * (shown[-1] < len(tensor) - 1))}]"


def _number(element: torch.Tensor) -> str:
    """In the fewest digits that tell it from its neighbours, and at most in those of fp32."""
    value = element.item()
    if not isinstance(value, float):
        return str(value)
    for digits in range(3, 6) if element.itemsize == 2 else ():
        if torch.tensor(short := float(f"{value:.{digits}g}")).to(element.dtype).item() == value:
            return f"{short:.9g}"
    return f"{shortest(np.float32(value)):.9g}"


def _unusual(tensor: torch.Tensor) -> tuple[torch.Tensor, list[int]]:
    """The commonest value, and the first positions that hold any other."""
    raw = bits(tensor).reshape(len(tensor), -1)
    if not raw.numel():
        return tensor, []
    usual = raw.flatten()[:: max(raw.numel() // 1000, 1)].cpu().mode().values.to(raw.device)
    others = (raw != usual).any(1).nonzero().flatten()[: _EXCEPTIONS + 1]
    return usual.view(tensor.dtype), others.tolist()


def _telling(tensor: torch.Tensor, unusual: list[int]) -> list[int]:
    if tensor.ndim > 1:
        return unusual[:3]
    values = tensor.double()
    best = values.nan_to_num(-torch.inf, -torch.inf, -torch.inf).topk(3).indices
    return [*best.tolist(), int(values.argmin()), *unusual[:3]]
