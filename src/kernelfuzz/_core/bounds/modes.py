"""Hands each operator that the reference calls to the tracer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from kernelfuzz._core.bounds.shortcuts import has_shortcut, take_shortcut
from kernelfuzz._core.bounds.tracer import Tracer

# These read a tensor's memory without calling any operator.
_ESCAPES = (Tensor.tolist, Tensor.numpy, Tensor.__array__)
_READ_LISTS = (torch.tensor, torch.as_tensor)


class _Operators(TorchDispatchMode):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.tracer = tracer

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operator would import torch._dynamo, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.tracer.run(func, args, kwargs or {})


class _Functions(TorchFunctionMode):
    """Sees the few calls that are gone, or in pieces, by the time that they reach an operator."""

    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if has_shortcut(func, args, kwargs):
            return take_shortcut(self.tracer, func, args, kwargs)
        if func is torch.nn.functional.scaled_dot_product_attention:
            with _disable_current_modes():
                return self.tracer.attend(func, args, kwargs)
        if func is Tensor.data_ptr:  # what a Triton kernel then writes would pass for exact
            raise self.tracer.no_rule("a kernel that is given data_ptr()")
        if func in _ESCAPES or (func in _READ_LISTS and args and type(args[0]) in (list, tuple)):
            with _disable_current_modes():
                self.tracer.escapes(args[0])
        if func is Tensor.item and args[0].is_floating_point() and args[0].numel() == 1:
            with _disable_current_modes():
                certain = self.tracer.is_certain(args[0])
            if not certain:  # a tensor without axes acts like a number, and keeps its radius
                return args[0].reshape(()).clone()
        return func(*args, **kwargs)


@contextmanager
def tracing(tracer: Tracer) -> Iterator[None]:
    tracer.mode, tracer.function_mode = _Operators(tracer), _Functions(tracer)
    try:
        with tracer.function_mode, tracer.mode:
            yield
    finally:
        del tracer.mode, tracer.function_mode  # a cycle would keep every shadow alive
