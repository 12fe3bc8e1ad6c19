"""Rows in descending order."""

import numpy as np
import torch


def descending(rows: torch.Tensor) -> torch.Tensor:
    """The values of each row, largest first, as float64. The rows hold no NaN."""
    if rows.device.type == "cpu":  # numpy sorts many times faster there
        wide = rows if rows.dtype == torch.float64 else rows.float()
        return torch.from_numpy(-np.sort(-wide.numpy())).double()
    return rows.sort(descending=True).values.double()


def row_chunks(rows: int, width: int) -> list[slice]:
    """Pieces small enough that float64 working copies stay below the size of a large input."""
    step = max(2**23 // max(width, 1), 1)
    return [slice(start, start + step) for start in range(0, rows, step)]


def traits(row: torch.Tensor, boundary: float) -> set[str]:
    """What is special about a row whose cutoff is `boundary`. Findings are grouped by it."""
    row = row.double()
    finite = row[row.isfinite()]
    gaps = (finite - boundary).abs()
    peak, spread = (
        (float(finite.max()), float(finite.max() - finite.min())) if len(finite) else (0, 0)
    )
    present = {
        "ties": (row == boundary).sum() > 1,
        "close values": ((gaps > 0) & (gaps <= 1e-3 * max(abs(boundary), 1e-3))).any(),
        "-inf": row.isneginf().any(),
        "+inf": row.isposinf().any(),
        "large offset": abs(peak) >= 1e3,
        "underflow": 87 < spread < 9e3,  # where fp32's exp gives up
        "sentinel": spread >= 9e3,
    }
    return {name for name, found in present.items() if found}
