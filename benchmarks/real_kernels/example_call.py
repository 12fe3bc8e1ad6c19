"""What an ordinary test makes of a mutant: one call on each example, and `assert_close`.

No address is checked, so a mutant may write anywhere. Each therefore runs in a process of its own.
"""

import contextlib
import functools
import multiprocessing
import os
import pickle
import tempfile
import warnings
from pathlib import Path

import torch

from kernelfuzz._core.case import Case
from kernelfuzz._core.errors import SetupError
from kernelfuzz._engine.execute.interpreter import install
from kernelfuzz._tools.mutation.planting import Mutated, Traced

CPU = torch.device("cpu")
OUTCOMES = ("passes", "raises", "differs")  # by exit status
HANG_SECONDS = 60


@functools.cache
def start_interpreter():
    os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    install()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # a pool of threads does not survive a fork


class ExampleCall:
    def __init__(self, trial):
        start_interpreter()
        from check import assert_alike, results  # it asks for the device as it is imported

        reference, kernel, _ = trial.functions()
        torch.manual_seed(0)
        args = trial.examples()
        self._call, self._expected = (
            functools.partial(results, kernel, args),
            results(reference, args),
        )
        with tempfile.TemporaryDirectory() as folder:
            Traced(Case({}), file := Path(folder, "trace")).expand(CPU)
            # Kept, so that a mutant's `torch.empty` cannot come upon the right answer.
            self._unmutated = self._call()
            self._trace = pickle.loads(file.read_bytes())
        # The stricter one, unless a quantiser fails it unmutated, by rounding a tie the other way.
        for self._compare in (torch.testing.assert_close, assert_alike):
            with contextlib.suppress(AssertionError):
                self._compare(self._unmutated, self._expected)
                return
        raise SetupError("it fails assert_close unmutated")

    def outcome(self, mutant):
        process = multiprocessing.get_context("fork").Process(target=self._try, args=[mutant])
        process.start()
        process.join(HANG_SECONDS)
        process.kill()
        process.join()
        return OUTCOMES[process.exitcode] if process.exitcode >= 0 else "crashes or hangs"

    def _try(self, mutant):
        outcome = "raises"
        try:
            Mutated(Case({}), mutant, self._trace).expand(CPU)
            actual = self._call()
            outcome = "differs"
            self._compare(actual, self._expected)
            outcome = "passes"
        finally:
            os._exit(OUTCOMES.index(outcome))
