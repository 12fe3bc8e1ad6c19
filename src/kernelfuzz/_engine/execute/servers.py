"""The parent's handles on its fork servers. Importing this does not import torch."""

import atexit
import contextlib
import os
import socket
import subprocess
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from multiprocessing.connection import wait
from pathlib import Path
from typing import TYPE_CHECKING

from kernelfuzz._core.errors import SetupError
from kernelfuzz._engine.execute import forkserver

if TYPE_CHECKING:
    from kernelfuzz._engine.execute.sanitizer import Sanitizer

_CHECK_SECONDS = 0.1
_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd")


class ServerLost(SetupError):
    def __init__(self, status: int) -> None:
        super().__init__(f"the process that starts workers ended (status {status})")
        self.status = status


def launch_server(
    device_type: str, control: socket.socket, sanitizer: "Sanitizer | None"
) -> "subprocess.Popen[bytes]":
    variables = {"TRITON_INTERPRET": str(int(device_type == "cpu")), "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-P", "-m", forkserver.__name__, device_type, str(control.fileno())]
    if sanitizer:
        command, variables = sanitizer.command + command, variables | dict(sanitizer.variables)
    return subprocess.Popen(
        command,
        env=os.environ | variables,
        pass_fds=[control.fileno()],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        start_new_session=True,  # Ctrl-C is for the parent
    )


class ForkServer:
    """All GPUs share one. One under a tool has a single log, so it has one worker at a time."""

    def __init__(self, device_type: str, tool: str) -> None:
        self.kind = device_type, tool
        self.sanitizer: Sanitizer | None = None
        if tool:
            from kernelfuzz._engine.execute import sanitizer

            self.sanitizer = sanitizer.Sanitizer(tool)
        self.is_closed = self._has_forked = False
        self._control, theirs = socket.socketpair()
        with theirs:
            self.process = launch_server(device_type, theirs, self.sanitizer)
        atexit.register(self.close)

    def fork(
        self, descriptors: Sequence[int], check: Callable[[], None]
    ) -> tuple[int, socket.socket]:
        """The worker's id, and a handle for `end`. `check` may raise to give up waiting."""
        handle, theirs = socket.socketpair()
        try:
            # Another thread may have found the server dead, which the handle then shows too.
            with theirs, _lock, contextlib.suppress(ConnectionError):
                if not self.is_closed:
                    socket.send_fds(self._control, [b"f"], [*descriptors, theirs.fileno()])
            while not wait([handle], _CHECK_SECONDS):
                check()
            worker, self._has_forked = self._answer(handle), True
            if worker < 0:
                raise SetupError(f"cannot start a worker: {os.strerror(-worker)}")
        except BaseException:
            handle.close()
            self._give_back()
            raise
        return worker, handle

    def end(self, handle: socket.socket) -> int:
        """Returns the worker's exit status."""
        with handle:
            with contextlib.suppress(OSError):  # the worker has ended by itself
                handle.shutdown(socket.SHUT_WR)
            status = self._answer(handle)
        self._give_back()
        return status

    def _give_back(self) -> None:
        if self.sanitizer:
            with _lock:
                _available[self.kind].append(self)

    def _answer(self, handle: socket.socket) -> int:
        with contextlib.suppress(ConnectionError):
            if data := handle.recv(forkserver.NUMBER.size, socket.MSG_WAITALL):
                return int(forkserver.NUMBER.unpack(data)[0])
        raise ServerLost(self.close())

    def close(self) -> int:
        with _lock:
            self.is_closed = True
            self._control.close()
            if not (self._has_forked or self.sanitizer):  # it may still be importing
                self.process.kill()
            return self.process.wait()


_available: defaultdict[tuple[str, str], list[ForkServer]] = defaultdict(list)
_lock = threading.RLock()


def start_ahead(device: str, tool: str = "") -> list[ForkServer]:
    """Let a server import torch while other work goes on. Returns all that are available."""
    kind = device.partition(":")[0], tool
    with _lock:
        running = [server for server in _available[kind] if not server.is_closed]
        _available[kind] = running or [ForkServer(*kind)]
        return _available[kind]


def start_before_torch(device: str | None) -> None:
    """So that this process and the server import torch at the same time.

    Only torch knows the default device. A wrong guess costs a server that is never used.
    """
    if "torch" not in sys.modules:
        has_gpu = any(Path(driver).exists() for driver in _GPU_DRIVERS)
        start_ahead(device or ("cuda" if has_gpu else "cpu"))


def take(device: str, tool: str) -> ForkServer:
    with _lock:
        available = start_ahead(device, tool)
        return available.pop() if tool else available[0]
