"""From a failure to a small, confirmed, saved case that replays and reproduces."""

import re
from pathlib import Path

import pytest

from kernelfuzz._core.case import Case
from kernelfuzz._core.errors import Fault
from kernelfuzz._core.layout import Layout
from kernelfuzz._core.operation import sizes
from kernelfuzz._core.outcome import Outcome
from kernelfuzz._engine.corpus.files import load_case
from kernelfuzz._engine.corpus.folders import case_files
from kernelfuzz._engine.execute.messages import BRIEF
from kernelfuzz._engine.search.confirm import confirm, run_case
from kernelfuzz._engine.search.grouping import needs_of
from kernelfuzz._engine.search.reductions import Complexity
from kernelfuzz._engine.search.shrink import Shrinker, Thrift, Witness
from kernelfuzz._ops.catalogue import find_operation

from helpers import InProcess, campaign, mask_args, reproduce, worker

pytestmark = pytest.mark.slow


def first_finding(op, target, corpus):
    report = campaign(op, target, corpus, stop_at_first=True)
    assert not report.errors
    (finding,) = report.findings
    return finding, load_case(Path(finding.case))[1]


def replayed(op, target, case):
    with worker(op, target) as running:
        return run_case(running, case).fault


def test_one_fault_hides_no_other_and_each_shrinks_to_what_it_needs(tmp_path):
    report = campaign("top_k_top_p", "masks:two_faults", tmp_path, cases=300)
    cases = [load_case(Path(finding.case))[1] for finding in report.findings]
    assert {(len(c.args["logits"]), c.args["k"] is None) for c in cases} == {(1, False), (65, True)}
    assert max(case.args["logits"].shape[1] for case in cases) <= 4
    assert len(cases) <= 5 < report.failed


def test_a_misread_layout_is_not_told_once_for_each_symptom(tmp_path):
    report = campaign("top_k_top_p", "masks:ignores_the_row_stride", tmp_path, cases=150)
    assert 1 <= len(report.findings) <= 2
    for finding in report.findings:
        assert load_case(Path(finding.case))[1].layouts["logits"].kinds() == {"padded"}


def test_a_fault_does_not_need_the_layout_of_an_absent_tensor():
    case = Case(mask_args([[0.0]]), {"logits": Layout(padding=1), "k": Layout(offset=1)})
    needs = needs_of(find_operation("top_k_top_p"), case, Fault("wrong", "", ""))
    assert needs.layouts == {"padded logits"}


def test_a_smaller_or_plainer_case_is_simpler_without_a_look_at_its_digits(monkeypatch):
    rounder, wide = (Case(mask_args([[1, last]])) for last in (2, 2.345))
    assert Complexity(rounder) < Complexity(wide)
    monkeypatch.setattr("kernelfuzz._engine.search.reductions._digits", None)
    padded = Case(rounder.args, {"logits": Layout(padding=1)})
    assert Complexity(Case(mask_args([[2.345]]))) < Complexity(wide) < Complexity(padded)


def test_a_size_cliff_is_found_exactly(tmp_path):
    _, case = first_finding("top_k_top_p", "masks:skips_the_last_partial_tile", tmp_path)
    assert case.args["logits"].shape == (1, 4097)


def test_the_input_that_first_failed_is_kept_but_is_no_part_of_the_corpus(tmp_path):
    finding, shrunk = first_finding("top_k_top_p", "masks:drops_ties", tmp_path)
    original = load_case(Path(finding.original.case))[1]
    rows, width = original.args["logits"].shape
    assert rows * width > shrunk.args["logits"].numel()
    assert re.fullmatch(rf"case 0/\d+/\d+ \(.*V={width}.*\)", finding.source)
    message = replayed("top_k_top_p", "masks:drops_ties", original).message
    assert finding.original.message == message != finding.message
    assert case_files(tmp_path) == [Path(finding.case)]


