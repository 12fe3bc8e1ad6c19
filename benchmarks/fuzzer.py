"""Times the fuzzer itself: python benchmarks/fuzzer.py [SECTION...] [--device D] [--minutes M]"""

import argparse
import contextlib
import itertools
import math
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from peers import PEERS

from kernelfuzz._engine.execute.devices import environment, resolve_device
from kernelfuzz._engine.execute.worker import Worker
from kernelfuzz._engine.search import stream
from kernelfuzz._engine.search.budget import DEFAULT_ALPHA, Budget, Shard
from kernelfuzz._engine.search.campaign import fuzz
from kernelfuzz._ops.catalogue import find_operation

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from targets.catalogue import MODULES, listed

_WORKERS, _SMALL_CASES = 6, 1500
_RUNNER_CORES, _COLD_SECONDS = 4, 120
_VLLM = PEERS / "vllm-0.35.0"
_ANY_SIZE = stream.Pace(cases=6, allowance=2**40, largest=2**40, deepest=1)


def _worker(target, device, op="top_k_top_p"):
    return Worker(find_operation(op), target, device, DEFAULT_ALPHA)


def _small_run(worker, shard):
    """Its report, and whether it compiled anything."""
    compiled = []
    worker.compile_seconds = 0  # or the run would start helpers to compile ahead
    options = {"shard": shard, "on_outcomes": lambda _, its: compiled.append(its[0].compiled)}
    with tempfile.TemporaryDirectory() as corpus:
        report = fuzz(worker, 0, Budget(cases=_SMALL_CASES), Path(corpus), **options)
    assert (report.findings, report.errors) == ([], [])
    return report, any(compiled)


def _small_rate(device, shard, together):
    with _worker("subjects:small", device) as worker:
        # A run that compiles stays longer with each shape, so it does not warm the later ones.
        while _small_run(worker, shard)[1]:
            pass
        together.wait()
        report, _ = _small_run(worker, shard)
    return report.cases, report.seconds


def small(options):
    for count in (_WORKERS, 1):
        context = multiprocessing.get_context("spawn")
        with context.Manager() as manager, context.Pool(count) as pool:
            barrier = manager.Barrier(count)
            jobs = [(options.device, Shard(n + 1, count), barrier) for n in range(count)]
            cases, seconds = zip(*pool.starmap(_small_rate, jobs, chunksize=1), strict=True)
        yield f"small cases, {count} worker(s): {sum(cases) / max(seconds):.0f} a second"


def production(options):
    for target, count in (("production", 30), ("ten_times", 3)):
        with tempfile.NamedTemporaryFile("r") as peak:
            os.environ["PEAK_FILE"] = peak.name
            with _worker(f"subjects:{target}", options.device) as worker:
                groups = stream.specs(worker.op, worker.contract, 0, lambda: _ANY_SIZE)
                specs = list(itertools.islice((group[0] for group in groups), count))
                for spec in {(spec.shape["k"], spec.shape["p"]): spec for spec in specs}.values():
                    worker.run(spec)
                started = time.monotonic()
                for spec, following in itertools.zip_longest(specs, specs[1:]):
                    outcome = worker.run(spec, following=following)  # as a search does
                    assert (outcome.fault, outcome.skipped) == (None, None)
                logits = spec.shape["B"] * spec.shape["V"]
                rate = count * logits / (time.monotonic() - started)
            times = int(peak.read()) / (4 * logits)
        shape = f"{spec.shape['B']} × {spec.shape['V']}"
        yield f"{shape}: {rate:.3g} logits a second, at most {times:.1f} times the input in memory"


def restart(options):
    with _worker("subjects:small", options.device) as worker:
        spec = next(g[0] for g in stream.specs(worker.op, worker.contract, 0, lambda: _ANY_SIZE))
        times = []
        for _ in range(6):
            started = time.monotonic()
            worker.stop()
            worker.run(spec)
            times.append(time.monotonic() - started)
    yield f"from ending a worker to the next verdict: {statistics.median(times[1:]):.2f} s"


def _shrink_seconds(op, target, device):
    begun = {}

    def note(report, activity):
        if activity == "shrinking":
            begun.setdefault("at", time.monotonic() - worker.compile_seconds)

    with _worker(target, device, op) as worker, tempfile.TemporaryDirectory() as corpus:
        fuzz(worker, 0, Budget(seconds=10), Path(corpus), stop_at_first=True, on_progress=note)
        return time.monotonic() - worker.compile_seconds - begun["at"] if begun else None


