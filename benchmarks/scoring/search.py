"""A seed's cases, as `kernelfuzz run` meets them with no corpus, but without shrinking."""

from kernelfuzz._engine.execute.worker import Worker
from kernelfuzz._engine.search import stream
from kernelfuzz._engine.search.budget import DEFAULT_ALPHA
from kernelfuzz._engine.search.pacing import Pacer
from kernelfuzz._ops.catalogue import find_operation


def start(kernel, device):
    return Worker(find_operation(kernel.op), f"targets.{kernel.name}", device, DEFAULT_ALPHA)


def outcomes(worker, seed):
    """Yields each case with its outcome, for ever."""
    pacer = Pacer(worker.device)
    for group in stream.specs(worker.op, worker.contract, seed, pacer.pace):
        for spec in pacer.taken(group):
            outcome = worker.run(spec, effort=spec.effort)
            pacer.note(outcome)
            yield spec, outcome
