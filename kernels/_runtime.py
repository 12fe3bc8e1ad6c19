"""Where the kernels run, and what they ask of their arguments.

On a machine without a GPU they run in Triton's interpreter, unless TRITON_INTERPRET says otherwise.
Whatever a launch has to change, `launching_on` changes, and only while it lasts.
"""

import functools
import os
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext

import torch
import triton

INTERPRETED: bool = triton.knobs.runtime.interpret or (
    "TRITON_INTERPRET" not in os.environ and not torch.cuda.is_available()
)
# Hopper's, which sizes grids and changes no result. The interpreter has just enough to split work.
SMS = 2 if INTERPRETED else 132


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
    fits = tensor.ndim == len(shape)
    for size, actual in zip(shape, tensor.shape, strict=False):
        fits &= size is None or size == actual
    if not fits:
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
        from kernelfuzz.kernels._interpreter import patched  # a GPU never needs Triton's insides

        return patched()
    if device.type != "cuda":
        raise ValueError(f"the tensors are on {device}: move them or set TRITON_INTERPRET=1")
    return (
        nullcontext() if device.index == torch.cuda.current_device() else torch.cuda.device(device)
    )


@functools.cache
def architecture(device: torch.device) -> str:
    """Such as sm90 or gfx942. The interpreter takes the paths of Hopper."""
    if INTERPRETED:
        return "sm90"
    with launching_on(device):
        target = triton.runtime.driver.active.get_current_target()
    return f"sm{target.arch}" if target.backend == "cuda" else str(target.arch)


def capability(device: torch.device) -> int:
    """NVIDIA's compute capability, such as 90; 0 for other GPUs."""
    name = architecture(device)
    return int(name[2:]) if name.startswith("sm") else 0


def suits_tma(tensor: torch.Tensor) -> bool:
    """Whether Hopper's copy engine can load tiles of it."""
    *outer, inner = (stride * tensor.itemsize for stride in tensor.stride())
    aligned = tensor.data_ptr() % 16 == 0 and all(size > 0 and size % 16 == 0 for size in outer)
    return aligned and inner == tensor.itemsize and capability(tensor.device) >= 90


# Triton's own two take microseconds on the host, which a small launch would notice.
def cdiv(count: int, unit: int) -> int:
    return -(-count // unit)


def power_of_2(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def require_windows(
    ks: torch.Tensor, ke: torch.Tensor, rows: int, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    require("ks", ks, (rows,), [torch.int32], device)
    require("ke", ke, (rows,), [torch.int32], device)
    return ks.contiguous(), ke.contiguous()


def require_sequences(
    starts: torch.Tensor, slots: torch.Tensor, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    require("slots", slots, (None,), [torch.int32], device)
    require("starts", starts, (len(slots) + 1,), [torch.int32], device)
    return starts.contiguous(), slots.contiguous()


def strided(tensor: torch.Tensor) -> tuple[torch.Tensor | int, ...]:
    """For a kernel that takes a tensor and its strides as one tuple."""
    return tensor, *tensor.stride()
