"""Lining up the reports of several runs."""

from pathlib import Path

import pytest
import torch

from kernelfuzz._engine.execute.checksums import checksum

from helpers import MASKS, ROOT, read_json, write_case


def test_a_checksum_sees_one_bit_a_swap_and_a_shape():
    values = torch.arange(6.0)
    variants = [values, values.view(2, 3), values[[0, 1, 2, 3, 5, 4]], values.view(torch.int32)]
    variants += [torch.cat([-values[:1], values[1:]]), values * torch.tensor([1, -1, -1, 1, 1, 1])]
    assert len(set(map(checksum, variants))) == len(variants)
    assert checksum(values.repeat_interleave(2)[::2]) == checksum(values)


@pytest.mark.slow
def test_compare_tells_identical_from_right_from_wrong(cli):
    def run(name, function, *words):
        target = f"{MASKS}:{function}"
        words = ["--cases", 30, "--seed", 0, "--corpus", name, "--json", f"{name}.json", *words]
        cli("run", "top_k_top_p", "--target", target, *words)

    for name, function in zip("abc", ("reference", "reference", "thresholds"), strict=True):
        run(name, function)
    same, right = (cli("compare", "a.json", other) for other in ("b.json", "c.json"))
    assert (same.exit_code, same.stdout.splitlines()[-1]) == (0, "30 bit-identical")
    assert (right.exit_code, "different but right: the tie rule" in right.stdout) == (0, True)

    run("d", "drops_ties", "-x")
    wrong = cli("compare", "a.json", "b.json", "d.json", "--html", "r.html")
    assert (wrong.exit_code, "wrong only on d.json" in wrong.stdout) == (1, True)
    assert "wrong only on d.json" in Path("r.html").read_text()

    key, result = next(iter(read_json("b.json")["results"].items()))
    Path("b.json").write_text(Path("b.json").read_text().replace(result["input"], "0"))
    other = cli("compare", "a.json", "b.json")
    assert (other.exit_code, key.partition("/")[2] in other.stdout) == (2, True)

    for name, shard in (("e", "1/2"), ("f", "2/2")):
        run(name, "reference", "--shard", shard, "--cases", 4)
    apart = cli("compare", "e.json", "f.json")
    assert (apart.exit_code, "no case in common" in apart.stderr) == (2, True)


def test_compare_lines_up_replays_of_one_corpus(cli):
    case = write_case(Path("case.json"), logits=[[1, 1]], k=[1])
    for name in ("reference", "drops_ties"):
        cli("replay", case, "--target", f"{MASKS}:{name}", "--json", f"{name}.json")
    result = cli("compare", "reference.json", "drops_ties.json")
    assert (result.exit_code, "wrong only on drops_ties.json" in result.stdout) == (1, True)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("{", "not JSON"),
        ('{"op": "sample"}', "not a report"),
        ('{"format": 2, "cases": 1}', "upgrade"),
        ('{"format": 1, "cases": "many", "op": null, "target": "", "device": ""}', "whole number"),
        ((ROOT / "tests/data/first_release_report.json").read_text(), "records no case"),
    ],
    ids=range(5),
)
def test_compare_names_what_is_wrong_with_a_report(cli, content, complaint):
    Path("a.json").write_text(content)
    result = cli("compare", "a.json", "b.json")
    assert (result.exit_code, complaint in result.stderr) == (2, True)