def test_a_plain_bias_is_shrunk_with_few_draws():
    faulty = InProcess("sample", "samplers:never_draws_the_boundary")
    case = Case(mask_args([[2, 1, 0]], k=[2]) | {"seed": 0})
    shrinker = Shrinker(faulty, Witness(case, faulty.run(case), ()), 1, Thrift(), lambda: False)
    shrinker.shrink()
    assert (shrinker.best.fault.kind, shrinker.effort) == ("distribution", BRIEF)


def test_shrinking_stays_inside_the_contract(tmp_path):
    finding, case = first_finding("top_k_top_p", "unruly:narrow", tmp_path)
    assert (finding.kind, case.args["logits"].shape) == ("wrong", (2, 16))


def test_a_crash_shrinks_and_the_run_goes_on(tmp_path):
    report = campaign("top_k_top_p", "unruly:segfaults", tmp_path, cases=30)
    assert ([finding.kind for finding in report.findings], report.cases) == (["crash"], 30)
    assert load_case(Path(report.findings[0].case))[1].args["logits"].shape == (3, 1)


def test_a_set_up_error_met_while_shrinking_loses_nothing(tmp_path):
    _, case = first_finding("top_k_top_p", "unruly:lacks_a_library_for_one_column", tmp_path)
    assert case.args["logits"].shape == (1, 2)


def test_a_hang_shrinks(tmp_path):
    finding, case = first_finding("top_k_top_p", "unruly:hangs", tmp_path)
    assert (finding.kind, case.args["logits"].shape) == ("hang", (1, 2))


def test_a_failure_that_needs_an_earlier_call_is_saved_with_it(tmp_path):
    _, case = first_finding("top_k_top_p", "unruly:keeps_stale_scratch", tmp_path)
    assert len(case.after) == 1
    assert replayed("top_k_top_p", "unruly:keeps_stale_scratch", case).kind == "wrong"


def test_a_failure_that_comes_and_goes_has_a_rate_and_replays(tmp_path):
    finding, case = first_finding("top_k_top_p", "unruly:races", tmp_path)
    assert 0.04 < finding.failures / finding.runs < 0.5
    assert replayed("top_k_top_p", "unruly:races", case).kind == "wrong"


@pytest.mark.parametrize(
    ("op", "target", "kind", "verdict"),
    [
        ("sample", "samplers:inverse_cdf", "distribution", None),
        ("top_k_top_p", "masks:reference", "wrong", "unstable"),
        ("top_k_top_p", "unruly:sleeps", "hang", None),
    ],
)
def test_what_does_not_recur_is_dropped_only_if_it_was_chance_or_slowness(
    op, target, kind, verdict
):
    args = mask_args([[1, 0]]) | ({"seed": 0} if op == "sample" else {})
    witness = Witness(Case(args), Outcome(Fault(kind, "cause", "message")), ())
    with worker(op, target) as running:
        confirmed = confirm(running, [witness], lambda: False)
    assert (confirmed and confirmed.outcome.fault.kind) == verdict


@pytest.mark.parametrize(
    ("op", "faulty", "correct", "most"),
    [
        ("top_k_top_p", "masks:writes_past_the_end", "masks:reference", {"B": 1, "V": 3}),
        ("sample", "samplers:never_draws_the_boundary", "samplers:gumbel", {"B": 1, "V": 8}),
        ("sample", "samplers:falls_off_the_end", "samplers:gumbel", {"B": 1, "V": 8}),
        ("speculative_sample", "chains:redraws_from_the_target", "chains:vectorised", {"V": 8}),
    ],
)
def test_a_finding_is_small_and_its_script_fails_only_the_faulty_kernel(
    op, faulty, correct, most, tmp_path
):
    finding, case = first_finding(op, faulty, tmp_path)
    operation = load_case(Path(finding.case))[0]
    assert all(sizes(operation, case.args)[axis] <= size for axis, size in most.items())
    assert replayed(op, faulty, case).kind == finding.kind
    assert replayed(op, correct, case) is None
    watch = finding.kind == "memory"
    reproduce(op, case, correct, watch=watch)
    with pytest.raises(AssertionError):
        reproduce(op, case, faulty, watch=watch)
