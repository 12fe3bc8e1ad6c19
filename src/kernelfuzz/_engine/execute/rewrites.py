"""Calls again with one tensor changed in place, which a cache with too short a key misses."""

from collections.abc import Iterator

from kernelfuzz._core.case import Args, bits, elements, tensors
from kernelfuzz._core.errors import Failure, Fault
from kernelfuzz._core.verdict import Outputs
from kernelfuzz._engine.execute.memory import rewrite
from kernelfuzz._engine.execute.trial import Trial

# A larger or slower case would tell no more, and each tensor costs a call and a verdict.
_MOST_ELEMENTS, _MOST_SPENT = 2**15, 1 / 16


def check_rewrites(trial: Trial, args: Args) -> None:
    if not 0 < elements(args) <= _MOST_ELEMENTS or trial.spent > _MOST_SPENT:
        return
    try:
        stale = _first_stale(trial, args, list(_changes(trial, args)))
    except Failure as failure:
        # Other faults are for other cases to find, whose own input then shows them.
        if failure.fault.kind == "crash":
            raise
        return
    if stale:
        name, fault = stale
        how = f"called again with {name} rolled by one row in the same memory, it answers as before"
        raise Failure("wrong", f"ignores a change of {name}", f"{how}: {fault.message}")


def _first_stale(
    trial: Trial, args: Args, changes: list[tuple[str, Args]]
) -> tuple[str, Fault] | None:
    with trial.laid_out(args, trial.layouts) as placed:
        before = trial.call_placed(args, placed) if changes else {}
        for name, changed in changes:
            for argument in placed:
                if {name, *argument.writable} & argument.members.keys():
                    rewrite(argument, changed)
            output = trial.call_placed(changed, placed)
            fault = _fault(trial, changed, output)
            # A wide bound may pass an answer for the old input that has nothing to do with it.
            suspect = fault and not _fault(trial, args, output)
            if fault and suspect and (_same(before, output) or _passes_elsewhere(trial, changed)):
                return name, fault
            args, before = changed, output
    return None


def _same(one: Outputs, other: Outputs) -> bool:
    return all(bits(tensor).equal(bits(other[name])) for name, tensor in tensors(one).items())


def _passes_elsewhere(trial: Trial, args: Args) -> bool:
    return not _fault(trial, args, trial.call(args))


def _changes(trial: Trial, args: Args) -> Iterator[tuple[str, Args]]:
    """Each differs from the one before in a single tensor. Moving rows keeps values in range."""
    op = trial.bench.op
    held = {one.name for one in op.tensors if one.fixed and op.reference}  # as weights may be
    for name, tensor in tensors(args).items():
        rolled = bits(tensor).roll(1, 0) if tensor.ndim else bits(tensor)
        changed = {**args, name: rolled.view(tensor.dtype)}
        if name not in held and not rolled.equal(bits(tensor)) and trial.allows(changed):
            yield name, (args := changed)


def _fault(trial: Trial, args: Args, output: Outputs) -> Fault | None:
    try:
        trial.judge(args, output)
    except Failure as failure:
        return failure.fault
    return None
