"""The benchmark tells a find from a miss, and both from what it did not get to."""

import pytest

from helpers import python

pytestmark = pytest.mark.slow


def score(tmp_path, *words):
    results = ("--results", tmp_path / "results.jsonl")
    done = python("benchmarks/score.py", *words, "--device", "cpu", *results)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_run_that_was_cut_short_says_so_and_goes_on(tmp_path):
    words = ("faults", "refuses_no_tokens", "one_token_per_page", "--seeds", 2, "--largest", 1)
    assert "Not run: 4 of the fuzzer's 4 runs, 2 of 2" in score(tmp_path, *words, "--seconds", 0)
    output = score(tmp_path, *words)
    assert "Not run: 0 of the fuzzer's 4 runs, 0 of 2" in output
    rows = {cells[1]: cells for line in output.splitlines() if (cells := line.split(" | "))[1:]}
    assert rows["refuses_no_tokens"][3::3] == ["2 of 2", "missed |"]
    assert rows["takes_one_token_per_page"][3::3] == ["2 of 2", "caught |"]


def test_cases_are_counted_up_to_the_total(tmp_path):
    assert "| All | 3 | 30 | 10 | 0 |" in score(tmp_path, "alarms", "tuned_lookup", "--cases", 30)
