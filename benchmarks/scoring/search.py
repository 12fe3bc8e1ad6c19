"""A seed's cases, as `kernelfuzz run` meets them with no corpus, but without shrinking."""

import itertools

from kernelfuzz._execute.worker import Worker
from kernelfuzz._generate import stream
from kernelfuzz._operations import find_operation
from kernelfuzz._search.budget import DEFAULT_ALPHA
from kernelfuzz._search.campaign import _PROBATION


def start(kernel, device):
    return Worker(find_operation(kernel.op), f"targets.{kernel.name}", device, DEFAULT_ALPHA)


def outcomes(worker, seed):
    """Yields each draft with its outcome, for ever."""
    judged, interpreted = 0, False

    def pace():
        if worker.device != "cpu":
            return stream.GPU
        return stream.INTERPRETER if interpreted or judged < _PROBATION else stream.CPU

    groups = stream.drafts(worker.op, worker.contract, seed, pace)
    for draft in itertools.chain.from_iterable(groups):
        outcome = worker.run(draft, effort=draft.effort)
        judged, interpreted = judged + (not outcome.skipped), interpreted or outcome.interpreted
        yield draft, outcome
