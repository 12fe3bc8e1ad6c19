"""Runs cases in a persistent process, and turns its death or silence into a fault."""

import contextlib
import json
import math
import os
import re
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from kernelfuzz._core import interrupts
from kernelfuzz._core.case import Case, elements
from kernelfuzz._core.errors import Fault, FullDevice, SetupError
from kernelfuzz._core.operation import Operation
from kernelfuzz._core.outcome import Outcome
from kernelfuzz._engine.execute import making, packing, sanitizer
from kernelfuzz._engine.execute.devices import driver
from kernelfuzz._engine.execute.exceptions import OUT_OF_MEMORY
from kernelfuzz._engine.execute.frames import innermost_own
from kernelfuzz._engine.execute.heartbeat import TICK
from kernelfuzz._engine.execute.messages import BRIEF, Extra, Job, Made, Ready, Source, Start, send
from kernelfuzz._engine.execute.process import OUTSIDE_SIGNALS, Process
from kernelfuzz._engine.execute.servers import ServerLost
from kernelfuzz._ops.registry import DEFINED, definition_of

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
# A process that is killed so many times in a row on one input is killed because of that input.
_KILLS = 3


class OutOfTime(KeyboardInterrupt):
    """The deadline has passed. Whatever keeps its findings after Ctrl-C then does so too."""


