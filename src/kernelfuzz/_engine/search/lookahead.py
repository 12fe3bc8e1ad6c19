"""Compiles for the coming shapes on spare cores.

A kernel that compiles for each width would leave a run a dozen shapes a minute. So helpers try one
spec of each coming group, and the next steps of a shrink, only to fill Triton's cache on disk. What
they see is dropped: the run's own worker still judges every case, in order. Since it holds the
coming groups, it can also say which case is next, with or without helpers.
"""

import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field

from kernelfuzz._core.case import Case
from kernelfuzz._core.errors import SetupError
from kernelfuzz._engine.execute.heartbeat import TICK
from kernelfuzz._engine.execute.messages import Source
from kernelfuzz._engine.execute.worker import Worker
from kernelfuzz._engine.search.shrink import HASTY
from kernelfuzz._engine.search.stream import CaseSpec

_MOST_HELPERS = 8  # each holds a GPU context
_WORTH_IT_SECONDS = 2  # of compiling
_QUIET_GROUPS = 32  # after so many without compiling, the helpers rest
_GROUPS_AHEAD = 6  # for each helper, so that it has work while the worker shrinks


def spare_cores() -> int:
    """Beside that of the worker. Its parent mostly waits."""
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
    return min(len(os.sched_getaffinity(0)) // workers - 1, _MOST_HELPERS)


@dataclass(frozen=True, eq=False)
class Task:
    source: Source
    tried: threading.Event = field(default_factory=threading.Event)


class Lookahead:
    """The helpers start as soon as the worker has compiled for a while, even inside one case."""

    def __init__(self, worker: Worker, helpers: int) -> None:
        self._worker = worker
        self._threads = [threading.Thread(target=self._help, daemon=True) for _ in range(helpers)]
        self._helpers: list[Worker] = []
        self._over = threading.Event()
        self._coming = deque[tuple[list[CaseSpec], Task | None]]()
        # On a CPU the pace may change, so there a group cannot be drawn before its turn.
        self._depth = _GROUPS_AHEAD * max(helpers, worker.device != "cpu")
        self._tasks, self._lock = deque[Task](), threading.Lock()  # that guards their removal
        self._compiled, self._quiet = 0.0, 0  # seconds in all, and groups since those last grew

    def of(self, groups: Iterator[list[CaseSpec]]) -> Generator[list[CaseSpec], None, None]:
        """The same groups, each held back while a helper is at it. Close it to end the helpers."""
        for thread in self._threads:
            thread.start()
        try:
            for group in groups:
                self._coming.append((group, task := Task(group[0]) if group else None))
                self._tasks.extend([task] if task else [])
                if len(self._coming) > self._depth:
                    self._note_progress()
                    due, task = self._coming.popleft()
                    if task:
                        self._settle(task)
                    yield due
        finally:
            self._over.set()
            for thread in self._threads:
                thread.join()

    def upcoming(self) -> CaseSpec | None:
        """The first case that `of` has yet to yield."""
        return next((group[0] for group, _ in self._coming if group), None)

    def prepare(self, spec: CaseSpec) -> Callable[[], None]:
        """Put it before the groups. Call the result when its turn has come."""
        self._tasks.appendleft(task := Task(spec))
        return lambda: self._settle(task)

    def first(self, cases: Iterable[Case]) -> list[Task]:
        """These come before the groups, if helpers are at work. `drop` the result when done."""
        tasks = [Task(case) for case in cases] if self._is_busy() else []
        self._tasks.extendleft(reversed(tasks))
        return tasks

    def is_at_work_on(self, tasks: Iterable[Task]) -> bool:
        return self._is_busy() and not all(task.tried.is_set() for task in tasks)

    def drop(self, tasks: Iterable[Task]) -> None:
        for task in tasks:
            self._withdraw(task)

    def _note_progress(self) -> None:
        total = sum(one.compile_seconds for one in (self._worker, *self._helpers))
        # A short wait for a helper is no sign of compiling.
        self._quiet = 0 if total >= self._compiled + TICK else self._quiet + 1
        self._compiled = total

    def _is_busy(self) -> bool:
        compiles = self._worker.compile_seconds > _WORTH_IT_SECONDS and self._quiet < _QUIET_GROUPS
        has_helpers = any(thread.is_alive() for thread in self._threads)
        return compiles and has_helpers and not self._over.is_set()

    def _withdraw(self, task: Task) -> bool:
        """Unless a helper has begun it."""
        with self._lock:
            if waits := task in self._tasks:
                self._tasks.remove(task)
        return waits

    def _settle(self, task: Task) -> None:
        """Wait for the helper that has begun it, or else leave it to the worker."""
        if self._withdraw(task):
            return
        since = time.monotonic()
        while not task.tried.wait(TICK):
            self._worker.check()
        self._worker.compile_seconds += time.monotonic() - since

    def _help(self) -> None:
        while not self._is_busy():
            if self._over.wait(TICK):
                return
        op, target, device = self._worker.op, self._worker.target, self._worker.device
        # The run's own worker will meet a set-up error too, and the main thread an interruption.
        with (
            contextlib.suppress(SetupError, KeyboardInterrupt),
            Worker(op, target, device, 1e-300, self._over) as own,
        ):
            self._helpers.append(own)
            while not self._over.is_set():
                with self._lock:
                    task = self._tasks.popleft() if self._tasks and self._is_busy() else None
                if task is None:
                    self._over.wait(TICK)
                    continue
                try:
                    with contextlib.suppress(SetupError):
                        own.run(task.source, effort=0, patience=HASTY)
                finally:
                    task.tried.set()
