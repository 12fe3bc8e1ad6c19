"""Takes one case through all its checks, inside the worker."""

import contextlib
from collections.abc import Collection
from dataclasses import replace

import torch

from kernelfuzz._core import judging
from kernelfuzz._core.callbacks import by_name
from kernelfuzz._core.case import Args, elements
from kernelfuzz._core.errors import Failure, Fault, SetupError, Skip
from kernelfuzz._core.evidence import describe_outputs
from kernelfuzz._core.layout import rows_before
from kernelfuzz._core.outcome import Outcome, Result
from kernelfuzz._core.picture import Picture
from kernelfuzz._core.shortage import is_out_of_memory
from kernelfuzz._core.verdict import Outputs
from kernelfuzz._engine.execute.checksums import checksum
from kernelfuzz._engine.execute.exceptions import OUT_OF_MEMORY
from kernelfuzz._engine.execute.making import Maker, made
from kernelfuzz._engine.execute.messages import Extra, Job, Source
from kernelfuzz._engine.execute.sanitizer import SLOWER
from kernelfuzz._engine.execute.state import check_state
from kernelfuzz._engine.execute.trial import Bench, Trial

_LARGEST_ANSWER = 2**21  # elements of input, for an output that is sent back whole


def examine(bench: Bench, job: Job, maker: Maker | None = None) -> Outcome:
    source = job.source
    trial = Trial(bench, source.layouts, job.alpha, job.effort, job.patience, source.shared)
    try:
        if source.sanitizer:
            return _call_once(replace(trial, sanitized=True), source)
        args, families = maker.arguments(job) if maker else made(bench.op, source, bench.device)
        if reason := trial.why_outside(args):
            return Outcome(skipped=reason)
        outcome = _without_refusal(trial, args, job.extras, _judge(trial, args, job.extras))
        if outcome.fault and _narrows_the_guess(trial, args, outcome.fault):
            return Outcome(skipped=f"the target refuses the input: it {outcome.fault.cause}")
    except Failure as failure:
        return Outcome(failure.fault)
    except Skip as error:
        return Outcome(skipped=str(error))
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        return Outcome(skipped=OUT_OF_MEMORY)
    return replace(outcome, interpreted=trial.steps > 0, families=frozenset(families))


def _call_once(trial: Trial, source: Source) -> Outcome:
    """Under compute-sanitizer. The case is made on the host, so that only the target launches."""
    args = source.expand(torch.device("cpu"))
    if reason := trial.why_outside(args):
        return Outcome(skipped=reason)
    with trial.laid_out(args, trial.layouts) as placed, trial.guarded(args, placed, SLOWER):
        trial.bind(trial.bench.target.function, args, placed)()
    return Outcome()


def _narrows_the_guess(trial: Trial, args: Args, fault: Fault) -> bool:
    """A target's own checks know better than an inferred description what it takes. But it has to
    take the example, and the layouts that its contract requires."""
    example = trial.bench.op.inferred_from
    if example is None or not fault.deliberate:
        return False
    packed = replace(trial, layouts={}, calls=None)
    if "example" not in trial.bench.tried:
        trial.bench.tried.add("example")
        if packed.takes(example) and (refusal := _refusal(packed, example)):
            raise SetupError(f"the target refuses the example itself: {refusal}")
    return not _kinds(trial) or _refusal(packed, args) is not None


def _refusal(trial: Trial, args: Args) -> str | None:
    try:
        trial.call(args)
    except Failure as failure:
        if failure.fault.kind == "crash":  # the device cannot be used any more
            raise
        return failure.fault.message if failure.fault.deliberate else None
    return None


def _kinds(trial: Trial) -> set[str]:
    """Of layout, but for the one that a target cannot notice."""
    return {kind for layout in trial.layouts.values() for kind in layout.kinds()} - {"fenced"}


def _without_refusal(
    trial: Trial, args: Args, extras: Collection[Extra], first: Outcome
) -> Outcome:
    """A target may refuse a layout by raising, unless its contract requires it."""
    required = _kinds(trial) <= set(trial.contract.required_layouts)
    if required or not (first.fault and first.fault.kind == "error"):
        return first
    packed = _judge(replace(trial, layouts={}, spent=0), args, extras)
    refused = packed.fault is None or packed.fault.cause != first.fault.cause
    return replace(packed, refusal=first.fault.message if refused else None)


def _judge(trial: Trial, args: Args, extras: Collection[Extra]) -> Outcome:
    op, answer = trial.bench.op, None
    trial.calls = [] if "picture" in extras else None
    if op.reference:
        judging.ask_reference(op, args, trial.contract, shared_input=trial.shared_input)
    try:
        answer = trial.call(args)
        first_call = trial.spent
        passed = trial.judge(args, answer)
        right = replace(_right(trial, args, answer, passed, extras), sharpness=passed.sharpness)
        check_state(trial, args, answer, passed)
        if not op.verdict.repeated or rows_before(trial.layouts):
            return right
        answer = None  # it is not what the fault of a later call is about
        trial.spent = first_call  # the test goes the same way, whichever checks came before it
        if trial.calls:
            del trial.calls[1:]
        return replace(right, power=by_name(op.verdict.repeated, args, trial=trial))
    except Failure as failure:
        fault = failure.fault
        if fault.kind == "crash":  # the device cannot be used any more
            return Outcome(fault)
        return Outcome(
            fault,
            describe_outputs(op, answer or {}, fault),
            result=Result(checksum(args)) if "checksums" in extras else None,
            picture=_picture(trial, args, fault),
        )


def _right(
    trial: Trial, args: Args, answer: Outputs, passed: judging.Passed, extras: Collection[Extra]
) -> Outcome:
    if "checksums" not in extras:
        return Outcome()
    canonical = judging.canonical(trial.bench.op, args, answer, trial.contract, passed)
    raw = checksum(list(answer.values()))
    same = all(canonical[name] is answer[name] for name in answer)
    result = Result(checksum(args), raw, raw if same else checksum(list(canonical.values())))
    wanted = "answer" in extras and 0 < elements(args) <= _LARGEST_ANSWER
    return Outcome(result=result, answer=(answer, canonical) if wanted else None)


def _picture(trial: Trial, args: Args, fault: Fault) -> Picture | None:
    if trial.calls and fault.kind in ("invalid", "wrong", "distribution"):
        # The output may be anything at all, and a finding must not be lost for want of a picture.
        with contextlib.suppress(Exception):
            return judging.picture(trial.bench.op, args, trial.calls, trial.contract, fault)
    return None
