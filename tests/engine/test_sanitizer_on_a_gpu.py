"""The real compute-sanitizer, on kernels whose faults seldom or never change an answer."""

import json
import shutil
from pathlib import Path

import pytest

from kernelfuzz._engine.execute import sanitizer

from helpers import DEVICE, ROOT, python

pytestmark = pytest.mark.skipif(
    bool(sanitizer.why_unavailable(DEVICE)) or not shutil.which("nvcc"),
    reason="needs an NVIDIA GPU and the CUDA toolkit",
)
TARGETS = ROOT / "tests" / "targets"


def kernelfuzz(folder, *words):
    report = folder / "report.json"
    done = python(
        "-m", "kernelfuzz", *words, "--json", report, cwd=folder, ROW_SUMS_BUILD=str(folder)
    )
    assert done.returncode in (0, 1), done.stderr
    return json.loads(report.read_text())


def sanitized(folder, name):
    target = f"--target=targets.sanitized:{name}"
    return kernelfuzz(folder, "run", "row_sums", target, "--sanitize", "--seed=0", "--cases=60")


def place(file, comment):
    lines = (TARGETS / file).read_text().splitlines()
    return next(f"{file}:{n}" for n, line in enumerate(lines, 1) if line.endswith(comment))


@pytest.mark.parametrize(
    ("name", "symptom", "file", "comment"),
    [
        ("misses_a_barrier", "races in shared memory", "row_sums.cu", "overwrites"),
        ("reads_past_its_rows", "reads global memory out of bounds", "sanitized.py", "reads x"),
        ("reads_an_empty_buffer", "reads uninitialised memory", "sanitized.py", "reads the bias"),
    ],
)
def test_a_report_is_a_finding_that_replays(name, symptom, file, comment, tmp_path):
    findings = sanitized(tmp_path, name)["findings"]
    assert [one["cause"] for one in findings] == [f"{symptom} at {place(file, comment)}"]
    (finding,) = findings
    assert json.loads(Path(tmp_path, finding["case"]).read_text())["sanitizer"]
    (again,) = kernelfuzz(tmp_path, *finding["replay"].split()[1:])["findings"]
    assert again["cause"] == finding["cause"]


@pytest.mark.parametrize("name", ["with_its_barrier", "stays_inside"])
def test_the_correct_twins_pass(name, tmp_path):
    report = sanitized(tmp_path, name)
    assert report["findings"] == []
    assert len(report["coverage"]["sanitizer"]) == 3
