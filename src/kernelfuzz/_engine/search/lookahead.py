"""Compiles for the coming shapes on spare cores.

A kernel that compiles for each width would leave a run a dozen shapes a minute. So spare workers
try one spec of each coming group, only to fill Triton's cache on disk; once something fails, they
also try the small shapes that shrinking will want. What they see is dropped: the run's own worker
still judges every case, in order.
"""

import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait

from kernelfuzz._core.errors import SetupError, Skip
from kernelfuzz._core.legality import is_legal
from kernelfuzz._engine.execute.heartbeat import TICK
from kernelfuzz._engine.execute.worker import Worker
from kernelfuzz._engine.search.reductions import landing_shapes
from kernelfuzz._engine.search.shrink import HASTY, as_case
from kernelfuzz._engine.search.stream import CaseSpec

_MOST_HELPERS = 8  # each holds a GPU context
_WORTH_IT_SECONDS = 2  # of compiling
_QUICK_TO_SHRINK = 2**21  # elements
_QUIET_GROUPS = 32  # after so many without compiling, the helpers rest


def spare_cores() -> int:
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
    return min(len(os.sched_getaffinity(0)) // workers - 2, _MOST_HELPERS)


def looking_ahead(
    worker: Worker, groups: Iterator[list[CaseSpec]], helpers: int, shrinking: Callable[[], bool]
) -> Generator[list[CaseSpec], None, None]:
    """The same groups, each held back until it has been tried. Close it to end the helpers."""
    over, local, started = threading.Event(), threading.local(), list[Worker]()

    def warm(spec: CaseSpec) -> None:
        with contextlib.suppress(SetupError, Skip):  # the run's own worker will meet it too
            if not hasattr(local, "helper"):
                local.helper = Worker(worker.op, worker.target, worker.device, 1e-300, over)
                started.append(local.helper)
            if shrinking() and worker.op.work(spec.shape) <= _QUICK_TO_SHRINK:
                for case in landing_shapes(worker.op, worker.contract, as_case(spec)):
                    if is_legal(worker.op, worker.contract, case):
                        local.helper.run(case, effort=0, patience=HASTY)
            local.helper.run(spec, effort=0, patience=HASTY)

    coming: deque[tuple[list[CaseSpec], Future[None] | None]] = deque()
    pool = ThreadPoolExecutor(helpers)
    compiled, quiet = 0.0, 0
    try:
        for group in groups:
            total = sum(one.compile_seconds for one in (worker, *started))
            # A short wait for a helper is no sign of compiling.
            compiled, quiet = total, 0 if total >= compiled + TICK else quiet + 1
            busy = compiled > _WORTH_IT_SECONDS and quiet < _QUIET_GROUPS
            coming.append((group, pool.submit(warm, group[0]) if busy and group else None))
            while len(coming) > (3 * helpers if busy else 0):
                due, warmed = coming.popleft()
                if warmed and not warmed.done():
                    since = time.monotonic()
                    while wait([warmed], TICK).not_done:
                        worker.check()
                    warmed.result()
                    worker.compile_seconds += time.monotonic() - since
                yield due
    finally:
        over.set()
        pool.shutdown(cancel_futures=True)
        for helper in started:
            helper.stop()
