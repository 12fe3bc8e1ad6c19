"""What these adapters' contracts share."""

from typing import Any

from kernelfuzz._core.layout import ALL_LAYOUTS

PACKED = ("huge_batch", "fenced")
ROW_STRIDES = (*PACKED, "offset", "padded", "huge_stride")
WHOLE_VECTORS = range(8, 2**20, 8)  # of 16 bytes
BUNDLED: dict[str, Any] = {
    "intermediates": "fp32",
    "sizes": {"T": range(2**31)},
    "layouts": ALL_LAYOUTS,
    "deterministic": True,
    "batch_invariant": True,
    "graph_capture": True,
}

ON_HOPPER = "run on an H100, at {}"
