"""Correct kernels against the fuzzer. Any fault is a false alarm, or a mistake in the kernel."""

import time
from dataclasses import dataclass
from functools import partial

from scoring import search
from scoring.jobs import chosen, run_all, table

from targets.catalogue import MODULES, correct_targets

_SHORTEST_TURN, _LONGEST_TURN = 2, 20  # seconds


@dataclass(frozen=True)
class Kernel:
    op: str
    name: str


def correct_kernels():
    return [Kernel(op, name) for op in MODULES for name in correct_targets(op)]


def take_turn(run, kernel, seed, most_cases, seconds, largest=None):
    cases, alarms = 0, []
    outcomes = partial(search.small_outcomes, largest=largest) if largest else search.outcomes
    with search.start(kernel, run.device) as worker:
        end = time.monotonic() + seconds
        for spec, outcome in outcomes(worker, seed):
            cases += not outcome.skipped
            if fault := outcome.fault:
                alarms.append(f"case {spec.key}: {fault.kind}: {fault.message}")
            if cases >= most_cases or time.monotonic() >= end or run.is_over():
                break
    run.record(name=kernel.name, seed=seed, cases=cases, alarms=alarms)


def measure(run, given):
    """In rounds, in which no kernel gets more time than another or more than its share of cases."""
    kernels = chosen(correct_kernels(), given.names)
    names, before = {kernel.name for kernel in kernels}, None
    while True:
        everything = run.recorded()
        results = [result for result in everything if result["name"] in names]
        total = sum(result["cases"] for result in results)
        if total >= given.cases or total == before or run.is_over():
            return report(results, kernels, given.cases)
        before, share = total, -(-given.cases // len(kernels))
        waves = -(-len(kernels) // given.jobs)
        # The rest of the time goes into starting processes.
        seconds = 0.7 * (run.deadline - time.time()) / waves
        seconds = min(max(seconds, _SHORTEST_TURN), _LONGEST_TURN)
        first_seed = 1 + max((r["seed"] for r in everything), default=given.first_seed - 1)
        neediest = sorted(kernels, key=lambda kernel: _cases(results, [kernel]))
        turns = [
            partial(take_turn, run, kernel, seed, share, seconds, given.largest)
            for seed, kernel in enumerate(neediest, first_seed)
        ]
        run_all(run, turns, given.jobs)


def _cases(results, kernels):
    names = {kernel.name for kernel in kernels}
    return sum(result["cases"] for result in results if result["name"] in names)


def report(results, kernels, wanted):
    alarms = [(result["name"], alarm) for result in results for alarm in result["alarms"]]

    def row(label, group):
        fewest = min(_cases(results, [kernel]) for kernel in group)
        accused = sum(name == kernel.name for name, _ in alarms for kernel in group)
        return label, len(group), f"{_cases(results, group):,}", f"{fewest:,}", accused

    groups = {op: [kernel for kernel in kernels if kernel.op == op] for op in MODULES}
    yield from table(
        ("Operation", "Kernels", "Cases", "Fewest for one kernel", "Alarms"),
        [row(*item) for item in (groups | {"All": kernels}).items() if item[1]],
    )
    for name, alarm in dict(reversed(alarms)).items():
        yield f"\nThe first alarm for {name}, at {alarm}"
    if (left := wanted - _cases(results, kernels)) > 0:
        yield f"\nNot run: {left:,} of the {wanted:,} cases."
