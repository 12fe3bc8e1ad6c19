"""A seed's cases, as `kernelfuzz run` meets them with no corpus, but without shrinking."""

from kernelfuzz._execute.worker import Worker
from kernelfuzz._generate import stream
from kernelfuzz._operations import find_operation
from kernelfuzz._search.budget import DEFAULT_ALPHA
from kernelfuzz._search.pacing import Pacer


def start(kernel, device):
    return Worker(find_operation(kernel.op), f"targets.{kernel.name}", device, DEFAULT_ALPHA)


def outcomes(worker, seed):
    """Yields each draft with its outcome, for ever."""
    pacer = Pacer(worker.device)
    for group in stream.drafts(worker.op, worker.contract, seed, pacer.pace):
        for draft in pacer.taken(group):
            outcome = worker.run(draft, effort=draft.effort)
            pacer.note(outcome)
            yield draft, outcome
