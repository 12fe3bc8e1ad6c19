"""A few of the runs that `python -m injection` makes any number of."""

import json

import pytest
from injection.scenario import NAMED, Scenario
from injection.verdicts import problems

from helpers import ROOT, python


@pytest.mark.slow
@pytest.mark.parametrize("words", [list(NAMED), [0, 12]], ids=["named", "seeded"])
def test_no_finding_is_lost_or_invented_and_no_process_is_left(words):
    result = python("-m", "injection", *words, cwd=ROOT / "tests")
    assert result.stdout.endswith("\n0 failed\n"), result.stdout + result.stderr


@pytest.mark.parametrize(
    ("kernel", "findings", "status", "problem"),
    [
        ("wrong", [], 130, "the report lacks the finding of first"),
        ("wrong", [], 1, "the status is 1 without a finding"),
        ("wrong", [{"kind": "crash", "cause": "killed"}], 1, "a finding was invented: killed"),
        (
            "right",
            [{"kind": "crash", "cause": "killed"}],
            1,
            "a right kernel has a finding or a case",
        ),
    ],
)
def test_the_verdict_notices(kernel, findings, status, problem, tmp_path):
    (tmp_path / "calls").write_text("first 1 fails\n" * 2 * (kernel == "wrong"))
    findings = [finding | {"case": "", "target": "k.py:first"} for finding in findings]
    (tmp_path / "r.json").write_text(json.dumps({"findings": findings}))
    assert problem in problems(Scenario("run", kernel, "SIGTERM", 0), tmp_path, status, "")
