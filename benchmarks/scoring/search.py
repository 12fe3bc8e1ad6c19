"""A seed's cases, as `kernelfuzz run` meets them with no corpus, but without shrinking."""

from kernelfuzz._engine.execute.worker import Worker
from kernelfuzz._engine.search.budget import DEFAULT_ALPHA
from kernelfuzz._engine.search.plan import Plan
from kernelfuzz._ops.catalogue import find_operation


def start(kernel, device):
    return Worker(find_operation(kernel.op), f"targets.{kernel.name}", device, DEFAULT_ALPHA)


def outcomes(worker, seed, guided=True):
    """Yields each case with its outcome, for ever."""
    plan = Plan([worker], seed, guided=guided)
    for group in plan.groups():
        for spec in plan.taken(group):
            outcome = worker.run(spec, effort=spec.effort, extras=["trace"] * guided)
            outcome = plan.excused(spec, outcome)
            plan.note(spec, [outcome])
            yield spec, outcome
