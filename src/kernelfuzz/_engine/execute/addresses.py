"""Checks every load, store and atomic in Triton's interpreter against what it may touch."""

import os
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kernelfuzz._core.errors import Failure
from kernelfuzz._core.layout import extent
from kernelfuzz._engine.execute.frames import own_line
from kernelfuzz._engine.execute.memory import Placed

Addresses = NDArray[np.int64]


@dataclass
class Watch:
    """What the hooks know about the call in progress."""

    placed: Sequence[Placed] = ()
    windows: Mapping[str, torch.Tensor] = field(default_factory=dict)
    reads_padding: bool = False
    on_progress: Callable[[], None] = lambda: None
    # Work beyond these counts is no longer a sign of life, or an endless loop would pass for one.
    launches_left: int = 0
    accesses_per_program: int = 0

    steps: int = 0  # of arithmetic: a measure of time that is the same on every machine
    accesses: int = 0
    storages: list[range] = field(default_factory=list)  # of the launch's arguments
    forges_pointers: bool = False


class Interpreter:
    """The hooks. Make one per process, and give it a new `watch` for each call."""

    def __init__(self) -> None:
        from triton.runtime import interpreter

        from kernelfuzz._engine.execute.interpreter import install
        from kernelfuzz.kernels._interpreter_hooks import around

        self.watch = Watch()
        install()
        if not torch.cuda.is_available():
            # vLLM turns Triton off where there is no GPU, unless the GPUs are merely hidden.
            os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")
        builder = interpreter.InterpreterBuilder
        around(interpreter.GridExecutor, "_init_args_hst", self._launch)
        around(builder, "set_grid_idx", self._program)
        around(builder, "binary_op", self._step)
        around(builder, "create_int_to_ptr", self._forge)
        for name, verb, pointer, mask in (
            ("create_masked_load", "reads", 0, 1),
            ("create_masked_store", "writes", 0, 2),
            ("create_atomic_rmw", "writes", 1, 3),
            ("create_atomic_cas", "writes", 0, None),
        ):
            around(builder, name, self._access(verb, pointer, mask))

    def _launch(self, original: Any, executor: Any, args: Any, kwargs: Any) -> Any:
        self.watch.storages = [_storage(t) for t in _tensors_in([*args, *kwargs.values()])]
        self.watch.launches_left -= 1
        return original(executor, args, kwargs)

    def _program(self, original: Any, *args: Any) -> Any:
        self.watch.steps += 4  # what starting one costs
        self.watch.accesses = 0
        return original(*args)

    def _step(self, original: Any, *args: Any) -> Any:
        self.watch.steps += 1
        return original(*args)

    def _forge(self, original: Any, *args: Any) -> Any:
        self.watch.forges_pointers = True  # from a table, to tensors that we cannot know
        return original(*args)

    def _access(self, verb: str, pointer: int, mask: int | None) -> Callable[..., Any]:
        def access(original: Any, builder: Any, *args: Any, **hints: Any) -> Any:
            watch = self.watch
            watch.accesses += 1
            if watch.launches_left >= 0 and watch.accesses <= watch.accesses_per_program:
                watch.on_progress()
            addresses = args[pointer].data.view(np.int64)
            if mask is not None:
                addresses, live = np.broadcast_arrays(addresses, args[mask].data)
                addresses = addresses[live.astype(bool, copy=False)]
            if addresses.size:
                width = max(args[pointer].get_element_ty().primitive_bitwidth // 8, 1)
                _check(watch, verb, addresses.ravel(), width)
            return original(builder, *args, **hints)

        return access


def _tensors_in(values: Any) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, tuple | list):
            yield from _tensors_in(value)
        elif isinstance(value, torch.Tensor):
            yield value
        elif isinstance(getattr(value, "base", None), torch.Tensor):  # descriptors, reinterpret
            yield value.base


def _storage(tensor: torch.Tensor) -> range:
    storage = tensor.untyped_storage()
    return range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())


def _check(watch: Watch, verb: str, addresses: Addresses, width: int) -> None:
    low, high = int(addresses.min()), int(addresses.max()) + width - 1
    owners = [(_storage(p.view), p) for p in watch.placed] + [(s, None) for s in watch.storages]
    for storage, placed in owners:
        if low > storage.stop or high < storage.start:
            continue
        whole = low in storage and high in storage
        inside = (addresses >= storage.start) & (addresses + width <= storage.stop)
        if placed is not None and inside.any():
            _check_argument(watch, verb, placed, addresses if whole else addresses[inside], width)
        if whole:
            return
        addresses = addresses[~inside]
    if addresses.size and not watch.forges_pointers:
        raise _stray(f"{verb} outside every tensor", "an address in none of the launch's tensors")


def _check_argument(
    watch: Watch, verb: str, placed: Placed, addresses: Addresses, width: int
) -> None:
    name, view = placed.name, placed.view
    if verb == "reads" and watch.reads_padding:
        return
    if width > view.itemsize:
        addresses = np.concatenate([addresses, addresses + width - 1])
    offsets = (addresses - view.data_ptr()) // view.itemsize
    stray = (offsets < 0) | (offsets >= extent(tuple(view.shape), view.stride()))
    window = watch.windows.get(name)
    index = [offsets] * view.ndim
    if window is not None or not view.is_contiguous():
        rest = offsets
        for dim in sorted(range(view.ndim), key=lambda d: (view.shape[d] == 1, -view.stride()[d])):
            index[dim], rest = np.divmod(rest, view.stride(dim))
            stray |= index[dim] >= view.shape[dim]
        stray |= rest != 0
    if stray.any():
        layout = f"shape {list(view.shape)}, strides {view.stride()}"
        where = f"offset {offsets[stray][0]} of {name} ({layout})"
        raise _stray(f"{verb} outside {name}", where, stray=(name, int(offsets[stray][0])))
    if window is not None and not (allowed := window.numpy()[tuple(index)]).all():
        element = [int(i[~allowed][0]) for i in index]
        raise _stray(f"{verb} outside the window of {name}", f"{name}{element}", row=element[0])


def _stray(cause: str, where: str, **more: Any) -> Failure:
    place, source = own_line(traceback.extract_stack())
    return Failure("memory", f"{cause} at {place}", f"{place} touches {where}: {source}", **more)
