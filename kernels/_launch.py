"""Launching with less of the host's time, for kernels that are over in microseconds.

Checking the arguments and having Triton bind them takes longer than such a kernel runs. Both depend
only on the tensors' shapes, strides, dtypes and alignment, so they are done once for each of those.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import triton

from kernelfuzz.kernels import _runtime

Launch = Callable[..., None]
Plan = TypeVar("Plan")

_MOST_PLANS = 4096
# These releases call a compiled kernel alike. On AMD, it also depends on the size of each storage.
_IS_DIRECT = (
    triton.__version__.startswith(("3.6.", "3.7.", "3.8.", "3.9."))
    and torch.version.hip is None
    and not _runtime.INTERPRETED
)


def planned(make: Callable[..., Plan]) -> Callable[..., Plan]:
    """Keeps what `make` returns for tensors like these. Each is a tensor or None."""
    plans: dict[tuple[Any, ...], Plan] = {}

    @functools.wraps(make)
    def plan(*tensors: Any) -> Plan:
        if not _IS_DIRECT or torch.compiler.is_compiling():
            return make(*tensors)
        traits = [
            None if t is None else (t.shape, t.stride(), t.dtype, t.device, t.data_ptr() % 16)
            for t in tensors
        ]
        if (found := plans.get(key := tuple(traits))) is None:
            if len(plans) >= _MOST_PLANS:
                plans.clear()
            found = plans[key] = make(*tensors)
        return found

    return plan


def bind(
    kernel: Any, device: torch.device, grid: tuple[int, int, int], *sizes: int, **keywords: Any
) -> Launch:
    """For a plan. The result takes the arguments before `sizes`, which must be alike each time."""
    direct: list[Any] = []

    def launch(*arguments: Any) -> None:
        if direct and torch._C._cuda_getDevice() == device.index and not _is_profiled():
            run, handles, rest, _ = direct
            stream = torch._C._cuda_getCurrentRawStream(device.index)
            run(*grid, stream, *handles, *arguments, *rest)
            return
        with _runtime.launching_on(device):
            compiled = kernel[grid](*arguments, *sizes, **keywords)
        if _IS_DIRECT and compiled:
            constants = kernel.arg_names[len(arguments) + len(sizes) :]
            handles = compiled.function, compiled.packed_metadata, None, None, None  # no hooks
            rest = (*sizes, *(keywords[name] for name in constants))
            direct[:] = compiled.run, handles, rest, compiled  # which unloads its code if dropped

    return launch


def _is_profiled() -> bool:
    """A hook is a chain of calls, unless a program has put a function or None in its place."""
    enter, leave = triton.knobs.runtime.launch_enter_hook, triton.knobs.runtime.launch_exit_hook
    return bool(getattr(enter, "calls", enter) or getattr(leave, "calls", leave))
