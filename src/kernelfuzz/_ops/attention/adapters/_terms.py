"""What the targets of the three attention operations have in common."""

from typing import Any

from kernelfuzz._core.layout import ALL_LAYOUTS

BUNDLED: dict[str, Any] = {
    "deterministic": True,
    "graph_capture": True,
    "layouts": ALL_LAYOUTS,
    "empty_rows": "zero",
    "nan_padding": True,
}

SOME = range(1, 2**31)  # no server launches on an empty batch
PACKED = ("huge_batch", "fenced")
# For a CUDA kernel, which loads 16 bytes at a time.
ALIGNED = (*PACKED, "heads_first", "shared")
# For a kernel that takes every stride but the last.
STRIDED = (*ALIGNED, "offset", "padded", "inner_padded", "huge_stride")

ON_VLLM = "run on an H100 at 0.35.0"
ON_SGLANG = "run on an H100 at 0.5.23"
ON_FLASHINFER = "run on an H100 at 0.7.8, with one setting in bf16"
