"""The parent's handle on one worker process."""

import contextlib
import math
import os
import select
import signal
import socket
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from kernelfuzz._engine.execute import heartbeat, servers

# What the OOM killer, a job scheduler or a person ends a process with. No kernel raises these.
OUTSIDE_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGINT)
_UNWIND_SECONDS = 1
_PTX_PAUSE_SECONDS = 4  # the longest that the driver's compiler was seen to touch no new page
_PTX_SECONDS = 300  # for one call; FlashAttention 2 took 65 s


@dataclass
class _PtxWatch:
    """What has been seen of one call."""

    beats: int
    since: float
    page_faults: bytes = b""
    last_fault: float = -math.inf


class Process:
    def __init__(self, device: str, check: Callable[[], None], tool: str = "") -> None:
        self._server = servers.take(device, tool)
        self.sanitizer = self._server.sanitizer
        self._ptx = _PtxWatch(beats=-1, since=0)
        ours, theirs = socket.socketpair()
        # In memory, as on a full disk a write to a mapped file would be a SIGBUS in the worker.
        with ours, theirs, os.fdopen(os.memfd_create("heartbeat"), "r+b") as shared:
            shared.truncate(heartbeat.SIZE)
            self.heartbeat = heartbeat.open_heartbeat(shared.fileno())
            with tempfile.TemporaryFile() as log:
                descriptors = [theirs.fileno(), shared.fileno(), log.fileno()]
                self.id, self._handle = self._server.fork(descriptors, check)
                self._log = os.dup(log.fileno())
            self.connection = Connection(ours.detach())
        self._poller = select.poll()
        self._poller.register(self.connection, select.POLLIN)

    def has_answered(self, seconds: float) -> bool:
        """Or has ended. The connection's own `poll` would build a selector for each case."""
        return bool(self._poller.poll(1000 * seconds))

    def is_held_up(self) -> bool:
        """By a compiler, by a lock that another process builds under, or by being stopped."""
        if self.heartbeat["compiling"] or _waits_for_a_file_lock(self.id) or self._compiles_ptx():
            return True
        busy = (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)  # an idle pool is no excuse
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self.id)
            stopped = process.status() == psutil.STATUS_STOPPED
            return stopped or any(c.status() in busy for c in process.children(recursive=True))
        return False

    def _compiles_ptx(self) -> bool:
        """The driver does that inside a launch, for up to minutes, if it finds no code for its GPU.

        Its compiler stays loaded afterwards, but only at work does it keep touching new pages.
        """
        now, beats = time.monotonic(), int(self.heartbeat["beats"])
        watch = self._ptx = self._ptx if self._ptx.beats == beats else _PtxWatch(beats, now)
        with contextlib.suppress(OSError):
            if "libnvidia-ptxjitcompiler" in Path(f"/proc/{self.id}/maps").read_text("latin-1"):
                faults = Path(f"/proc/{self.id}/stat").read_bytes().rpartition(b")")[2].split()[7]
                if watch.page_faults and faults != watch.page_faults:
                    watch.last_fault = now
                watch.page_faults = faults
        return now < min(watch.last_fault + _PTX_PAUSE_SECONDS, watch.since + _PTX_SECONDS)

    def unwind(self) -> None:
        """Let a build release its lock. Torch's is a file that would block every later build."""
        if self.is_held_up():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.id, signal.SIGINT)
            self.has_answered(_UNWIND_SECONDS)

    def end(self) -> tuple[int, str]:
        """End it if it has not ended. Returns its exit status and the last of what it printed."""
        try:
            status = self._server.end(self._handle)
        except servers.ServerLost:  # the worker has died with it, but what it started has not
            status = -signal.SIGKILL
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.id, signal.SIGKILL)
        self.connection.close()
        with os.fdopen(self._log, "rb") as log:
            log.seek(max(log.seek(0, os.SEEK_END) - 16384, 0))
            return status, log.read().decode(errors="replace")


def _waits_for_a_file_lock(process: int) -> bool:
    # A waiter's line reads "1: -> FLOCK ADVISORY WRITE <its id> ...".
    with contextlib.suppress(OSError), Path("/proc/locks").open() as locks:
        return any(words[1] == "->" and words[5] == str(process) for words in map(str.split, locks))
    return False
