"""Runs the programs of a launch in another order, or holds one up, as a GPU may.

Each program has a thread, so that it can be paused, but only one runs at a time. One that waits
for another, at a lock or a flag, gives way. So a kernel that ends on a GPU ends here too.
"""

import random
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from kernelfuzz._engine.execute.conflicts import Program

Launch = tuple[str, int]  # a kernel's name, and how often the call has launched it before


@dataclass(frozen=True)
class Delay:
    """`program` stops short of one of its accesses, and goes on when `until` has ended."""

    launch: Launch
    program: Program
    access: int
    until: Program


Schedule = Delay | Literal["reversed", "shuffled"]


class _Abandoned(BaseException):
    """Unwinds a paused program, when another has raised."""


class _Thread:
    def __init__(self, program: Program, body: Callable[[], None]) -> None:
        self.program, self.accesses, self.turn_ends = program, 0, 0
        self.ended = self.delayed = self._abandoned = False
        self._error: BaseException | None = None
        self._go, self._stopped = threading.Semaphore(0), threading.Semaphore(0)
        threading.Thread(target=self._main, args=[body], daemon=True).start()

    def _main(self, body: Callable[[], None]) -> None:
        try:
            self._go.acquire()
            body()
        except BaseException as error:
            self._error = error
        self.ended = True
        self._stopped.release()

    def resume(self) -> None:
        """Returns when it pauses or ends."""
        self._go.release()
        self._stopped.acquire()
        if self._error and not self._abandoned:
            raise self._error

    def pause(self) -> None:
        self._stopped.release()
        self._go.acquire()
        if self._abandoned:
            raise _Abandoned

    def abandon(self) -> None:
        self._abandoned = True
        self._go.release()


class Scheduler:
    """Of one launch. A program that makes over `patience` accesses in a turn is taken to wait."""

    def __init__(
        self,
        schedule: Schedule,
        patience: int,
        body: Callable[[], None],
        switch: Callable[[Program, bool], None],
    ) -> None:
        """`switch` is told which program runs next, and whether that is its start."""
        self._schedule, self._patience = schedule, patience
        self._body, self._switch = body, switch
        self._random = random.Random(0)
        self._unfinished: list[_Thread] = []
        self._running: _Thread | None = None

    def before_access(self) -> None:
        """Called in the running program's thread."""
        thread, delay = self._running, self._schedule
        assert thread is not None
        thread.accesses += 1
        here = thread.program, thread.accesses
        thread.delayed = isinstance(delay, Delay) and (delay.program, delay.access) == here
        if thread.delayed or thread.accesses > thread.turn_ends:
            thread.pause()

    def run(self, programs: Sequence[Program]) -> None:
        pending = deque(reversed(programs) if self._schedule == "reversed" else programs)
        if self._schedule == "shuffled":
            pending = deque(self._random.sample(programs, len(programs)))
        try:
            self._as_planned(pending)
            # What is waited for is nearly always an earlier program, so the rest run in order.
            pending = deque(sorted(pending))
            while self._unfinished or pending:
                for thread in list(self._unfinished):
                    self._give_turn(thread)
                if pending:
                    self._start(pending.popleft())
        finally:
            for thread in self._unfinished:
                thread.abandon()

    def _as_planned(self, pending: deque[Program]) -> None:
        """Until a program waits."""
        while pending and all(thread.delayed for thread in self._unfinished):
            self._start(program := pending.popleft())
            if isinstance(self._schedule, Delay) and program == self._schedule.until:
                return

    def _start(self, program: Program) -> None:
        self._unfinished.append(thread := _Thread(program, self._body))
        self._give_turn(thread)

    def _give_turn(self, thread: _Thread) -> None:
        # With turns of one length, a program might hold a lock whenever it is paused.
        thread.turn_ends = thread.accesses + self._patience + self._random.randrange(4, 12)
        self._running = thread
        self._switch(thread.program, thread.accesses == 0)
        thread.resume()
        if thread.ended:
            self._unfinished.remove(thread)
