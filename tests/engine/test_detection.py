"""The generators and verdicts together, on one seed: a quick slice of docs/score.md."""

import itertools
from dataclasses import replace

import pytest

from kernelfuzz._engine.search import stream

from helpers import needs_gpu, specs, worker
from targets.catalogue import CATALOGUE, KINDS, MODULES, listed

# The same cases as a CPU's, with fewer of the large ones and shorter distribution tests.
LIGHT = replace(stream.CPU, allowance=2**17, largest=2**22, deepest=1)
# A hang is called after a tenth of the usual time. Only a kernel that does hang is hurried.
HURRIED = 0.1
# test_tuned_lookup.py has the lookups.
SUITES = {op: module for op, module in MODULES.items() if op != "tuned_lookup"}


def faulty():
    kernels = [
        (op, module, name) for op, module in SUITES.items() for name in listed(module, "FAULTY")
    ]
    kernels += [(e.op, *e.name.split(":")) for e in CATALOGUE if e.name.startswith("reported.")]
    return [
        pytest.param(op, f"{module}:{name}", listed(module, "FAULTY")[name], id=f"{op}-{name}")
        for op, module, name in kernels
        if name in listed(module, "FAULTY")
    ]


def first_fault(op, name, cases, patience=1, device="cpu"):
    with worker(op, name, device) as running:
        for spec in itertools.islice(specs(op, running.contract, pace=LIGHT), cases):
            outcome = running.run(spec, effort=spec.effort, patience=patience)
            assert not outcome.skipped
            if outcome.fault:
                return outcome.fault
    return None


@pytest.mark.slow
@pytest.mark.parametrize(("op", "name", "kinds"), faulty())
def test_a_faulty_kernel_is_caught(op, name, kinds):
    fault = first_fault(op, name, cases=600, patience=HURRIED if kinds == "hang" else 1)
    assert fault is not None
    assert fault.kind in kinds


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize(
    ("op", "name"),
    [
        (op, f"{module}:{name}")
        for op, module in SUITES.items()
        for name in listed(module, "CORRECT")
    ],
)
def test_a_correct_kernel_is_not_accused(op, name, device):
    """A GPU sums in another order than a CPU, and its pow, exp and tanh round differently."""
    cases = (10 if "sample" in op else 40) * (1 if device == "cpu" else 3)
    assert first_fault(op, name, cases, device=device) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("redraws_a_padding_lane", "emits a token out of range"),
        ("takes_token_zero_for_none", "emits nothing where a token is due"),
    ],
)
def test_a_broken_chain_is_told_by_its_own_check(name, cause):
    assert first_fault("speculative_sample", f"reported.sampling:{name}", 100).cause == cause


def test_the_catalogue_has_every_kind_and_operation():
    assert len({entry.name for entry in CATALOGUE}) == len(CATALOGUE) >= 60
    assert {entry.kind for entry in CATALOGUE} == set(KINDS)
    assert {entry.op for entry in CATALOGUE} == set(MODULES)
    assert all(callable(listed(*entry.name.split(":"))) for entry in CATALOGUE)
    assert all(len(listed(module, "CORRECT")) >= 3 for module in MODULES.values())
