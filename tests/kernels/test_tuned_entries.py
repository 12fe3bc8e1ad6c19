"""Every entry of the bundled GEMMs' tables is fuzzed, at a shape that is known to choose it."""

import itertools
from dataclasses import replace

import pytest

from kernelfuzz._engine.search import stream
from kernelfuzz.kernels.tuned_lookup import bundled_tables

from helpers import DEVICE, specs, worker

ROWS = (15, 17, 63, 65, 255, 257)
# Any size is worth its time here.
EVERY_SHAPE = stream.Pace(cases=1, allowance=2**40, largest=2**40, deepest=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "entry", bundled_tables().entries, ids=lambda entry: f"{entry.path.stem}-{entry.bucket}"
)
def test_an_entry_gives_right_answers(entry):
    if entry.n and DEVICE == "cpu":
        pytest.skip("one case of a real shape takes the interpreter most of a minute")
    op, dtype = ("mxfp4_gemm", "mxfp4") if entry.bits == 4 else ("w8a8_gemm", "int8")
    n, k = entry.n or 161, entry.k_elements or 608
    key = {"arch": entry.arch, "dtype": dtype, "n": n, "k_elements": k}
    shapes = [(m, n, k) for m in ROWS if bundled_tables().find(m=m, **key) == entry]
    assert shapes
    cases = 8 if DEVICE != "cpu" else 2
    with worker(op, "bundled", DEVICE) as running:
        contract = replace(running.contract, shapes=shapes, options=())
        for spec in itertools.islice(specs(op, contract, pace=EVERY_SHAPE), cases):
            outcome = running.run(spec)
            assert (outcome.fault, outcome.skipped) == (None, None)
