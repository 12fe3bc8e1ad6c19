"""The parent's handle on one worker process, and on the fork servers that fork them."""

import atexit
import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from collections import defaultdict
from multiprocessing.connection import Connection

from kernelfuzz._core.errors import SetupError
from kernelfuzz._engine.execute import forkserver, heartbeat


class ForkServer:
    def __init__(self, device: str) -> None:
        self.device = device
        self.control, theirs = socket.socketpair()
        variables = {"TRITON_INTERPRET": str(int(device == "cpu")), "OPENBLAS_NUM_THREADS": "1"}
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", forkserver.__name__, device, str(theirs.fileno())],
                env=os.environ | variables,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for the parent
            )
        atexit.register(self.close)

    def answer(self) -> int:
        try:
            data = self.control.recv(forkserver.NUMBER.size, socket.MSG_WAITALL)
        except ConnectionError:
            data = b""
        if not data:
            raise SetupError(
                f"the process that starts workers ended (status {self.process.wait()})"
            )
        return int(forkserver.NUMBER.unpack(data)[0])

    def close(self) -> None:
        self.control.close()
        self.process.wait()


_idle: defaultdict[str, list[ForkServer]] = defaultdict(list)


class Process:
    def __init__(self, device: str) -> None:
        try:
            self._server = _idle[device].pop()
        except IndexError:
            self._server = ForkServer(device)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed in `end`)
        ours, theirs = socket.socketpair()
        self.connection = Connection(ours.detach())
        with theirs, tempfile.TemporaryFile() as shared:
            shared.truncate(heartbeat.SIZE)
            self.heartbeat = heartbeat.open_heartbeat(shared.fileno())
            descriptors = [theirs.fileno(), shared.fileno(), self._log.fileno()]
            socket.send_fds(self._server.control, [forkserver.START], descriptors)
        self.id = self._server.answer()

    def end(self) -> tuple[int, str]:
        """End it if it has not ended. Returns its exit status and the last of what it printed."""
        with contextlib.suppress(ConnectionError):
            self._server.control.send(forkserver.STOP)
        status = self._server.answer()
        _idle[self._server.device].append(self._server)
        self.connection.close()
        with self._log as log:
            log.seek(max(log.seek(0, os.SEEK_END) - 16384, 0))
            return status, log.read().decode(errors="replace")
