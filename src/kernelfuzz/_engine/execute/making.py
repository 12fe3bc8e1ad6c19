"""Makes a case's arguments, if possible before their turn has come."""

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from kernelfuzz._core.case import Case, tensors
from kernelfuzz._core.layout import rows_before
from kernelfuzz._core.operation import Operation
from kernelfuzz._engine.execute.devices import synchronize
from kernelfuzz._engine.execute.messages import Job, Made, Source
from kernelfuzz._inputs.choices import noting

# An oracle may allow a CPU more on long sums, so those stay on the device however few they are.
_HOST_ELEMENTS, _HOST_AXIS = 2**14, 2**13
# Beside a smaller case the GPU leaves no pauses, and a thread would only compete for the GIL.
_LONG_ON_A_GPU = 2**24

_HOST = torch.device("cpu")


def is_small(source: Source) -> bool:
    """It is made and judged on the host, where a step costs a tenth of a launch."""
    return source.size <= _HOST_ELEMENTS


def made(op: Operation, source: Source, device: torch.device) -> Made:
    if is_small(source):
        return _where_it_is_judged(op, _expanded(source, _HOST), device)
    return _expanded(source, device)


def made_by_the_parent(op: Operation, source: Source) -> Made | None:
    """A user's inputs may print or crash, and a case's own error has to come in its turn."""
    with contextlib.suppress(Exception):
        return _expanded(source, _HOST) if op.bundled else None
    return None


def _expanded(source: Source, device: torch.device) -> Made:
    with noting() as families:
        return source.expand(device), families


def _where_it_is_judged(op: Operation, small: Made, device: torch.device) -> Made:
    args, families = small
    longest = max((size for tensor in tensors(args).values() for size in tensor.shape), default=0)
    stays = longest <= _HOST_AXIS and not op.takes_many_calls
    return args if stays else Case(args).expand(device), families


class _Gate(TorchFunctionMode):
    """Holds its thread at the first step that involves a GPU."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device, self._passed = device, False
        self._decided, self._is_open = threading.Event(), False

    def decide(self, is_open: bool) -> None:
        """Only the first decision counts."""
        if not self._decided.is_set():
            self._is_open = is_open
            self._decided.set()

    def wait(self) -> None:
        self._decided.wait()
        if not self._is_open:
            raise CancelledError
        self._passed = True
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)  # each thread has its own

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        given = (*args, *(kwargs or {}).values())
        if not self._passed and any(map(_is_of_a_gpu, given)):
            self.wait()
        return func(*args, **(kwargs or {}))


def _is_of_a_gpu(value: object) -> bool:
    device = value.device if isinstance(value, torch.Tensor) else value
    return isinstance(device, torch.device) and device.type != "cpu"


class Maker:
    """In the worker. A thread makes the host's part of the next case, if the GPU works long on the
    present one."""

    def __init__(self, op: Operation, device: torch.device) -> None:
        self._op, self._device = op, device
        self._threads = ThreadPoolExecutor(2)  # for the present case and the next
        self._ahead: Future[Made] | None = None
        self._gate = _Gate(device)

    def arguments(self, job: Job) -> Made:
        """Once for each job."""
        ahead, gate = self._ahead if job.was_announced else None, self._gate
        if job.was_announced or job.following:
            gate.decide(is_open=job.was_announced)
            self._ahead = None
        if job.following and self._suits_a_thread(job.source):
            self._gate = _Gate(self._device)
            self._ahead = self._threads.submit(self._made_behind, self._gate, job.following)
        if job.made:
            return _where_it_is_judged(self._op, job.made, self._device)
        if ahead and ahead.exception() is None:
            return ahead.result()
        return made(self._op, job.source, self._device)  # an error of the case's own comes again

    def _suits_a_thread(self, present: Source) -> bool:
        """A user's inputs may not be thread-safe, and a huge batch is timed."""
        is_safe = self._op.bundled and not rows_before(present.layouts)
        has_pauses = self._device.type != "cpu" and present.size >= _LONG_ON_A_GPU
        return is_safe and has_pauses

    def _made_behind(self, gate: _Gate, source: Source) -> Made:
        with gate:
            arguments = made(self._op, source, self._device)
        gate.wait()
        synchronize(self._device)  # the target may have left the main thread on another stream
        return arguments
