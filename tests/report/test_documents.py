"""Reports as JSON."""

from kernelfuzz._core.outcome import Outcome
from kernelfuzz._core.report import Report
from kernelfuzz._core.verdict import Power, Sharpness
from kernelfuzz._report.documents import document, read_reports, write_json


def test_what_a_pass_could_have_seen_is_written_and_read_back(tmp_path):
    report = Report("rms_norm", "norm.py:rms_norm", "cpu")
    report.count(Outcome(sharpness=Sharpness(100, 3, 0.25), power=Power(4096, 0.01)), ["V: 8"])
    write_json(tmp_path / "r.json", document(report))
    (read,) = read_reports(tmp_path / "r.json")
    assert (read.sharpness, read.power) == (Sharpness(100, 3, 0.25), report.power)
