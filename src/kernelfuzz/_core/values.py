"""Tensors and cases in few words."""

import json
from typing import Any

import numpy as np
import torch

from kernelfuzz._core.case import Case, bits, dtype_name
from kernelfuzz._core.numbers import encode, shortest

_COLUMNS, _ROWS = 16, 6


def rows_repeat(tensor: torch.Tensor) -> bool:
    return len(tensor) > 3 and bool((bits(tensor) == bits(tensor)[0]).all())


def literal(tensor: torch.Tensor) -> str:
    """A Python expression for the values, given the names inf and nan. Repeats are written once."""
    if rows_repeat(tensor):
        return f"{literal(tensor[:1])} * {len(tensor)}"
    values = tensor.float() if tensor.is_floating_point() else tensor
    values = (
        torch.where(values.isnan(), torch.nan, values) if tensor.is_floating_point() else values
    )
    return json.dumps(encode(values.cpu())).replace('"', "")


def preview(tensor: torch.Tensor, focus: int | None = None) -> str:
    """One line. Of many rows it shows the first ones and the one in `focus`."""
    if tensor.ndim == 0:
        return str(tensor.item())
    if rows_repeat(tensor):
        return f"[{_item(tensor[0])}] × {len(tensor)}"
    limit = _COLUMNS if tensor.ndim == 1 else _ROWS if tensor[:1].numel() <= _COLUMNS else 2
    if tensor.ndim > 2 and len(tensor) > 1 and tensor.numel() > 4 * _COLUMNS:
        return f"[{preview(tensor[0])}, …]"
    if len(tensor) <= limit:
        return f"[{', '.join(map(_item, tensor))}]"
    head = limit // 2
    shown = [*map(_item, tensor[:head]), "…"]
    if focus is not None and head <= focus < len(tensor) - 1:
        shown += [f"at {focus}: {_item(tensor[focus])}", "…"]
    return f"[{', '.join([*shown, _item(tensor[-1])])}]"


def _item(tensor: torch.Tensor) -> str:
    if tensor.ndim:
        return preview(tensor)
    value = tensor.item()
    return f"{shortest(np.float32(value)):.9g}" if isinstance(value, float) else str(value)


def preview_output(output: Any, focus: int | None) -> str:
    if isinstance(output, tuple | list):
        return ", ".join(preview_output(part, focus) for part in output[:4])
    if isinstance(output, torch.Tensor) and not output.is_complex():
        return preview(output, focus)
    return f"{output!r:.200}"


def describe_args(case: Case, focus: int | None = None) -> dict[str, str]:
    lines = {}
    for name, value in case.args.items():
        if isinstance(value, torch.Tensor):
            changes = case.layouts[name].changes() if name in case.layouts else {}
            layout = "".join(f", {field}={setting}" for field, setting in changes.items())
            about = f"{dtype_name(value.dtype)} {'×'.join(map(str, value.shape))}{layout}"
            lines[name] = f"{preview(value, focus)}  ({about})"
        else:
            lines[name] = str(value)
    if case.after:
        lines["after"] = f"{len(case.after)} earlier call{'s' * (len(case.after) > 1)}"
    return lines