def shrinking(options):
    """The first faulty kernel of each operation in the tests."""
    times = [
        _shrink_seconds(
            op, f"targets.{module}:{next(iter(listed(module, 'FAULTY')))}", options.device
        )
        for op, module in MODULES.items()
        if op != "tuned_lookup"  # it has no tensors
    ]
    found = [seconds for seconds in times if seconds is not None]
    yield (
        f"shrinking and confirming {len(found)} faults, compiling aside: "
        f"median {statistics.median(found):.1f} s, longest {max(found):.1f} s"
    )


def _seconds_of_python(*words):
    times = []
    for _ in range(5):
        started = time.monotonic()
        subprocess.run([sys.executable, *words], capture_output=True, check=True)
        times.append(time.monotonic() - started)
    return statistics.median(times)


def startup(options):
    yield f"kernelfuzz --help: {_seconds_of_python('-m', 'kernelfuzz', '--help'):.2f} s"
    imports = _seconds_of_python("-c", "import torch, triton")
    words = ("top_k_top_p", "--cases=1", "--seed=0", f"--device={options.device}")
    run = _seconds_of_python("-m", "kernelfuzz", "run", *words)
    yield f"one case: {run:.2f} s, or {run / imports:.2f} times the import of torch and Triton"


@contextlib.contextmanager
def _on_a_cold_runner(device, seed, *words):
    """The lines that a run on vLLM's masking prints, with few cores and an empty Triton cache."""
    if not _VLLM.exists():
        sys.exit("first run: python benchmarks/peers.py vllm==0.35.0")
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:_RUNNER_CORES]))
    command = ["taskset", "-c", cores, sys.executable, "-m", "kernelfuzz", "run", "top_k_top_p"]
    command += ["--target=vllm.triton", f"--device={device}", f"--seed={seed}", *words]
    path = os.pathsep.join(filter(None, [str(_VLLM), os.environ.get("PYTHONPATH")]))
    with tempfile.TemporaryDirectory() as scratch:
        variables = os.environ | {"PYTHONPATH": path, "TRITON_CACHE_DIR": f"{scratch}/triton"}
        command.append(f"--corpus={scratch}/corpus")
        with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as run:
            yield run.stdout


def _seconds_to_a_finding(device, seed):
    started, seconds = time.monotonic(), math.inf
    with _on_a_cold_runner(device, seed, "-x") as lines:
        for line in lines:
            assert "not confirmed" not in line
            if line.startswith("  problem"):
                seconds = min(seconds, time.monotonic() - started)
    return seconds


def first_finding(options):
    times = [_seconds_to_a_finding(options.device, seed) for seed in options.seeds]
    each = ", ".join(f"{seconds:.1f}" for seconds in times)
    yield f"from the command to a shrunk finding: median {statistics.median(times):.1f} s ({each})"


def cold(options):
    with _on_a_cold_runner(options.device, options.seeds[0], f"--time={_COLD_SECONDS}") as lines:
        *_, verdict = lines
    yield f"with an empty cache: {verdict.strip()}"


def endurance(options):
    """The memory of this process and its worker, as the least of each tenth of the run."""
    tenths, started, seconds = {}, time.monotonic(), 60 * options.minutes

    def note(report, activity):
        if report.cases % 50 == 0:
            family = [psutil.Process(), *psutil.Process().children(recursive=True)]
            used = sum(process.memory_info().rss for process in family) >> 20
            tenth = int(10 * (time.monotonic() - started) / seconds)
            tenths[tenth] = min(tenths.get(tenth, used), used)

    with (
        _worker("targets.masks:reference", options.device) as worker,
        tempfile.TemporaryDirectory() as corpus,
    ):
        report = fuzz(worker, 0, Budget(wall_seconds=seconds), Path(corpus), on_progress=note)
    yield f"{report.cases} cases in {options.minutes} minutes, MiB: {list(tenths.values())}"


SECTIONS = {
    section.__name__: section
    for section in (small, production, first_finding, cold, restart, shrinking, startup, endurance)
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(SECTIONS)}; default: all")
    parser.add_argument("--device")
    parser.add_argument("--minutes", type=float, default=10, help="for endurance")
    parser.add_argument(
        "--seeds", type=int, nargs="+", default=range(5), help="for first_finding; cold takes one"
    )
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"there is no section {unknown.pop()}")
    options.device = resolve_device(options.device)
    print(environment(options.device))
    for name in options.sections or SECTIONS:
        for line in SECTIONS[name](options):
            print(line, flush=True)


if __name__ == "__main__":
    main()
