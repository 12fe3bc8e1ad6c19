"""The HTML page, and the kinds of picture."""

import json
import shutil
from html.parser import HTMLParser
from pathlib import Path

import torch

from kernelfuzz._core.picture import error_map, frequencies, ranking
from kernelfuzz._report.documents import document, read_reports

from helpers import MASKS, ROOT, read_json, write_case

OLD_REPORT = ROOT / "tests/data/first_release_report.json"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def test_a_ranking_shows_both_cutoffs_of_a_long_row():
    scores = torch.arange(50_000.0)
    picture = ranking("logits", scores, scores >= 49_000, 40, 40)
    expected, actual = (picture.cuts[f"{name} cutoff"] for name in ("expected", "actual"))
    states = [bar.state for bar in picture.bars]
    assert (states[expected - 1 : expected + 1], states[actual - 1 : actual + 1]) == (
        ["good", "bad"],
        ["bad", "plain"],
    )
    assert len(states) < 32


def test_frequencies_pool_the_tail_and_keep_every_draw():
    rates = torch.full((1000,), 1e-3)
    counts = torch.cat([torch.tensor([0]), torch.full((999,), 100)])
    bars = frequencies("row", counts, rates, rates).bars
    assert [bar.state for bar in bars[:2]] == ["missing", "good"]
    assert sum(int(bar.text.split()[0].replace(",", "")) for bar in bars) == counts.sum()


def test_one_wrong_element_shows_in_a_large_map():
    expected, window = torch.zeros(300, 5000), torch.arange(5000) < 4000
    actual = expected.clone()
    actual[299, 7] = actual[0, 4999] = torch.nan
    cells = error_map(actual, expected, expected, window).cells
    (wrong,) = [cell for row in cells for cell in row if cell.state == "bad"]
    assert (wrong.text.startswith("out[299, 7] is nan"), cells[0][-1].state) == (True, "outside")


def test_a_stray_write_gets_the_picture_of_its_memory(cli):
    case = write_case(Path("a.json"), logits={"data": [[1, 0, 2]] * 2, "layout": {"padding": 3}})
    words = ["--target", f"{MASKS}:writes_past_the_end", "--json", "r.json", "--html", "r.html"]
    assert cli("replay", case, *words).exit_code == 1
    (cells,) = read_json("r.json")["findings"][0]["picture"]["cells"]
    assert [cell["label"] for cell in cells[:8]] == [
        *[""] * 3,
        "[1, 0]",
        "[1, 1]",
        "[1, 2]",
        "writes",
        "",
    ]
    assert "strides (6, 1)" in Page("r.html").text
    assert json.loads(json.dumps(document(*read_reports(Path("r.json"))))) == read_json("r.json")


def test_any_other_fault_gets_the_picture_of_its_input(cli):
    case = write_case(Path("a.json"), logits=[[1, 0]], k=[2])
    assert cli("replay", case, "--target", f"{MASKS}:changes_k", "--html", "r.html").exit_code == 1
    assert "k as it lies in memory" in Page("r.html").text


def test_text_stays_text_and_nothing_is_loaded(cli):
    hostile = '"><script>alert(1)</script><img src=x onerror=alert(1)>'
    case = write_case(Path("a.json"), logits=[[1, 1]], k=[1])
    cli("replay", case, "--target", f"{MASKS}:drops_ties", "--json", "r.json")
    report = read_json("r.json")
    (finding,) = report["findings"]
    finding["picture"]["bars"][0] |= {"label": hostile, "text": hostile}
    finding["picture"] |= {"caption": hostile, "legend": {"missing": hostile}}
    finding |= dict.fromkeys(("cause", "message", "target", "case"), hostile)
    report |= {"target": hostile, "environment": {"device": hostile}, "errors": [hostile]}
    Path("r.json").write_text(json.dumps(report))
    assert cli("report", "r.json", "--html", "r.html").exit_code == 0
    page = Page("r.html")
    assert page.text.count(hostile) > 8
    assert not {"script", "img", "link"} & page.tags
    assert not {"src", "onerror"} & page.attributes


def test_a_report_of_the_first_release_opens_whole(cli):
    old, new = read_json(OLD_REPORT), document(*read_reports(OLD_REPORT))
    assert old.pop("findings")[0].items() <= new["findings"][0].items()
    assert old.items() <= new.items()
    assert cli("report", shutil.copy(OLD_REPORT, "."), "--html", "r.html").exit_code == 0
    assert "draws a filtered token" in Page("r.html").text
