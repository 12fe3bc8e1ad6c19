"""Runs cases in a persistent process, and turns its death or silence into a fault."""

import contextlib
import os
import re
import signal
import sys
import threading
from collections import deque
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import psutil

from kernelfuzz._core.case import Case, elements
from kernelfuzz._core.errors import Fault, FullDevice, SetupError
from kernelfuzz._core.operation import Operation
from kernelfuzz._core.outcome import Outcome
from kernelfuzz._engine.execute.devices import driver
from kernelfuzz._engine.execute.frames import innermost_own
from kernelfuzz._engine.execute.heartbeat import TICK
from kernelfuzz._engine.execute.messages import Extra, Job, Ready, Source, Start, send
from kernelfuzz._engine.execute.process import Process
from kernelfuzz._ops.registry import DEFINED

# How long an import, a compiler or our own checks may take. FlashInfer's first build takes minutes.
SETUP_SECONDS = 1200
# A new process loads its GPU modules during the first call.
_FIRST_GPU_CALL_SECONDS = 3
# Compilers other than Triton's are known only by their time, which is longer than an import's.
_BUILD_SECONDS = 2
# Seconds between tries to start on a card that other workers have filled.
_FULL_DEVICE_PAUSES = (0.5, 1, 2, 4, 8, 16)
# The earlier calls that are remembered, for a failure that depends on them.
_HISTORY_CALLS, _HISTORY_ELEMENTS = 256, 2**21


class _Lost(Exception):
    def __init__(self, fault: Fault) -> None:
        self.fault = fault


class Worker:
    """One target on one device. Every job takes its own part of `alpha`, the false-alarm budget."""

    def __init__(
        self,
        op: Operation,
        target: str,
        device: str,
        alpha: float,
        over: threading.Event | None = None,
        rivals: tuple[str, ...] = (),
    ) -> None:
        """Another thread can set `over` to end a job in progress."""
        self._rivals = rivals
        self._over = over or threading.Event()
        self.op, self.target, self.device = op, target, device
        self.history: deque[Source] = deque(maxlen=_HISTORY_CALLS)  # of the present process
        self.compile_seconds = 0.0
        self._alpha, self._jobs = alpha, 0
        self._process: Process | None = None
        self._fresh = True
        ready = self._start()
        self.environment = {**ready.environment, **driver(device)}
        self.contract = replace(ready.contract, sizes={**op.usual_sizes, **ready.contract.sizes})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def stop(self) -> tuple[int, str]:
        """End the process. The next job starts a fresh one."""
        process, self._process = self._process, None
        self.history.clear()
        return process.end() if process else (0, "")

    def run(
        self,
        source: Source,
        *,
        effort: float = 1,
        patience: float = 1,
        extras: Collection[Extra] = (),
    ) -> Outcome:
        if self._process is None:
            self._start()
        self._jobs += 1
        alpha = self._alpha / (self._jobs * (self._jobs + 1))  # these sum to the budget
        if not isinstance(source, Case) or elements(source.args) <= _HISTORY_ELEMENTS:
            self.history.append(source)
        compiled = self.compile_seconds
        try:
            outcome: Outcome = self._ask(Job(source, alpha, effort, patience, extras))
        except _Lost as lost:
            return Outcome(lost.fault)
        self._fresh = False
        if outcome.fault and outcome.fault.kind == "crash":  # the GPU context is lost
            self.stop()
        built = self.compile_seconds - compiled > _BUILD_SECONDS
        return replace(outcome, compiled=True) if built else outcome

    def _start(self) -> Ready:
        for pause in _FULL_DEVICE_PAUSES:
            with contextlib.suppress(FullDevice):
                return self._start_once()
            if self._over.wait(pause):
                raise SetupError("the run is over")
        return self._start_once()

    def _start_once(self) -> Ready:
        self._process, self._fresh = Process(self.device), True
        variables = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
        own = tuple(DEFINED[op].source for op in (self.op.name, *self._rivals) if op in DEFINED)
        where = (sys.path, str(Path.cwd()), variables)
        try:
            ready: Ready = self._ask(Start(self.op.name, self.target, *where, self._rivals, own))
        except _Lost as lost:
            raise SetupError(f"cannot import {self.target}: {lost.fault.message}") from None
        return ready

    def _ask(self, message: object) -> Any:
        process = self._process
        assert process is not None
        try:
            send(process.connection, message)
            self._wait(process)
            reply = process.connection.recv()
        except (EOFError, ConnectionError):
            raise _Lost(_crash(*self.stop())) from None
        except BaseException:  # an answer that is still to come would be taken for the next one's
            self.stop()
            raise
        if isinstance(reply, SetupError):
            self.stop()
            raise reply
        return reply

    def _wait(self, process: Process) -> None:
        heartbeat, beats = process.heartbeat, -1
        silent = waited = 0.0
        grace = _FIRST_GPU_CALL_SECONDS if self._fresh and self.device != "cpu" else 0
        # Counting ticks, not the clock, forgives a machine that was suspended.
        while not process.connection.poll(TICK):
            if self._over.is_set():
                raise SetupError("the run is over")
            if heartbeat["beats"] != beats:
                beats, silent, waited = int(heartbeat["beats"]), 0.0, 0.0
            waited += TICK
            limit = float(heartbeat["limit"])
            if limit and (heartbeat["compiling"] or _has_busy_children(process.id)):
                self.compile_seconds += TICK
            elif limit:
                silent += TICK
            if limit and silent > limit + grace:
                place = heartbeat["place"].item().decode(errors="replace")
                seen = f"; last seen at {place}" if place else ""
                message = f"no answer after {silent:.1f} s, compiling aside{seen}"
                raise _Lost(Fault("hang", "does not return", message))
            if waited > SETUP_SECONDS:
                raise SetupError(f"{self.target} has been loading or compiling for {waited:.0f} s")


def _has_busy_children(process: int) -> bool:
    """A compiler, that is. A library's idle pool of helpers is no excuse."""
    busy = (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
    with contextlib.suppress(psutil.Error):
        return any(c.status() in busy for c in psutil.Process(process).children(recursive=True))
    return False


def _crash(status: int, log: str) -> Fault:
    how = (
        f"exits with status {status}" if status >= 0 else f"dies of {signal.Signals(-status).name}"
    )
    trace = log.rpartition("Current thread")[2] if "Current thread" in log else ""
    place = innermost_own(re.findall(r'File "(.*)", line (\d+)', trace))
    return Fault("crash", how, f"the process {how}" + (f" at {place}" if place else ""))
