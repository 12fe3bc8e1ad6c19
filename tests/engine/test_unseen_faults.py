"""Each unseen fault is real and narrow. No case here comes from the generators."""

import pytest
import torch

from kernelfuzz._core import legality

from helpers import worker
from targets import delta_rules
from targets.catalogue import CATALOGUE, KINDS, listed
from targets.unseen import UNSEEN, triggers

SUBTLE = [entry for entry in UNSEEN if entry.within_the_bound]


def test_the_reports_are_distinct_and_new():
    reports = {entry.model for entry in UNSEEN}
    assert len(reports) == len(UNSEEN) == 30
    assert reports.isdisjoint(entry.model for entry in CATALOGUE)
    assert {entry.kind for entry in UNSEEN} <= set(KINDS)


def case_of(entry, hit):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return getattr(triggers, entry.name.partition(":")[2])(hit)


def fault_of(running, case):
    legality.check(running.op, case.args)
    outcome = running.run(case)
    assert not outcome.skipped
    return outcome.fault


@pytest.mark.slow
@pytest.mark.parametrize("entry", UNSEEN, ids=lambda entry: entry.model)
def test_the_trigger_fails_and_its_neighbour_passes(entry):
    """Once a verdict is sharp enough for a subtle fault, this fails until the mark is removed."""
    with worker(entry.op, entry.name) as running:
        assert fault_of(running, case_of(entry, hit=False)) is None
        assert (fault_of(running, case_of(entry, hit=True)) is None) == entry.within_the_bound


@pytest.mark.parametrize("entry", SUBTLE, ids=lambda entry: entry.model)
def test_a_state_that_passes_the_verdict_is_still_wrong(entry):
    def states_after(kernel, *first):
        args = case_of(entry, hit=True).args
        kernel(*first, *args.values())
        return args["states"]

    right = states_after(delta_rules.each_sequence, delta_rules.token_by_token)
    rounded = states_after(delta_rules.each_sequence, delta_rules.in_chunks)
    faulty = states_after(listed(*entry.name.split(":")))
    assert (faulty - right).abs().max() > 20 * (rounded - right).abs().max()


@pytest.mark.slow
@pytest.mark.parametrize("entry", SUBTLE, ids=lambda entry: entry.model)
def test_stronger_gates_take_it_out_of_the_bound(entry):
    case = case_of(entry, hit=True)
    case.args["g"][58:64] = -1
    with worker(entry.op, entry.name) as running:
        assert fault_of(running, case).kind == "wrong"
