"""A seed's cases, as `kernelfuzz run` meets them with no corpus, but without shrinking."""

from kernelfuzz._engine.execute.messages import BRIEF
from kernelfuzz._engine.execute.worker import Worker
from kernelfuzz._engine.search import stream
from kernelfuzz._engine.search.budget import DEFAULT_ALPHA
from kernelfuzz._engine.search.plan import Plan
from kernelfuzz._ops.catalogue import find_operation


def start(kernel, device):
    return Worker(find_operation(kernel.op), f"targets.{kernel.name}", device, DEFAULT_ALPHA)


def small_outcomes(worker, seed, largest):
    """Of the drawn cases that have at most so many elements, which are many times as quick."""
    pace = stream.Pace(8, 8 * largest, largest, deepest=BRIEF, thorough=1 / 4)
    for group in stream.specs(worker.op, worker.contract, seed, lambda: pace):
        for spec in group:
            yield spec, worker.run(spec, effort=spec.effort)


def outcomes(worker, seed, guided=True):
    """Yields each case with its outcome, for ever."""
    plan = Plan([worker], seed, guided=guided)
    for group in plan.groups():
        for spec in plan.taken(group):
            outcome = worker.run(spec, effort=spec.effort, extras=["trace"] * guided)
            outcome = plan.excused(spec, outcome)
            plan.note(spec, [outcome])
            yield spec, outcome
