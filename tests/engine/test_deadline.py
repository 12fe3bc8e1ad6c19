"""A deadline or a failing write ends a run early, but loses nothing and hides nothing."""

from pathlib import Path

import pytest

from kernelfuzz._core.errors import Fault
from kernelfuzz._core.outcome import Outcome
from kernelfuzz._core.report import exit_status
from kernelfuzz._engine.corpus.files import load_case
from kernelfuzz._engine.search import campaign as campaigns
from kernelfuzz._engine.search.budget import Budget
from kernelfuzz._engine.search.confirm import run_case
from kernelfuzz._engine.search.shrink import Shrinker
from kernelfuzz._report import text

from helpers import campaign, worker

pytestmark = pytest.mark.slow


def test_a_run_that_was_cut_before_any_verdict_is_not_clean(tmp_path, monkeypatch):
    monkeypatch.setattr(campaigns, "GRACE_SECONDS", 0.2)
    with worker("top_k_top_p", "unruly:waits_for_a_busy_child") as running:
        report = campaigns.fuzz(running, 0, Budget(wall_seconds=0.1, strict=True), tmp_path)
    assert (report.cases, report.findings, report.interrupted) == (0, [], False)
    assert "the time ran out before any new case was judged" in report.errors[0]
    assert exit_status([report]) == 2


@pytest.mark.parametrize("stage", ["waiting", "shrinking", "confirming"])
def test_a_failure_in_hand_at_the_deadline_is_reported(stage, tmp_path, monkeypatch):
    with worker("top_k_top_p", "masks:drops_ties") as running:

        def time_is_up(*ignored):
            running.deadline = 0
            running.check()

        if stage == "waiting":
            monkeypatch.setattr(campaigns.Campaign, "_shrink_next", time_is_up)
        elif stage == "shrinking":
            monkeypatch.setattr(Shrinker, "shrink", time_is_up)
        else:
            monkeypatch.setattr("kernelfuzz._engine.search.triage.confirm", time_is_up)
        report = campaigns.fuzz(running, 0, Budget(cases=400, strict=True), tmp_path)
        (finding,) = report.findings
        assert (finding.runs, exit_status([report]), report.interrupted) == (0, 1, False)
        assert "not confirmed" in text.finding_text(finding)
        assert run_case(running, load_case(Path(finding.case))[1]).fault.kind == "wrong"


def test_a_hang_that_was_not_confirmed_is_an_error_and_keeps_its_case(tmp_path, monkeypatch):
    with worker("top_k_top_p", "masks:drops_ties") as running:

        def time_is_up(*ignored):
            running.deadline = 0
            running.check()

        silence = Outcome(Fault("hang", "does not return", "no answer after 5.1 s"))
        monkeypatch.setattr(running, "run", lambda *source, **options: silence)
        monkeypatch.setattr(Shrinker, "shrink", time_is_up)
        report = campaigns.fuzz(running, 0, Budget(cases=1), tmp_path)
    assert (report.findings, exit_status([report])) == ([], 2)
    assert load_case(Path(report.errors[0].rpartition("replay ")[2]))


def test_an_internal_error_is_no_finding_and_loses_none(tmp_path, monkeypatch):
    monkeypatch.setattr(Shrinker, "shrink", lambda shrinker: 1 / 0)
    report = campaign("top_k_top_p", "masks:drops_ties", tmp_path)
    assert [finding.kind for finding in report.findings] == ["wrong"]
    assert report.errors == ["internal error: ZeroDivisionError: division by zero"]


def test_a_case_that_cannot_be_written_is_still_told(tmp_path):
    (tmp_path / "top_k_top_p").touch()  # where its folder belongs
    told = []
    options = {"stop_at_first": True, "on_finding": told.append}
    report = campaign("top_k_top_p", "masks:drops_ties", tmp_path, **options)
    assert [finding.case for finding in told] == [""]
    assert "could not be saved" in text.finding_text(told[0])
    assert ("1 finding" in text.verdict(report), exit_status([report])) == (True, 2)
