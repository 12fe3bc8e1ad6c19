"""Runs the elementwise steps of a rule as one kernel on a GPU.

Step by step, a rule takes dozens of launches, as many passes over memory, and a wait for the
device at each shortcut. So it is traced once with torch.fx, and compiled by torch's jiterator.
A compiled kernel serves every shape, and torch keeps it on disk for later runs.
"""

import functools
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx import Graph, Proxy
from torch.fx.proxy import GraphAppendingTracer

from kernelfuzz._core.bounds.ball import Ball, Constant
from kernelfuzz._core.bounds.cuda_source import CudaSource
from kernelfuzz._core.bounds.rounding import Step
from kernelfuzz._core.errors import one_line
from kernelfuzz._core.shortage import is_out_of_memory

Function = TypeVar("Function", bound=Callable[..., Any])

# The jiterator does not say when it compiles. That takes far longer than this, and a launch less.
_LAUNCH_SECONDS = 0.02


@dataclass
class Compiler:
    enabled: bool  # until it fails, as it does where NVRTC cannot be loaded
    seconds: float = 0  # spent compiling, which a search does not count as its own time


# The kernels have been checked against their steps on NVIDIA's GPUs only.
COMPILER = Compiler(enabled=torch.version.hip is None)


def _has_kernels(tensor: Tensor) -> bool:
    return COMPILER.enabled and tensor.is_cuda


def fused(function: Function) -> Function:
    """Marks a function that is elementwise, and returns a ball, a tensor or a tuple of them.

    Its balls, float64 tensors and floats are the kernel's inputs, with at most 8 tensors in all.
    It is compiled anew for each value of any other argument. It may look at its data only through
    `largest`, and may overwrite a tensor only if its caller is done with that.
    """
    kernels: dict[tuple[Any, ...], _Kernel] = {}

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        tensors, numbers, kinds = _split(args)
        # One that another calls is traced as a part of that one.
        if not tensors or Proxy in map(type, tensors) or not _has_kernels(tensors[0]):
            return function(*args)
        try:
            if (kernel := kernels.get(kinds)) is None:
                kernel = kernels[kinds] = _Kernel(function, args)
            return kernel(tensors, numbers)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            result = function(*args)  # it raises too, unless the compiler alone is at fault
            COMPILER.enabled = False
            warnings.warn(f"bounds are derived step by step: {one_line(error)}", stacklevel=1)
            return result

    return call  # type: ignore[return-value]


def _split(args: Sequence[Any]) -> tuple[list[Tensor], list[float], tuple[Any, ...]]:
    """The kernel's two lists of inputs, and all else that its code depends on."""
    tensors: list[Any] = []  # proxies, while another function is traced
    numbers: list[float] = []
    kinds: list[Any] = []
    for each in args:
        if type(each) is Ball:
            tensors += [each.value] if each.radius is None else [each.value, each.radius]
            kinds.append((each.radius is None, each.exact_so_far))
        elif type(each) is Constant:
            numbers += each.numbers
            kinds.append((Constant, len(each.numbers)))
        elif type(each) is Step:
            kinds.append((each.dtype, *vars(each.allowances).values()))  # quicker to hash
        elif isinstance(each, float):
            numbers.append(each)
            kinds.append(float)
        elif isinstance(each, (Tensor, Proxy)):
            tensors.append(each)
            kinds.append(Tensor)
        else:
            kinds.append(each)
    return tensors, numbers, tuple(kinds)


class _Recorder(GraphAppendingTracer):
    def create_arg(self, a: Any) -> Any:
        return a.item() if isinstance(a, Tensor) else super().create_arg(a)  # a Step's constant


def _launcher(code: str, name: str, outputs: int) -> Callable[..., Any]:
    """It takes a tuple of tensors and a dict of numbers, without torch.cuda.jiterator's checks."""
    launch = torch._C._cuda_jiterator_compile_and_launch_kernel
    return functools.partial(launch, code, name, True, outputs)  # True: they are set by reference


class _Kernel:
    def __init__(self, function: Callable[..., Any], args: Sequence[Any]) -> None:
        graph = Graph()
        recorder = _Recorder(graph)

        def placeholder(example: Any) -> Any:
            if isinstance(example, Constant):
                return Ball(*map(placeholder, example.numbers))
            if isinstance(example, Ball):
                return example.moved(placeholder)
            if not isinstance(example, Tensor | float):
                return example
            return Proxy(graph.placeholder("n" if isinstance(example, float) else "x"), recorder)

        result = function(*map(placeholder, args))
        self._pack: Callable[..., Any]
        proxies: list[Any]
        if isinstance(result, Ball):
            proxies = [result.value] if result.radius is None else [result.value, result.radius]
            self._pack = functools.partial(Ball, exact_so_far=result.exact_so_far)
        elif isinstance(result, tuple):
            proxies, self._pack = list(result), lambda *tensors: tensors
        else:
            proxies, self._pack = [result], lambda tensor: tensor
        source = CudaSource(graph)
        returned = [source.variable(each) for each in proxies]
        outputs = [name for name in dict.fromkeys(returned) if name not in source.tensors]
        # An input that is returned as it came, such as the value in a cast, is not copied.
        self._places = [[*source.tensors, *outputs].index(name) for name in returned]
        self._numbers = source.numbers
        name = f"bound_{function.__name__.lstrip('_')}"
        self._launch = _launcher(source.function(name, outputs), name, len(outputs))

    def __call__(self, tensors: list[Tensor], numbers: list[float]) -> Any:
        start = time.perf_counter()
        outputs = self._launch(tuple(tensors), dict(zip(self._numbers, numbers, strict=True)))
        if (seconds := time.perf_counter() - start) > _LAUNCH_SECONDS:
            COMPILER.seconds += seconds
        tensors += [outputs] if type(outputs) is Tensor else outputs
        return self._pack(*map(tensors.__getitem__, self._places))
