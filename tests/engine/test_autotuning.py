"""Every configuration of an autotuned kernel is fuzzed, and a finding pins its own."""

from dataclasses import replace
from pathlib import Path

import pytest

from kernelfuzz._engine.corpus.files import load_case
from kernelfuzz._report.script import script
from kernelfuzz._report.text import finding_text

from helpers import campaign, python, read_json, worker

pytestmark = pytest.mark.slow
FAULTY = "BLOCK=1024, HALVES=2, num_warps=4, num_stages=3"


@pytest.fixture(scope="module")
def finding(tmp_path_factory):
    corpus = tmp_path_factory.mktemp("corpus")
    report = campaign("rms_norm", "autotuned:wrong_in_one_config", corpus, stop_at_first=True)
    return report.findings[0]


def test_a_fault_in_one_of_eight_configurations_is_found_and_named(finding):
    assert (finding.kind, finding.failures) == ("wrong", finding.runs)
    assert f"config of _norm  {FAULTY}" in finding_text(finding)
    assert read_json(finding.case)["configs"] == {"_norm": FAULTY}


def test_the_case_fails_only_with_its_configuration(finding):
    _, case, _ = load_case(Path(finding.case))
    others = [{}, {"_norm": "one that has been removed"}, {"another_kernel": FAULTY}]
    with worker("rms_norm", "autotuned:wrong_in_one_config") as running:
        assert running.run(case).fault
        assert not any(running.run(replace(case, configs=other)).fault for other in others)


def test_the_reproducer_pins_the_configuration(finding):
    op, case, _ = load_case(Path(finding.case))
    code = script(op, case, Path(finding.case), finding.target, op.contract(), interpreted=True)
    assert "AssertionError: out[" in python("-c", code, CUDA_VISIBLE_DEVICES="").stderr


def test_a_crash_names_its_configuration(tmp_path):
    report = campaign("rms_norm", "autotuned:crashes_in_one_config", tmp_path, stop_at_first=True)
    (finding,) = report.findings
    assert (finding.kind, finding.failures) == ("crash", finding.runs)
    assert finding.configs["_norm"].startswith("BLOCK=512, HALVES=2")


@pytest.mark.parametrize("name", ["correct", "has_configs_that_do_not_compile"])
def test_a_correct_kernel_passes_in_all_its_configurations(name, tmp_path):
    report = campaign("rms_norm", f"autotuned:{name}", tmp_path, cases=24)
    assert (report.cases, report.findings) == (24, [])
    assert not any("configs" in entry for entry in report.unreached)


def test_a_short_run_names_the_configurations_that_it_left_out(tmp_path):
    report = campaign("rms_norm", "autotuned:correct", tmp_path, cases=1)
    assert report.unreached[-1].startswith("7 of 8 configs of _norm (BLOCK=")


def test_a_kernel_without_any_configuration_that_compiles_is_at_fault(tmp_path):
    report = campaign("rms_norm", "autotuned:has_no_config_that_compiles", tmp_path, cases=1)
    assert [finding.kind for finding in report.findings] == ["error"]
