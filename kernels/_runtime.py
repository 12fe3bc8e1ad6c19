"""Where the kernels run, and what they ask of their arguments.

Importing this on a machine without a GPU switches Triton to its interpreter, unless
TRITON_INTERPRET says otherwise. Every kernel module imports it before its first `triton.jit`.
"""

import os
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext

import torch
import triton

if "TRITON_INTERPRET" not in os.environ and not torch.cuda.is_available():
    triton.knobs.runtime.interpret = True

INTERPRETED: bool = triton.knobs.runtime.interpret

if INTERPRETED:
    from kernelfuzz.kernels._interpreter import mend

    mend()


def require(
    name: str,
    tensor: torch.Tensor | None,
    shape: tuple[int | None, ...],
    dtypes: Collection[torch.dtype],
    device: torch.device,
) -> None:
    """Raise unless `tensor` is None or fits. None in `shape` stands for any size."""
    if tensor is None:
        return
    if tensor.ndim != len(shape) or any(
        size not in (None, actual) for size, actual in zip(shape, tensor.shape, strict=True)
    ):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but should have [{wanted}]")
    if tensor.dtype not in dtypes:
        raise ValueError(f"{name} is {tensor.dtype}, but should be {' or '.join(map(str, dtypes))}")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but should be on {device}")


def packed(vector: torch.Tensor | None) -> torch.Tensor | None:
    return None if vector is None else vector.contiguous()


def launching_on(device: torch.device) -> AbstractContextManager[object]:
    """Triton launches on the current GPU, wherever the tensors are."""
    if INTERPRETED:
        return nullcontext()
    if device.type != "cuda":
        raise ValueError(f"the tensors are on {device}: move them or set TRITON_INTERPRET=1")
    return torch.cuda.device(device)


def require_windows(
    ks: torch.Tensor, ke: torch.Tensor, rows: int, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    require("ks", ks, (rows,), [torch.int32], device)
    require("ke", ke, (rows,), [torch.int32], device)
    return ks.contiguous(), ke.contiguous()
