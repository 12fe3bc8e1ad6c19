"""Memory with unmapped pages around it, and between rows that lie gigabytes apart."""

import ctypes
import mmap
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch

from kernelfuzz._core.errors import Skip

_MAP_NORESERVE = 0x4000
_PROT_NONE = 0
_GPU_PAGE = 2 * 2**20
_SPARE_PAGES = 256


@dataclass(frozen=True, eq=False)
class _Mapping:
    key: tuple[int, tuple[range, ...]]
    memory: torch.Tensor
    unmap: ExitStack


_spares: list[_Mapping] = []


def page_size(device: torch.device) -> int:
    return _GPU_PAGE if device.type == "cuda" else mmap.PAGESIZE


def fenced_bytes(
    size: int, used: Iterable[range], device: torch.device, cleanup: ExitStack
) -> torch.Tensor:
    """`size` bytes (whole pages) between two guard pages. Only the `used` ranges take memory."""
    return _on_gpu(size, used, device, cleanup) if device.type == "cuda" else _on_cpu(size)


def _on_cpu(size: int) -> torch.Tensor:
    page = mmap.PAGESIZE
    try:
        memory = mmap.mmap(-1, size + 2 * page, mmap.MAP_PRIVATE | _MAP_NORESERVE)
    except OSError as error:
        raise Skip("too little address space") from error
    tensor = torch.frombuffer(memory, dtype=torch.uint8, offset=page, count=size)
    for guard in (tensor.data_ptr() - page, tensor.data_ptr() + size):
        if ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard), ctypes.c_size_t(page), _PROT_NONE):
            raise Skip("guard pages were refused")
    return tensor


def _on_gpu(
    size: int, used: Iterable[range], device: torch.device, cleanup: ExitStack
) -> torch.Tensor:
    """Mapping takes milliseconds and the next call mostly wants the same, so a few are kept."""
    key = (size, tuple(_page_runs(used)))
    mapping = next((spare for spare in _spares if spare.key == key), None)
    if mapping:
        _spares.remove(mapping)
    else:
        with ExitStack() as unmap:
            mapping = _Mapping(key, _map(*key, device, unmap), unmap.pop_all())
    cleanup.callback(_keep, mapping)
    return mapping.memory


def _keep(mapping: _Mapping) -> None:
    _spares.append(mapping)
    while _spares and sum(len(run) for spare in _spares for run in spare.key[1]) > _SPARE_PAGES:
        _spares.pop(0).unmap.close()


def _map(
    size: int, runs: Iterable[range], device: torch.device, cleanup: ExitStack
) -> torch.Tensor:
    if torch.version.hip:  # cuda-bindings may be installed all the same, and would raise
        raise Skip("guard pages and huge strides need an NVIDIA GPU")
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise Skip("guard pages and huge strides need cuda-bindings") from error

    def checked(result: Any) -> Any:
        if result[0] != driver.CUresult.CUDA_SUCCESS:
            raise Skip(f"the driver refused a mapping ({result[0].name})")
        return result[-1]

    kind = driver.CUmemAllocationProp()
    kind.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    kind.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    kind.location.id = device.index
    access = driver.CUmemAccessDesc()
    access.location = kind.location
    access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE

    reserved = int(checked(driver.cuMemAddressReserve(size + 2 * _GPU_PAGE, _GPU_PAGE, 0, 0)))
    cleanup.callback(driver.cuMemAddressFree, reserved, size + 2 * _GPU_PAGE)
    base = reserved + _GPU_PAGE
    for pages in runs:
        start, length = base + pages.start * _GPU_PAGE, len(pages) * _GPU_PAGE
        memory = checked(driver.cuMemCreate(length, kind, 0))
        cleanup.callback(driver.cuMemRelease, memory)
        checked(driver.cuMemMap(start, length, 0, memory, 0))
        cleanup.callback(driver.cuMemUnmap, start, length)
        checked(driver.cuMemSetAccess(start, length, [access], 1))
    cleanup.callback(driver.cuCtxSynchronize)  # unmapping does not wait for kernels
    interface = {"shape": (size,), "typestr": "|u1", "data": (base, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)


def _page_runs(used: Iterable[range]) -> list[range]:
    runs = [range(1)]  # torch asks the driver about the first byte
    for span in used:
        first, stop = span.start // _GPU_PAGE, -(-span.stop // _GPU_PAGE)
        if first <= runs[-1].stop:
            runs[-1] = range(runs[-1].start, max(stop, runs[-1].stop))
        else:
            runs.append(range(first, stop))
    return runs
