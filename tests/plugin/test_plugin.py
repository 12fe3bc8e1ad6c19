"""A user's own suite, run by pytest."""

from helpers import python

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


def test_a_suite_finds_saves_and_replays(tmp_path):
    (tmp_path / "test_mine.py").write_text(SUITE)
    out = python(
        "-m", "pytest", "-n", 2, "-rs", "--fuzz-seed", 1, "--fuzz-device", "cpu", cwd=tmp_path
    ).stdout
    assert "2 failed, 1 passed, 1 skipped" in out
    for words in (
        "kernelfuzz replay corpora/",
        "tensorrt_llm is not installed",
        "seed 1",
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
