"""Checks that derived bounds accuse no right evaluation, and measures what deriving them costs.

python benchmarks/bounds.py compositions --cases 20000 --seconds 600
python benchmarks/bounds.py references --cases 100000 --seconds 90 --out references.json
python benchmarks/bounds.py cost
"""

import contextlib
import itertools
import json
import multiprocessing
import os
import queue
import random
import sys
import time
import traceback
from collections import Counter
from pathlib import Path

import click
import torch
from torch.utils._pytree import tree_leaves

from kernelfuzz._core.bounds.derive import derive

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from core.bounds import compositions, references
from core.bounds.hostile import DTYPES, drawer

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH = 40  # cases between two waits for the device, which all workers share


def sharpness(bound):
    return Counter(
        elements=bound.value.numel(),
        unjudged=int(bound.unjudged.sum()),
        too_wide=int(bound.too_wide().sum()),
    )


def composition_batches(worker, workers, device):
    for batch in itertools.count(worker, workers):
        counts, notes = Counter(), []
        for seed in range(batch * BATCH, (batch + 1) * BATCH):
            bound, alarms = compositions.check(seed)
            counts += sharpness(bound) + Counter(cases=1, false_alarms=len(alarms))
            notes += alarms
        yield counts, notes


def to(device, tensors):
    return [each.to(device, non_blocking=True, copy=True) for each in tensors]


def reference_batch(name, kernels, dtype, shape, seeds, device):
    """Bounds are derived on the CPU, and now and then on the device as well."""
    function, maker = references.REFERENCES[name]
    counts, notes, judged = Counter(), [], []
    for seed in seeds:
        args = maker(drawer(random.Random(seed), dtype), *shape)
        outputs = {}
        for way, kernel in kernels.items():
            given = to(device, args)
            outputs[way] = to("cpu", tree_leaves(kernel(*given))), to("cpu", given)
        judged.append((seed, derive(function, args, {}), outputs))
        if device != "cpu" and seed % (7 * BATCH) == 0:
            judged.append((seed, derive(function, tuple(to(device, args)), {}), outputs))
            counts["derived_on_device"] += 1
    if device != "cpu":
        torch.cuda.synchronize()
    for seed, derivation, outputs in judged:
        bounds = [*tree_leaves(derivation.returned), *derivation.updated.values()]
        counts += sharpness(bounds[0])
        for way, (returned, given) in outputs.items():
            results = [*returned, *(given[position] for position in derivation.updated)]
            for bound, output in zip(bounds, results, strict=True):
                if bound.outside(output).any():
                    counts["false_alarms"] += 1
                    ratios = bound.ratio(output).flatten()
                    at = int(ratios.argmax())
                    notes.append(
                        f"{name}, {way}, {dtype}, {shape}, seed {seed}: element {at} is "
                        f"{output.flatten()[at].item()}, not {bound.value.flatten()[at].item()}; "
                        f"{ratios[at].item():.3g} times its bound, derived on {bound.low.device}"
                    )
    return counts + Counter({f"{way}_cases": len(seeds) for way in kernels}), notes


def reference_batches(worker, workers, device):
    """Each reference is compiled for one dtype and shape. One batch in 8 has others, eagerly."""
    # Each of these would need a term: they are less precise than the reference as it is written.
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    names = list(references.REFERENCES)
    own = range(worker % len(names), len(names), workers)
    compiled = {
        each: torch.compile(references.REFERENCES[names[each]][0], dynamic=False) for each in own
    }
    chance = random.Random(worker)
    for turn, each in enumerate(itertools.cycle(own)):
        kernels = {"eager": references.REFERENCES[names[each]][0]}
        if turn // len(own) % 8 and each in compiled:
            kernels["compiled"] = compiled[each]
            dtype, shape = DTYPES[2 - each % 3], (5, (66, 130, 256, 514)[each % 4])
        else:
            dtype = chance.choice(DTYPES)
            shape = chance.choice([1, 3, 17]), chance.choice([2, 10, 64, 130, 1026])
        first = (turn * workers + worker) * BATCH
        try:
            counts, notes = reference_batch(
                names[each], kernels, dtype, shape, range(first, first + BATCH), device
            )
        except Exception:
            if "compiled" in kernels:
                del compiled[each]
            counts, notes = Counter(errors=1), [f"{names[each]}: {traceback.format_exc()[-1200:]}"]
        yield counts + Counter(cases=counts["compiled_cases"]), notes


def work(batches, worker, workers, device, results):
    torch.set_num_threads(1)
    for result in batches(worker, workers, device):
        results.put(result)


