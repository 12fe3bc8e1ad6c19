"""Measures the sampling verdict: `power` and `speed` on a GPU, `calibration` anywhere.

python benchmarks/sampling.py power speed calibration
"""

import sys
import time
from pathlib import Path

import torch

from kernelfuzz._core.case import Case
from kernelfuzz._engine.execute.devices import resolve_device
from kernelfuzz._engine.execute.worker import Worker
from kernelfuzz._engine.search.budget import DEFAULT_ALPHA
from kernelfuzz._engine.search.stream import GPU
from kernelfuzz._ops.catalogue import find_operation

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from simulation import alarms
from targets import samplers

SAMPLE = find_operation("sample")
SEEDS = 5


def zipf(width):
    return -torch.arange(1, width + 1).log()[None]


def gaussian(width):
    return 0.5 * torch.randn(1, width, generator=torch.Generator().manual_seed(0))


def arguments(logits, k=None, p=None):
    k = None if k is None else torch.tensor([k], dtype=torch.int32)
    return {"logits": logits, "k": k, "p": None if p is None else torch.tensor([p])}


def timed(target, args, effort):
    """After one call, which loads and compiles. Each job has the level of a run's 10,000th."""
    with Worker(SAMPLE, target, resolve_device(None), DEFAULT_ALPHA / 10_000**2) as worker:
        worker.run(Case({**args, "seed": 0}), effort=1 / 16)
        for seed in range(1, SEEDS + 1):
            started = time.perf_counter()
            outcome = worker.run(Case({**args, "seed": seed * 2**20}), effort=effort)
            yield time.perf_counter() - started, outcome


def power():
    nucleus = arguments(zipf(1000), k=50)
    for fault, args in (
        ("biased_by_a_hundredth", nucleus),
        ("never_draws_the_boundary", nucleus),
        ("sixteen_bit_noise", arguments(gaussian(32000))),
        ("rows_share_noise", nucleus),
    ):
        runs = list(timed(f"targets.samplers:{fault}", args, effort=GPU.deepest))
        caught = [o.fault for _, o in runs if o.fault and o.fault.kind == "distribution"]
        print(f"{fault}: caught {len(caught)} of {SEEDS}, slowest {max(s for s, _ in runs):.2f} s")
        print("   ", caught[0].message if caught else runs[0][1])


def speed():
    for width in (50, 1000):
        runs = list(timed("bundled", arguments(zipf(width), p=0.9), effort=width / 16))
        rate = sum(outcome.power.draws for _, outcome in runs) / sum(seconds for seconds, _ in runs)
        print(f"V={width}: {rate:.2g} draws a second, bias {runs[0][1].power.bias:.2g}")


def calibration(runs=1000):
    torch.set_num_threads(1)
    for name, sampler, args in (
        ("Zipf, k=50", samplers.inverse_cdf, arguments(zipf(64), k=50)),
        ("two tokens", samplers.inverse_cdf, arguments(zipf(2))),
        ("rare tokens", samplers.gumbel, arguments(4 * zipf(100))),
        ("ties across k", samplers.sorted_probabilities, arguments(zipf(16).round(), k=7)),
    ):
        for alpha in (0.05, 0.01):
            count = alarms(sampler, args, alpha, runs, effort=1 / 4)
            print(f"{name}: {count} false alarms in {runs} runs at level {alpha}", flush=True)


if __name__ == "__main__":
    for part in sys.argv[1:]:
        {"power": power, "speed": speed, "calibration": calibration}[part]()