class _Lost(Exception):
    def __init__(self, fault: Fault, killed: bool = False, in_target: bool = True) -> None:
        self.fault, self.killed, self.in_target = fault, killed, in_target
        self.configs: dict[str, str] = {}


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
        loading_seconds: float = math.inf,
    ) -> None:
        """Another thread can set `over` to end a job in progress."""
        self._rivals = rivals
        self._over = over or threading.Event()
        self.op, self.target, self.device = op, target, device
        # An example may be random, so a worker gets the description that was inferred here.
        made_here = (defined := definition_of(op)) and (op.inferred_from or not defined.source)
        self._op_name = packing.pack(op, f"the operation {op.name}") if made_here else op.name
        self.history: deque[Source] = deque(maxlen=_HISTORY_CALLS)  # of the present process
        self.compile_seconds = 0.0
        self._variants: set[str] = set()  # that generated cases have launched, in any process
        self._alpha, self._jobs = alpha, 0
        self._process: Process | None = None
        self._announced: Source | None = None  # to that process
        self._small: tuple[Source | None, Made | None] = None, None  # the last that was made here
        self._fresh = True
        self._tool = ""  # of compute-sanitizer, under which the process runs
        self._sanitizer: sanitizer.Sanitizer | None = None
        self.kills = 0  # from outside, after which the job was run again
        self.deadline = time.monotonic() + loading_seconds  # a job that meets it is given up
        try:
            ready = self._start()
        except OutOfTime:
            late = f"{target} did not load within {loading_seconds:.0f} s: give it more --time"
            raise SetupError(late) from None
        self.deadline = math.inf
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
        self._announced = None
        return process.end() if process else (0, "")

    def run(
        self,
        source: Source,
        *,
        effort: float = 1,
        patience: float = 1,
        extras: Collection[Extra] = (),
        following: Source | None = None,
    ) -> Outcome:
        """`following` is made meanwhile, which saves time if that does come next."""
        if source.sanitizer and (why := sanitizer.why_unavailable(self.device)):
            return Outcome(skipped=why)
        if source.sanitizer != self._tool:
            self.stop()
            self._tool = source.sanitizer
        self._jobs += 1
        alpha = self._alpha / (self._jobs * (self._jobs + 1))  # these sum to the budget
        job, earlier = Job(source, alpha, effort, patience, extras, following), tuple(self.history)
        for kills in range(_KILLS):
            try:
                if kills:
                    self._repeat(earlier)
                outcome = self._run_once(job)
                self.kills += kills
                break
            except _Lost as lost:
                outcome = Outcome(lost.fault, configs=lost.configs)
                if not lost.killed:
                    break
                if not lost.in_target:  # as when a reference takes all the host's memory
                    outcome = Outcome(skipped=OUT_OF_MEMORY)
        return self._sanitizer.verdict(outcome) if self._sanitizer else outcome

    def check(self) -> None:
        """Raises if the run has to end now."""
        interrupts.check()
        if self._over.is_set():
            raise SetupError("the run is over")
        if time.monotonic() >= self.deadline:
            raise OutOfTime

    def _repeat(self, earlier: tuple[Source, ...]) -> None:
        """Bring a new process to where the killed one was, as a fault may need earlier calls."""
        for source in earlier:
            try:
                self._run_once(Job(source, alpha=1e-300, effort=BRIEF, patience=1))
            except _Lost:  # which must not be blamed on the input that is to come
                return

    def _run_once(self, job: Job) -> Outcome:
        self.check()
        if self._process is None:
            self._start()
        if not isinstance(job.source, Case) or elements(job.source.args) <= _HISTORY_ELEMENTS:
            self.history.append(job.source)
        small = job.following if job.following and making.is_small(job.following) else None
        made = self._small[1] if self._small[0] is job.source else None
        job = self._with_announcements(job, None if small else job.following)
        seconds, process = self.compile_seconds, self._process
        try:
            outcome: Outcome = self._ask(replace(job, made=made), lambda: self._make(small))
        except _Lost as lost:
            with contextlib.suppress(ValueError):  # there are none, or too many to fit
                lost.configs = json.loads(process.heartbeat["configs"].item()) if process else {}
            raise
        self._fresh = False
        if outcome.fault and outcome.fault.kind == "crash":  # the GPU context is lost
            self.stop()
        built = self.compile_seconds - seconds > _BUILD_SECONDS
        self.compile_seconds += outcome.compile_seconds
        compiled = max(self._new_code(job.source, outcome), int(built))
        return replace(outcome, compiled=compiled) if compiled else outcome

    def _with_announcements(self, job: Job, large: Source | None) -> Job:
        """The process keeps what it was told of until that comes, or until it is told of more."""
        is_due = job.source is self._announced
        following = None if large is self._announced else large
        self._announced = following or (None if is_due else self._announced)
        return replace(job, following=following, was_announced=is_due)

    def _make(self, small: Source | None) -> None:
        if small and small is not self._small[0]:
            self._small = small, making.made_by_the_parent(self.op, small)

    def _new_code(self, source: Source, outcome: Outcome) -> int:
        """A clock decides when shrinking has its turn, so its cases must not count."""
        new = set() if isinstance(source, Case) else outcome.variants.keys() - self._variants
        self._variants |= new
        return sum(outcome.variants[variant] for variant in new)

    def _start(self) -> Ready:
        for pause in _FULL_DEVICE_PAUSES:
            with contextlib.suppress(FullDevice):
                return self._start_once()
            for _ in range(math.ceil(pause / TICK)):
                self.check()
                time.sleep(TICK)
        return self._start_once()

    def _start_once(self) -> Ready:
        variables = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
        sources = (DEFINED[op].source for op in (self.op.name, *self._rivals) if op in DEFINED)
        own = tuple(filter(None, sources))
        where = (self.device, sys.path, str(Path.cwd()), variables)
        pickles = packing.pickles_of(self._op_name, self.target)
        start = Start(
            self._op_name, self.target, *where, self._rivals, own, pickles, self.op.bundled
        )
        for kills in range(_KILLS):
            self.check()
            try:
                self._process, self._fresh = Process(self.device, self.check, self._tool), True
                self._sanitizer = self._process.sanitizer
                with self._sanitizer.starting() if self._sanitizer else contextlib.nullcontext():
                    ready: Ready = self._ask(start)
            except ServerLost as lost:
                why, killed = str(lost), -lost.status in OUTSIDE_SIGNALS
            except _Lost as lost:
                why, killed = lost.fault.message, lost.killed
            else:
                self.kills += kills
                return ready
            if not killed:
                break
        raise SetupError(f"cannot import {self.target}: {why}")

    def _ask(self, message: object, meanwhile: Callable[[], None] = lambda: None) -> Any:
        process = self._process
        assert process is not None
        try:
            send(process.connection, message)
            meanwhile()
            self._wait(process)
            reply = process.connection.recv()
        except (EOFError, OSError):
            in_target = bool(process.heartbeat["limit"])
            status, log = self.stop()
            raise _Lost(_crash(status, log), -status in OUTSIDE_SIGNALS, in_target) from None
        except BaseException:  # an answer that is still to come would be taken for the next one's
            process.unwind()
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
        while not process.has_answered(TICK):
            self.check()
            if heartbeat["beats"] != beats:
                beats, silent, waited = int(heartbeat["beats"]), 0.0, 0.0
            waited += TICK
            limit = float(heartbeat["limit"])
            if limit and process.is_held_up():
                self.compile_seconds += TICK
            elif limit:
                silent += TICK
            place = heartbeat["place"].item().decode(errors="replace")
            seen = f"; last seen at {place}" if place else ""
            if limit and silent > limit + grace:
                message = f"no answer after {silent:.1f} s, compiling aside{seen}"
                raise _Lost(Fault("hang", "does not return", message))
            if waited > SETUP_SECONDS:
                doing = "loading, compiling or waiting for a build lock"
                raise SetupError(f"{self.target} has been {doing} for {waited:.0f} s{seen}")


def _signal_name(number: int) -> str:
    if signal.SIGRTMIN < number < signal.SIGRTMAX:
        return f"SIGRTMIN+{number - signal.SIGRTMIN}"
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")


def _crash(status: int, log: str) -> Fault:
    how = f"exits with status {status}" if status >= 0 else f"dies of {_signal_name(-status)}"
    trace = log.rpartition("Current thread")[2] if "Current thread" in log else ""
    place = innermost_own(re.findall(r'File "(.*)", line (\d+)', trace))
    return Fault("crash", how, f"the process {how}" + (f" at {place}" if place else ""))
