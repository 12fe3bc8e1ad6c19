"""Follows up what the interpreter suspects, by calling again as a GPU might have run the call.

Correct kernels share memory between programs, and load what nothing wrote. So only an answer that
the verdict or the contract refuses makes a finding.
"""

from collections.abc import Callable
from dataclasses import replace

from kernelfuzz._core.case import Args, tensors
from kernelfuzz._core.errors import Failure, Fault, Kind
from kernelfuzz._core.roles import Index
from kernelfuzz._core.verdict import Outputs
from kernelfuzz._engine.execute.messages import BRIEF
from kernelfuzz._engine.execute.poison import OTHER_BYTES
from kernelfuzz._engine.execute.schedules import Delay, Schedule
from kernelfuzz._engine.execute.suspicions import UNWRITTEN, Race, Suspicions
from kernelfuzz._engine.execute.trial import Trial

# Raises Failure unless another answer to the same input is acceptable.
Check = Callable[[Outputs], None]

_BRIEF_SCHEDULES = 2


def check_races(trial: Trial, args: Args, seen: Suspicions, check: Check) -> None:
    if not seen.races or _reference_races_too(trial, args, seen):
        return
    schedules = seen.schedules()
    # Atomics are meant to be shared, so their order is seldom worth a call.
    brief = 0 if all(race.atomic for race in seen.races) else _BRIEF_SCHEDULES

    def fault_under(schedule: Schedule) -> Fault | None:
        return _fault(replace(trial, schedule=schedule, longest=seen.longest), args, check)

    for number, (schedule, race) in enumerate(
        schedules[: brief if trial.effort <= BRIEF else None]
    ):
        if not (fault := fault_under(schedule)):
            continue
        check(trial.call(args))  # it may be any later call that fails
        if not isinstance(schedule, Delay):  # one delay would tell which conflict is to blame
            for other, its_race in schedules[number + 1 :]:
                if isinstance(other, Delay) and (its_fault := fault_under(other)):
                    schedule, race, fault = other, its_race, its_fault
                    break
        story = f"{race.story}. {_circumstance(schedule, race)}"
        raise _retold(fault, "unstable", race.cause, story, thorough=number >= brief)


def check_unwritten_reads(trial: Trial, args: Args, seen: Suspicions, check: Check) -> None:
    """Poison is NaN or large, which a minimum ignores and a flag takes for true."""
    if not seen.poisoned_loads or trial.effort <= BRIEF:
        return
    places = list(seen.poisoned_loads)
    for byte in OTHER_BYTES:
        refilled = replace(trial, empty_byte=byte)
        fault = _fault(refilled, args, check)
        # A value that was written may look like one poison, but not like both.
        places = [place for place in places if place in refilled.suspicions.poisoned_loads]
        if not places:
            return
        if fault:
            check(trial.call(args))
            place = places[0]
            story = f"{place} reads {seen.poisoned_loads[place]}, which nothing has written"
            story += f". If torch.empty returns bytes of {byte:#04x}"
            raise _retold(fault, "memory", f"{UNWRITTEN} at {place}", story, True)


def _fault(trial: Trial, args: Args, check: Check) -> Fault | None:
    try:
        check(trial.call(args))
    except Failure as failure:
        return failure.fault
    return None


def _reference_races_too(trial: Trial, args: Args, seen: Suspicions) -> bool:
    """`cache[slots] = rows` keeps the last row for a repeated slot, but only on a CPU."""
    op, given = trial.bench.op, tensors(args)
    if not op.reference or not any(race.only_stores for race in seen.races):
        return False
    for argument in op.tensors:
        if isinstance(role := argument.role, Index) and argument.name in given:
            slots = [slot for slot in given[argument.name].flatten().tolist() if slot != role.skip]
            if len(set(slots)) < len(slots):
                return True
    return False


def _circumstance(schedule: Schedule, race: Race) -> str:
    if isinstance(schedule, Delay):
        return f"If {race.first} is held up before its access"
    return f"If the programs run in {schedule} order"


def _retold(fault: Fault, kind: Kind, cause: str, story: str, thorough: bool) -> Failure:
    message = f"{story}, {fault.message}"
    shown = {"row": fault.row, "at": fault.at, "evidence": fault.evidence}
    return Failure(kind, cause, message, thorough=thorough, **shown)  # type: ignore[arg-type]
