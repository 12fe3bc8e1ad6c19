"""Confirms a failure in a fresh process, and works out what it needs to show there."""

import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from kernelfuzz._core.case import Case
from kernelfuzz._core.errors import Fault
from kernelfuzz._core.outcome import Outcome
from kernelfuzz._core.roles import Seed
from kernelfuzz._engine.execute.messages import BRIEF, Source
from kernelfuzz._engine.execute.trial import HANG_SECONDS
from kernelfuzz._engine.execute.worker import Worker
from kernelfuzz._engine.search.budget import timer
from kernelfuzz._engine.search.shrink import HASTY, Witness, as_case
from kernelfuzz._engine.search.stream import CPU, GPU

PATIENT = 3  # a confirmation or a replay waits longer than the search did
_STEADY_RUNS = 5
_RATE_RUNS, _RATE_SECONDS = 200, 10
# A replay tries until a failure at the measured rate would be missed once in e^12 times.
_REPLAY_FAILURES = 12


@dataclass(frozen=True)
class Confirmed:
    case: Case
    outcome: Outcome
    failures: int = 1  # of `runs`, in a fresh process
    runs: int = 1


def _deepest(worker: Worker) -> float:
    return (CPU if worker.device == "cpu" else GPU).deepest


def run_case(worker: Worker, case: Case) -> Outcome:
    """Run a stored case whole: its earlier calls, and as many tries as it asks for."""
    if case.after:
        worker.stop()
    for earlier in case.after:
        worker.run(earlier, effort=BRIEF)
    for _ in range(case.repeats):
        outcome = worker.run(
            replace(case, after=()),
            effort=_deepest(worker),
            patience=PATIENT,
            extras=("checksums", "picture"),
        )
        if outcome.fault or outcome.skipped:
            break
    return outcome


def confirm(
    worker: Worker, witnesses: Sequence[Witness], out_of_time: Callable[[], bool]
) -> Confirmed | None:
    """`witnesses` are the shrunk failure and the original. None means that it was no fault."""
    fault = witnesses[0].fault
    if fault.kind == "distribution":
        return _on_fresh_seeds(worker, witnesses)
    for witness in witnesses:
        started = time.monotonic()
        found = _count_failures(worker, witness)
        if found.failures == found.runs:
            return found
        seconds = (time.monotonic() - started) / found.runs
        slow = fault.kind == "hang" and not found.failures and seconds > HASTY * HANG_SECONDS
        if not slow and (sequence := _shortest_sequence(worker, witness, out_of_time)):
            return sequence
        if found.failures:
            repeats = -(-_REPLAY_FAILURES * found.runs // found.failures)
            return replace(found, case=replace(found.case, repeats=repeats))
    if slow:  # it does answer, and only took longer than the search would wait
        return None
    once = Fault("unstable", fault.cause, f"once, {witness.fault.message}")
    case = replace(witness.case, repeats=_RATE_RUNS)
    return Confirmed(case, replace(witness.outcome, fault=once), 0, found.runs)


def _on_fresh_seeds(worker: Worker, witnesses: Sequence[Witness]) -> Confirmed | None:
    """Shrinking keeps whatever fails, so its own draws cannot vouch for the result."""
    for witness in witnesses:
        seeds = {a.name: secrets.randbits(30) for a in worker.op.arguments if a.role == Seed()}
        case = replace(witness.case, args={**witness.case.args, **seeds})
        worker.stop()
        if (outcome := run_case(worker, case)).fault:
            return Confirmed(case, outcome)
    return None


def _fails_alike(outcome: Outcome, witness: Witness) -> bool:
    return outcome.fault is not None and outcome.fault.kind == witness.fault.kind


def _count_failures(worker: Worker, witness: Witness) -> Confirmed:
    worker.stop()
    enough = 1 if witness.fault.kind in ("hang", "crash") else _STEADY_RUNS  # those cost a process
    out_of_time = timer(_RATE_SECONDS, lambda: worker.compile_seconds)
    # A rare draw may lie deep in a distribution test.
    effort = _deepest(worker) if witness.fault.call else 1
    failed, runs = [], 0
    while runs < _RATE_RUNS and not (runs and out_of_time()):
        outcome = worker.run(witness.case, effort=effort, patience=PATIENT, extras=["picture"])
        runs += 1
        failed += [outcome] if outcome.fault else []
        if len(failed) == runs == enough:
            break
    return Confirmed(witness.case, failed[0] if failed else witness.outcome, len(failed), runs)


def _shortest_sequence(
    worker: Worker, witness: Witness, out_of_time: Callable[[], bool]
) -> Confirmed | None:
    def outcome_after(earlier: Sequence[Source]) -> Outcome | None:
        worker.stop()
        for source in earlier:
            worker.run(source, effort=BRIEF)
        outcome = worker.run(witness.case, extras=["picture"])
        return outcome if _fails_alike(outcome, witness) else None

    history = list(witness.history)
    lengths = sorted({min(4**power, len(history)) for power in range(5)} - {0})
    earlier = next((history[-n:] for n in lengths if outcome_after(history[-n:])), None)
    if earlier is None:
        return None
    step = len(earlier)
    while step := step // 2:
        start = 0
        while start < len(earlier) and len(earlier) > step and not out_of_time():
            shorter = earlier[:start] + earlier[start + step :]
            if outcome_after(shorter):
                earlier = shorter
            else:
                start += step
    # A failure that merely comes and goes would not follow the sequence every time.
    outcomes = [outcome_after(earlier) for _ in range(_STEADY_RUNS)]
    if outcomes[0] is None or not all(outcomes) or outcome_after([]):
        return None
    return Confirmed(replace(witness.case, after=tuple(map(as_case, earlier))), outcomes[0])
