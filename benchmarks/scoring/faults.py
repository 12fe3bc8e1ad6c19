"""Each faulty kernel against the fuzzer's default budget, and against the upstream test."""

import random
import statistics
import time
from functools import partial

from scoring import search
from scoring.jobs import chosen, run_all, table
from scoring.upstream import harness

from kernelfuzz._engine.search.budget import BUDGETS

from targets.catalogue import CATALOGUE, KINDS
from targets.cliffs import CLIFFS
from targets.unseen import UNSEEN

SETS = {"catalogue": CATALOGUE, "unseen": UNSEEN, "thresholds": CLIFFS}
BUDGET = BUDGETS["default"]
SLOW_SECONDS = 5
_STATEFUL = (12, 13)  # the kinds whose kernels remember, and so get a new process for each seed


def fuzz(run, entry, seeds, by):
    # A model of compiled code spells out in Python what nobody could read in the original.
    guided = by == "fuzzer" and not getattr(entry, "compiled", False)
    with search.start(entry, run.device) as worker:
        for seed in seeds:
            if run.is_over() or not (result := _first_failure(run, worker, seed, guided)):
                return
            run.record(by=by, name=entry.name, seed=seed, **result)
            if entry.kind in _STATEFUL:
                worker.stop()


def _first_failure(run, worker, seed, guided):
    """Nothing, if the run ended before the budget did. That is no miss."""
    started, compiled, cases = time.monotonic(), worker.compile_seconds, 0
    for spec, outcome in search.outcomes(worker, seed, guided):
        seconds, cases = time.monotonic() - started, cases + (not outcome.skipped)
        result = {"found": bool(outcome.fault), "seconds": round(seconds, 2), "cases": cases}
        if fault := outcome.fault:
            return result | {"case": spec.key, "kind": fault.kind, "message": fault.message}
        searched = seconds - (worker.compile_seconds - compiled)
        if cases >= BUDGET.cases or searched >= BUDGET.seconds or seconds >= BUDGET.wall_seconds:
            return result
        if run.is_over():
            break
    return None


def measure(run, given):
    entries, by = chosen(SETS[given.set], given.names), "blind" if given.blind else "fuzzer"
    here = [entry for entry in entries if run.device != "cpu" or not entry.needs_gpu]
    done = {(r["by"], r["name"], r.get("seed")) for r in run.recorded()}
    # Those that need a GPU are the likeliest to use up their budget, so they start first.
    # The others are mixed, so that a run which is cut short leaves out no operation whole.
    order = sorted(random.Random(0).sample(here, len(here)), key=lambda e: not e.needs_gpu)
    jobs, seeds = [], range(given.first_seed, given.first_seed + given.seeds)
    if given.only != "upstream":
        for entry in order:
            left = [seed for seed in seeds if (by, entry.name, seed) not in done]
            jobs += [partial(fuzz, run, entry, left, by)] * bool(left)
    if given.only != "fuzzer":
        for kernel in [*harness.controls({entry.op for entry in here}), *order]:
            if ("upstream", kernel.name, None) not in done:
                jobs.append(partial(harness.test, run, kernel, given.largest))
    run_all(run, jobs, given.jobs, harness.record_death)
    return report(run.recorded(), here, seeds, len(entries) - len(here), by)


def report(results, entries, seeds, elsewhere, by="fuzzer"):
    runs = {entry: [] for entry in entries}
    for entry in entries:
        own = (r for r in results if (r["by"], r["name"]) == (by, entry.name))
        runs[entry] = [r for r in own if r["seed"] in seeds]
    upstream = {r["name"]: r["found"] for r in results if r["by"] == "upstream"}
    # A test that fails its control has not shown that it can tell right from wrong.
    unfair = [c.op for c in harness.controls({e.op for e in entries}) if upstream.get(c.name)]
    caught = {e: upstream[e.name] for e in entries if e.name in upstream and e.op not in unfair}

    def summary(label, group):
        made = [result for entry in group for result in runs[entry]]
        always = sum(sum(r["found"] for r in runs[entry]) == len(seeds) for entry in group)
        tested = [caught[entry] for entry in group if entry in caught]
        by_upstream = f"{sum(tested)} of {len(tested)}"
        return label, len(group), always, _found(made), _median(made), by_upstream

    def detail(entry):
        verdict = {True: "caught", False: "missed", None: "not run"}[caught.get(entry)]
        made = runs[entry]
        slowest = max((r["seconds"] for r in made if r["found"]), default="")
        name = entry.name.partition(":")[2]
        return entry.op, name, entry.kind, _found(made), _median(made), slowest, verdict

    def is_weak(entry):
        return any(not r["found"] or r["seconds"] > SLOW_SECONDS for r in runs[entry])

    header = ("Operation", "Kernel", "Kind", "Found", "Median, s", "Slowest find, s", "Upstream")
    yield from table(header, map(detail, entries))
    yield f"\nMissed on a seed, or slower than {SLOW_SECONDS} s on one:\n"
    yield from table(header, map(detail, filter(is_weak, entries)))
    yield ""
    kinds = {f"{n}. {name}": [e for e in entries if e.kind == n] for n, name in KINDS.items()}
    yield from table(
        (
            "Kind",
            "Faults",
            f"Found on all {len(seeds)} seeds",
            "Runs that found",
            "Median, s",
            "Upstream",
        ),
        [summary(*item) for item in (kinds | {"All": entries}).items() if item[1]],
    )
    left = sum(len(seeds) - len(made) for made in runs.values())
    yield (
        f"\nNot run: {left} of the fuzzer's {len(seeds) * len(entries)} runs, "
        f"{len(entries) - len(caught)} of {len(entries)} upstream tests, "
        f"and {elsewhere} more faults that need a GPU."
    )
    if unfair:
        yield f"The upstream test fails a correct kernel, and is not counted, for {unfair}."


def _found(results):
    return f"{sum(r['found'] for r in results)} of {len(results)}"


def _median(results):
    """A miss counts as endless."""
    times = [r["seconds"] if r["found"] else float("inf") for r in results]
    return f"{statistics.median(times):.2f}" if times else ""
