"""Fuzzes each trial from its reference and example, and prints a line for each and its findings.

python benchmarks/real_kernels/fuzz.py --device cuda --jobs 8 --seconds 30 [liger.rms_norm ...]
"""

import argparse
import multiprocessing
import os
import time
from functools import partial
from pathlib import Path

from trials import TRIALS

from kernelfuzz._core.errors import SetupError
from kernelfuzz._engine.execute.devices import resolve_device
from kernelfuzz._engine.execute.worker import Worker
from kernelfuzz._engine.search.budget import DEFAULT_ALPHA, Budget
from kernelfuzz._engine.search.campaign import fuzz
from kernelfuzz._report import text


def run(options: argparse.Namespace, trial) -> str:
    end, device = time.monotonic() + options.seconds, resolve_device(options.device)
    try:
        with Worker(trial.operation(), trial.target(options.bare), device, DEFAULT_ALPHA) as worker:
            left = end - time.monotonic()
            budget = Budget(options.cases, wall_seconds=left, shrink_seconds=left / 4, strict=True)
            report = fuzz(worker, options.seed, budget, options.corpus / str(trial))
    except SetupError as error:
        return f"{trial}: {error}"
    lines = [*map(text.finding_text, report.findings), *text.remarks(report), *report.errors]
    return "\n    ".join([f"{trial}: {text.verdict(report)}", *"\n".join(lines).splitlines()])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="of trials or libraries; by default all")
    parser.add_argument("--device")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", type=int, default=10_000)
    parser.add_argument("--seconds", type=float, default=30, help="for each, loading included")
    parser.add_argument("--bare", action="store_true", help="leave out each kernel's contract")
    parser.add_argument("--corpus", type=Path, default=Path(".kernelfuzz"), help="for the findings")
    given = parser.parse_args()
    chosen = [one for one in TRIALS if not given.names or {one.library, str(one)} & {*given.names}]
    # A run shares the spare cores, on which it compiles ahead, with this many others.
    os.environ.setdefault("PYTEST_XDIST_WORKER_COUNT", str(given.jobs))
    with multiprocessing.get_context("fork").Pool(given.jobs) as pool:
        for lines in pool.imap_unordered(partial(run, given), chosen):
            print(lines, flush=True)
