"""How fuzz/conftest.py shares the suite out among xdist's workers."""

import shutil

import pytest

from helpers import ROOT, python

pytestmark = pytest.mark.slow
MODULE = """
import os, pathlib, pytest

def note(name):
    with pathlib.Path("ran").open("a") as ran:
        print(__name__, name, os.environ["PYTEST_XDIST_WORKER"], file=ran)

def test_fuzz():
    note("search")
    if __name__ == "test_doomed":
        os.kill(os.getpid(), 9)

@pytest.mark.parametrize("case", range(4))
def test_corpus(case):
    note(case)
"""


def run_suite(folder, *operations):
    """Its summary, and the module, test and worker of each test that began."""
    shutil.copy(ROOT / "fuzz" / "conftest.py", folder)
    for name in operations:
        (folder / f"test_{name}.py").write_text(MODULE)
    done = python("-m", "pytest", "-n2", "-q", cwd=folder)
    return done.stdout, [line.split() for line in (folder / "ran").read_text().splitlines()]


def test_an_operation_stays_on_one_worker(tmp_path):
    summary, ran = run_suite(tmp_path, "gemm", "rope")
    assert "10 passed" in summary
    places = {(module, worker) for module, _, worker in ran}
    assert len(places) == len({worker for _, worker in places}) == 2


def test_a_search_that_kills_its_worker_fails_once_and_its_replays_still_run(tmp_path):
    summary, ran = run_suite(tmp_path, "doomed", "rope")
    assert "1 failed, 9 passed" in summary
    assert len(ran) == 10
