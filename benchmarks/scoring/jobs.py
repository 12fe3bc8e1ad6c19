"""Runs jobs side by side until a deadline, and keeps their results in a file of JSON lines."""

import json
import multiprocessing
import sys
import time
from collections import deque
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from pathlib import Path

from kernelfuzz._core.errors import SetupError


@dataclass(frozen=True)
class Run:
    device: str
    results: Path
    deadline: float

    def is_over(self):
        return time.time() >= self.deadline

    def record(self, **result):
        with self.results.open("a") as file:
            file.write(json.dumps(result) + "\n")
        print(*(f"{value}"[:160] for value in result.values()), sep="  ", file=sys.stderr)

    def recorded(self):
        lines = self.results.read_text().splitlines() if self.results.exists() else []
        return [json.loads(line) for line in lines]


class Spoilt(Exception):
    """The job has recorded its result, but its process cannot take another."""


def chosen(kernels, names):
    """Of those with an `op` and a `name`."""
    for name in names:
        if not any(name in f"{kernel.op} {kernel.name}" for kernel in kernels):
            raise SetupError(f"no operation or kernel has {name!r} in its name")
    return [k for k in kernels if not names or any(name in f"{k.op} {k.name}" for name in names)]


def run_all(run, jobs, count, on_death=lambda job: None):
    """Each of `count` lanes has a process of its own, so that a crash costs only one job."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["scoring.faults", "scoring.alarms"])
    waiting = deque(jobs)

    def lane(_):
        while waiting and not run.is_over():
            with ProcessPoolExecutor(1, context) as process:
                while (job := _next(waiting)) and not run.is_over():
                    try:
                        process.submit(job).result()
                    except Spoilt:
                        break
                    except BrokenProcessPool:
                        on_death(job)
                        break
                    except Exception as error:  # the tables will show what is missing
                        print(f"not measured: {job.args[1:]}: {error!r}", file=sys.stderr)
                        break

    with ThreadPoolExecutor(count) as lanes:
        list(lanes.map(lane, range(count)))


def _next(waiting):
    try:
        return waiting.popleft()
    except IndexError:
        return None


def table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        yield f"| {' | '.join(map(str, row))} |"
