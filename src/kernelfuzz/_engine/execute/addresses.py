"""Checks every load, store and atomic in Triton's interpreter against what it may touch."""

import os
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from kernelfuzz._core.errors import Failure
from kernelfuzz._core.layout import extent
from kernelfuzz._engine.execute.conflicts import READS, UPDATES, WRITES, Addresses
from kernelfuzz._engine.execute.frames import own_line
from kernelfuzz._engine.execute.launches import Lanes, LaunchWatch
from kernelfuzz._engine.execute.memory import Placed
from kernelfuzz._engine.execute.watch import Watch


class Interpreter:
    """The hooks. Make one per process, and give it a new `watch` for each call."""

    def __init__(self) -> None:
        from triton.runtime import interpreter

        from kernelfuzz._engine.execute.interpreter import install
        from kernelfuzz.kernels._interpreter_hooks import around

        self.watch = Watch()
        self._builder = interpreter.interpreter_builder
        install()
        if not torch.cuda.is_available():
            # vLLM turns Triton off where there is no GPU, unless the GPUs are merely hidden.
            os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")
        builder = interpreter.InterpreterBuilder
        around(interpreter.GridExecutor, "_init_args_hst", self._launch)
        around(interpreter.GridExecutor, "_restore_args_dev", self._end_launch)
        around(builder, "set_grid_idx", self._program)
        around(builder, "binary_op", self._step)
        around(builder, "create_int_to_ptr", self._forge)
        for name, verb, pointer, mask in (
            ("create_masked_load", READS, 0, 1),
            ("create_masked_store", WRITES, 0, 2),
            ("create_atomic_rmw", UPDATES, 1, 3),
            ("create_atomic_cas", UPDATES, 0, None),
        ):
            around(builder, name, self._access(verb, pointer, mask))

    def _launch(self, original: Any, executor: Any, args: Any, kwargs: Any) -> Any:
        self._present = LaunchWatch(self.watch, self._builder, executor, args, kwargs)
        self.watch.launches_left -= 1
        return original(executor, args, kwargs)

    def _end_launch(self, original: Any, *args: Any) -> Any:
        self._present.end()
        del self._present  # it holds the launch's tensors
        return original(*args)

    def _program(self, original: Any, *args: Any) -> Any:
        self.watch.steps += 4  # what starting one costs
        original(*args)
        self._present.start_program()

    def _step(self, original: Any, *args: Any) -> Any:
        self.watch.steps += 1
        return original(*args)

    def _forge(self, original: Any, *args: Any) -> Any:
        self.watch.forges_pointers = True  # from a table, to tensors that we cannot know
        return original(*args)

    def _access(self, verb: str, pointer: int, mask: int | None) -> Callable[..., Any]:
        def access(original: Any, builder: Any, *args: Any, **hints: Any) -> Any:
            watch, launch = self.watch, self._present
            launch.before_access()
            if watch.launches_left >= 0 and watch.accesses <= watch.accesses_per_program:
                watch.on_progress()
            addresses, live = args[pointer].data.view(np.int64), None
            if mask is not None:
                addresses, live = np.broadcast_arrays(addresses, args[mask].data)
                addresses = addresses[live := live.astype(bool, copy=False)]
            if not addresses.size:
                return original(builder, *args, **hints)
            width = max(args[pointer].get_element_ty().primitive_bitwidth // 8, 1)
            low, high = int(addresses.min()), int(addresses.max()) + width - 1
            lanes = Lanes(addresses.ravel(), live, width, low, high)
            _check(watch, launch.owners, READS if verb == READS else WRITES, lanes)
            found = original(builder, *args, **hints)
            launch.note(verb, lanes, (args[1] if verb == WRITES else found).data)
            return found

        return access


def _check(
    watch: Watch, owners: list[tuple[range, Placed | None]], verb: str, lanes: Lanes
) -> None:
    addresses, _, width, low, high = lanes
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
    if verb == READS and watch.reads_padding:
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
