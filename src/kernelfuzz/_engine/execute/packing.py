"""Sends a worker what it cannot import by name: a lambda, a partial, a closure, an operation.

`pack` keeps the object's pickle under a name. A worker that is started with that name, as its
target or as its operation, is sent the pickle and calls `unpack`. No pickle is ever stored.
"""

import inspect
import io
import pickle
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import cloudpickle  # type: ignore[import-untyped]
import torch
import triton
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction, KernelInterface

from kernelfuzz._core.case import bits
from kernelfuzz._core.errors import SetupError, one_line
from kernelfuzz._core.imports import import_source, source_of

_pickles: dict[str, bytes] = {}


def pack(value: object, name: str) -> str:
    """Returns `name`, with a number after it if that is another object's."""
    buffer = io.BytesIO()
    try:
        _Pickler(buffer).dump(value)
    except Exception as error:  # each class refuses in its own way
        raise SetupError(
            f"{name} runs in another process, but cannot be sent there: {one_line(error)}"
        ) from error
    free, number = name, 1
    while _pickles.setdefault(free, buffer.getvalue()) != buffer.getvalue():
        number += 1
        free = f"{name}#{number}"
    return free


def is_packed(name: str) -> bool:
    return name in _pickles


def pickles_of(*names: str) -> dict[str, bytes]:
    return {name: _pickles[name] for name in names if is_packed(name)}


def receive(pickles: Mapping[str, bytes]) -> None:
    _pickles.update(pickles)


def unpack(name: str) -> Any:
    try:
        return pickle.loads(_pickles[name])
    except Exception as error:  # it imports the user's modules
        raise SetupError(f"cannot load {name} in its own process: {one_line(error)}") from error


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is torch.Tensor:  # torch's own reduction cannot load FP8
            return _tensor, (bits(obj.detach()).cpu().numpy(), obj.dtype, obj.device, obj.shape)
        if isinstance(obj, KernelInterface):
            return _reduce_kernel(obj)
        if inspect.isfunction(obj) or inspect.isclass(obj):
            module = _home(obj, obj)
            if module and not _is_importable(module):
                return _imported, (source_of(vars(module)), obj.__name__)
        return super().reducer_override(obj)


def _reduce_kernel(kernel: Any) -> Any:
    """A Triton kernel is made anew, as only the worker knows whether it is to be interpreted."""
    function = kernel
    while isinstance(function, KernelInterface):  # under an autotuner or heuristics
        function = function.fn
    if module := _home(kernel, function):
        source = module.__name__ if _is_importable(module) else source_of(vars(module))
        return _imported, (source, function.__name__)
    if isinstance(kernel, JITFunction | InterpretedFunction):
        return triton.jit, (function,)
    raise TypeError(f"the tuned kernel {function.__name__} has to be at the top of a module")


def _home(value: object, definition: Any) -> ModuleType | None:
    """The module that has `value` at its top, under the name of its definition."""
    module = sys.modules.get(definition.__module__)
    if definition.__module__ == "__main__" or not getattr(module, "__file__", None):
        return None
    return module if vars(module).get(definition.__name__) is value else None


def _is_importable(module: ModuleType) -> bool:
    """A test module is not, if pytest has loaded it from its path."""
    root = module.__name__.partition(".")[0]
    return any(finder.find_spec(root, None) for finder in sys.meta_path)


def _imported(source: str, name: str) -> Any:
    return getattr(import_source(source), name)


def _tensor(array: Any, dtype: torch.dtype, device: torch.device, shape: torch.Size) -> Any:
    return torch.from_numpy(array).view(dtype).reshape(shape).to(device)