def run_pool(batches, cases, seconds, workers, device, out):
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # every core has a worker already
    start, context = time.monotonic(), multiprocessing.get_context("spawn")
    results, counts, notes, shown = context.Queue(), Counter(), {}, 0.0
    pool = [
        context.Process(target=work, args=(batches, each, workers, device, results), daemon=True)
        for each in range(workers)
    ]
    for process in pool:
        process.start()
    done = False
    while not done:
        with contextlib.suppress(queue.Empty):
            more, new = results.get(timeout=0.5)
            counts += more
            for note in new:  # a few of each kind, so that one cannot crowd the others out
                kind = notes.setdefault(note.split(",")[0], [])
                kind += [note][: 6 - len(kind)]
        elapsed = time.monotonic() - start
        dead = sum(not process.is_alive() for process in pool)
        done = counts["cases"] >= cases or elapsed >= seconds or dead == workers
        if done or elapsed - shown > 5:
            shown = elapsed
            state = {"seconds": round(elapsed), "dead_workers": dead, "false_alarms": 0, **counts}
            print(json.dumps(state), flush=True)
            if out:
                out.write_text(json.dumps(state | versions(device) | {"notes": notes}, indent=1))
    for process in pool:
        process.kill()
    print(*itertools.chain(*notes.values()), sep="\n")
    sys.exit(bool(notes or dead or counts["cases"] < cases))


def versions(device):
    card = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    return {"torch": torch.__version__, "device": card}


@click.group(help=__doc__)
def main():
    pass


def pool_command(name, batches, summary):
    @main.command(name, help=summary)
    @click.option("--cases", default=100_000, help="Stop after this many.")
    @click.option("--seconds", default=90.0, help="Or after this long, compiling included.")
    @click.option("--workers", default=min(len(os.sched_getaffinity(0)), 16))
    @click.option("--device", default=DEVICE)
    @click.option("--out", type=Path, help="A JSON file of the counts, rewritten as they grow.")
    def command(**options):
        run_pool(batches, **options)


pool_command("compositions", composition_batches, "Random programs, evaluated in five ways.")
pool_command("references", reference_batches, "Realistic references, eager and compiled.")


# Each reference, its usual number of rows, and the shapes of its arguments for that number.
COSTS = {
    "rms_norm": (512, lambda rows: [(rows, 4096), (4096,)]),
    "swiglu": (256, lambda rows: [(rows, 2 * 14336)]),
    "softmax": (64, lambda rows: [(rows, 32000)]),
    "rope": (512, lambda rows: [(rows, 32, 128), rows, (rows, 128)]),
    "quantise_fp8": (512, lambda rows: [(rows, 4096)]),
    "gemm": (128, lambda rows: [(rows, 4096), (4096, 4096)]),
    "attention": (4, lambda heads: [(1, heads, 512, 128)] * 3),
    "fused_attention": (4, lambda heads: [(1, heads, 512, 128)] * 3),
}


class InFloat64(torch.overrides.TorchFunctionMode):
    """Keeps a reference's own `.float()` from leaving float64."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        return (torch.Tensor.double if func is torch.Tensor.float else func)(*args, **kwargs or {})


def seconds_of(call, device):
    """The best of 20 calls on a GPU. On a CPU it is of three, in this process's own time."""
    clock, times = time.perf_counter if device == "cuda" else time.process_time, []
    for _ in range(20 if device == "cuda" else 3):
        start = clock()
        call()
        torch.get_device_module(device).synchronize()
        times.append(clock() - start)
    return min(times)


def peak_bytes(call, device):
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    events = [each for each in profile.kineto_results.events() if each.name() == "[memory]"]
    events.sort(key=lambda each: each.start_ns())
    return max(itertools.accumulate(each.nbytes() for each in events))


def compare_costs(function, args, device):
    def in_float64():
        with InFloat64():
            function(*(each.double() if each.is_floating_point() else each for each in args))

    calls = (in_float64, lambda: derive(function, args, {}))
    plain, ours = (seconds_of(call, device) for call in calls)
    less, more = (peak_bytes(call, device) for call in calls)
    return (
        f"{ours * 1e3:.2f} ms | {ours / plain:.1f}× | {more / 2**20:.0f} MiB | {more / less:.1f}×"
    )


@main.command()
@click.option("--device", default=DEVICE)
@click.option("--scale", "scales", default=[1, 10], multiple=True, help="Times the usual size.")
@click.argument("names", nargs=-1, type=click.Choice(list(COSTS)))
def cost(device, scales, names):
    """Time and peak memory in bf16, beside the same reference in float64."""
    torch.set_num_threads(1)
    print(versions(device))
    print("| Reference | First argument | Time | Of float64's | Memory | Of float64's |")
    for name, scale in itertools.product(names or COSTS, scales):
        usual, shapes = COSTS[name]
        args = tuple(
            torch.arange(shape, device=device)
            if isinstance(shape, int)
            else torch.randn(shape, device=device).bfloat16()
            for shape in shapes(usual * scale)
        )
        row = compare_costs(references.REFERENCES[name][0], args, device)
        print(f"| {name} | {'×'.join(map(str, args[0].shape))} | {row} |", flush=True)


if __name__ == "__main__":
    main()
