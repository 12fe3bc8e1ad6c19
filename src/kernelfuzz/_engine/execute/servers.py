"""The parent's handles on its fork servers. Importing this does not import torch."""

import atexit
import contextlib
import os
import socket
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable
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
    device: str, control: socket.socket, sanitizer: "Sanitizer | None"
) -> "subprocess.Popen[bytes]":
    variables = {"TRITON_INTERPRET": str(int(device == "cpu")), "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-P", "-m", forkserver.__name__, device, str(control.fileno())]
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
    def __init__(self, device: str, tool: str) -> None:
        self.kind = device, tool
        self.sanitizer: Sanitizer | None = None
        if tool:
            from kernelfuzz._engine.execute import sanitizer

            self.sanitizer = sanitizer.Sanitizer(tool)
        self._is_used = False
        self.control, theirs = socket.socketpair()
        with theirs:
            self.process = launch_server(device, theirs, self.sanitizer)
        atexit.register(self.close)

    def ask(self, request: bytes, descriptors: list[int], check: Callable[[], None]) -> int:
        """`check` is called while the answer is awaited, and may raise to give up."""
        self._is_used = True
        with contextlib.suppress(ConnectionError):  # its last answer may still be there to read
            socket.send_fds(self.control, [request], descriptors)
        try:
            while not wait([self.control], _CHECK_SECONDS):
                check()
            data = self.control.recv(forkserver.NUMBER.size, socket.MSG_WAITALL)
        except ConnectionError:
            data = b""
        except BaseException:  # an answer that is still to come would be taken for the next one's
            self.process.kill()
            self.close()
            raise
        if not data:
            raise ServerLost(self.close())
        return int(forkserver.NUMBER.unpack(data)[0])

    def close(self) -> int:
        self.control.close()
        if not (self._is_used or self.sanitizer):  # it may still be importing, and has no child
            self.process.kill()
        return self.process.wait()


_idle: defaultdict[tuple[str, str], list[ForkServer]] = defaultdict(list)


def start_ahead(device: str, tool: str = "") -> None:
    """Let a server import torch while other work goes on."""
    if not _idle[device, tool]:
        _idle[device, tool].append(ForkServer(device, tool))


def start_before_torch(device: str | None) -> None:
    """So that this process and the server import torch at the same time.

    Only torch knows the default device. A wrong guess costs a server that is never used.
    """
    if "torch" not in sys.modules:
        has_gpu = any(Path(driver).exists() for driver in _GPU_DRIVERS)
        device = device or ("cuda" if has_gpu else "cpu")
        start_ahead("cuda:0" if device == "cuda" else device)


def take(device: str, tool: str) -> ForkServer:
    try:
        return _idle[device, tool].pop()
    except IndexError:
        return ForkServer(device, tool)


def give_back(server: ForkServer) -> None:
    _idle[server.kind].append(server)
