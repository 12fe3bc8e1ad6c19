"""A user's own suite, run by pytest."""

import shlex

import pytest

from helpers import python, read_json, write_case

pytestmark = pytest.mark.slow

SUITE = """
from targets.masks import drops_ties, reference

def test_right(fuzz):
    fuzz("top_k_top_p", reference, budget="quick")

def test_faulty(fuzz):
    fuzz("top_k_top_p", drops_ties, budget="quick")

def test_missing_library(fuzz):
    fuzz("window_top_k", "trtllm")

def test_misspelt(replay):
    replay(__import__("kernelfuzz").saved_cases("sample")[0], "bundeld")
"""
REPLAY = """
import kernelfuzz, pytest
from targets.masks import drops_ties

OWN = [case for case in kernelfuzz.saved_cases("top_k_top_p") if not case.is_absolute()]

@pytest.mark.parametrize("case", OWN)
def test_corpus(replay, case):
    replay(case, drops_ties)
"""
LOCAL = """
import kernelfuzz, triton, triton.language as tl
from targets.masks import drops_ties

@triton.jit
def touch(ptr):
    tl.store(ptr, tl.load(ptr))

def helper(logits, k, p):
    return drops_ties(logits, k, p)

def test_closure(fuzz):
    @kernelfuzz.target("top_k_top_p", sizes={"V": range(2, 65), "B": [1, 2]}, layouts=())
    def mask(logits, k, p):
        touch[(1,)](logits.clone())
        return helper(logits, k, p)

    fuzz("top_k_top_p", mask, budget="quick")

def test_lambda(replay):
    replay("ties.json", lambda *args: helper(*args))
"""


def test_a_local_function_is_a_target_and_its_hint_replays(tmp_path):
    # In this mode, no other process can import the test's module by its name.
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = --import-mode=importlib")
    (tmp_path / "suite").mkdir()
    (tmp_path / "suite" / "test_local.py").write_text(LOCAL)
    write_case(tmp_path / "ties.json", logits=[[1, 1]], k=[1])

    def findings(*words):
        out = python("-m", *words, "--fuzz-json=r.json", cwd=tmp_path).stdout
        found = read_json(tmp_path / "r.json")["findings"]
        assert {finding["kind"] for finding in found} == {"wrong"}, out
        return found

    found = findings("pytest", "--fuzz-seed=1", "--fuzz-device=cpu")
    assert {finding["replayed"] for finding in found} == {False, True}
    fuzzed = next(finding for finding in found if not finding["replayed"])
    (again,) = findings(*shlex.split(fuzzed["replay"]))
    assert (again["case"], again["replayed"]) == (fuzzed["case"], True)


def test_a_suite_finds_saves_and_replays(tmp_path):
    (tmp_path / "test_mine.py").write_text(SUITE)
    options = ("-v", "-n", 2, "-rs", "--fuzz-seed", 1, "--fuzz-device", "cpu")
    out = python("-m", "pytest", *options, cwd=tmp_path).stdout
    assert "2 failed, 1 passed, 1 skipped" in out
    for words in (
        "kernelfuzz replay corpora/",
        "tensorrt_llm is not installed",
        "seed 1",
        "cases by family, shape and layout",
    ):
        assert words in out

    (tmp_path / "test_mine.py").write_text(REPLAY)
    saved = len(list(tmp_path.glob("corpora/top_k_top_p/*.json")))
    assert f" {saved} failed in" in python("-m", "pytest", cwd=tmp_path).stdout


def test_the_plugin_and_the_help_load_no_torch():
    code = (
        "import sys, kernelfuzz._pytest.plugin, kernelfuzz._cli.main; print('torch' in sys.modules)"
    )
    assert python("-c", code).stdout == "False\n"
