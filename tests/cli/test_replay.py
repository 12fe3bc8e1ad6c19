"""What `replay` and `show --script` tell of saved cases, and where the corpus is."""

import itertools
import json
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest

import kernelfuzz
from kernelfuzz._core.case import Case
from kernelfuzz._core.layout import Layout
from kernelfuzz._engine.corpus import folders
from kernelfuzz._engine.search import replay
from kernelfuzz._engine.search.offsets import offsets_hint
from kernelfuzz._ops.catalogue import find_operation
from kernelfuzz._pytest.collector import Collector

from helpers import MASKS, UNRULY, mask_args, python, read_json, write_case

DISTANT_ROWS = {"data": [[3, 2, 1]] * 3, "layout": {"span": 2**31}}


def found_with(target, path="a.json", **args):
    case = write_case(Path(path), **(args or {"logits": [[2, 1, 1]], "k": [2]}))
    case.write_text(json.dumps(json.loads(case.read_text()) | {"found": {"target": target}}))
    return case


@pytest.mark.slow
def test_the_last_line_says_whose_kernel_passed_and_replays_the_one_that_failed(cli):
    Path("it's; mine.py").write_text(
        "from targets.masks import drops_ties\nopen('imported', 'w').close()\n"
    )
    case = found_with("it's; mine.py:drops_ties")
    result = cli("replay", case)
    said, _, command = result.stdout.splitlines()[-1].partition(": ")
    assert said.startswith("Only the kernel bundled with kernelfuzz passed.")
    assert (result.exit_code, Path("imported").exists()) == (0, False)
    assert cli(*shlex.split(command)[1:]).exit_code == 1
    assert "mine.py" not in cli("replay", case, "--target", f"{MASKS}:reference").stdout


@pytest.mark.slow
@pytest.mark.parametrize("target", ["lib/mask.py:drops_ties", "lib.mask:drops_ties"])
def test_the_projects_targets_are_the_default_in_any_of_its_folders(cli, monkeypatch, target):
    for folder in ("lib", "docs", "corpora", "shipped/top_k_top_p"):
        Path(folder).mkdir(parents=True)
    Path("shared.py").write_text("from targets.masks import drops_ties")
    Path("lib/mask.py").write_text("from shared import drops_ties")
    Path("pyproject.toml").write_text(
        f"[tool.kernelfuzz.targets]\ntop_k_top_p.target = '{MASKS}:reference'\n"
        f"fast = {{ op = 'top_k_top_p', target = '{target}' }}"
    )
    found_with(target, "corpora/a.json")
    monkeypatch.setattr(folders, "BUNDLED", Path("shipped").resolve())
    monkeypatch.chdir("docs")
    result = cli("replay", "--json", "r.json")
    right, faulty = read_json("r.json")["runs"]
    assert (result.exit_code, right["cases"], right["failed"], faulty["failed"]) == (1, 1, 0, 1)
    assert "the kernel that failed" not in result.stdout
    command = shlex.split(faulty["findings"][0]["replay"])
    assert python("-m", *command, cwd=Path.cwd()).returncode == 1


def test_a_mistake_in_the_settings_does_not_fall_back_on_the_bundled_kernel(cli):
    Path("pyproject.toml").write_text("[tool.kernelfuzz.targets]\ntopk.target = 'bundled'")
    result = cli("replay", found_with("mine.py:f"))
    assert (result.exit_code, result.stdout) == (2, "")
    assert "tool.kernelfuzz.targets.topk: unknown operation" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("runs", "confirmed"), [(2, [0]), (3, [1])])
def test_an_interrupt_loses_no_finding(cli, monkeypatch, runs, confirmed):
    """The second case fails in a used process, and the third run is its second try."""
    cases = [write_case(Path("a.json"), logits=[[1]]), found_with("", "b.json")]
    cases.append(write_case(Path("c.json"), logits=[[2]]))
    calls, run_case = itertools.count(), replay.run_case

    def interrupted(worker, case):
        if next(calls) == runs:
            raise KeyboardInterrupt
        return run_case(worker, case)

    monkeypatch.setattr(replay, "run_case", interrupted)
    result = cli("replay", *cases, "--target", f"{MASKS}:drops_ties", "--json", "r.json")
    report = read_json("r.json")
    assert (result.exit_code, report["interrupted"], report["failed"]) == (1, True, 1)
    assert [finding["runs"] for finding in report["findings"]] == confirmed
    assert "wrong: keeps too few" in result.stdout


@pytest.mark.slow
def test_cases_of_other_operations_are_one_line_but_a_misspelt_target_is_named(cli):
    write_case(Path("a.json"), "sample", logits=[[0, "-inf"]], seed=0)
    write_case(Path("b.json"), "window_top_k", scores=[[0]], ks=[0], ke=[1], k=1)
    write_case(Path("c.json"), logits=[[0]])
    result = cli("replay", ".", "--target", "targets.samplers:gumbel")
    assert result.exit_code == 0
    assert "skipped 2×: cases of other operations than the target's" in result.stdout
    result = cli("replay", ".", "--target", "bundeld")
    assert "did you mean 'bundled'" in result.stderr
    assert result.stdout.endswith(": nothing was checked\n")


def test_a_huge_strides_finding_points_at_32_bit_offsets(cli):
    case = write_case(Path("a.json"), logits=DISTANT_ROWS)
    words = ["--target", f"{UNRULY}:multiplies_rows_in_32_bits", "--device", "cpu"]
    said = cli("replay", case, *words).stdout
    assert "the row stride of logits is 1,073,741,824, so offsets pass 2³¹" in said
    assert 'leave "huge_stride" out' in said


@pytest.mark.parametrize(
    ("rows", "layout", "kind"),
    [
        (1, {"rows_before": 2**15}, "huge_batch"),
        (1, {"rows_before": 9}, ""),
        (2, {"span": 2**20}, ""),
    ],
)
def test_only_offsets_that_pass_32_bits_are_pointed_at(rows, layout, kind):
    case = Case(mask_args([[0] * 2**14] * rows), {"logits": Layout(**layout)})
    hint = offsets_hint(find_operation("top_k_top_p"), case)
    assert f'leave "{kind}" out' in hint if kind else not hint


@pytest.mark.slow
def test_a_huge_strides_script_touches_a_few_pages_and_fails_only_faulty_kernels(cli):
    case = write_case(Path("a.json"), logits=DISTANT_ROWS)
    for name, target in (
        ("right", f"{MASKS}:reference"),
        ("writes", f"{MASKS}:writes_past_the_end"),
        ("wraps", f"{UNRULY}:multiplies_rows_in_32_bits"),
    ):
        Path(f"{name}.py").write_text(cli("show", case, "--script", "--target", target).stdout)
    assert "On a GPU this allocates 8.0 GiB" in Path("right.py").read_text()
    code = """
import psutil, pytest, runpy
kept = runpy.run_path("right.py")
assert psutil.Process().memory_info().rss < 2**31
pytest.raises(AssertionError, runpy.run_path, "writes.py").match("outside a tensor")
runpy.run_path("wraps.py")
"""
    result = python("-c", code, cwd=Path.cwd(), CUDA_VISIBLE_DEVICES="")
    assert (result.returncode, "in _first_column" in result.stderr) == (-11, True), result.stderr


def pytests_corpus(root, option=None):
    options = SimpleNamespace(fuzz_corpus=option, fuzz_json=None, fuzz_html=None)
    return Collector(SimpleNamespace(option=options, rootpath=root)).settings["corpus"]


def test_the_configured_corpus_is_every_default(cli, tmp_path, monkeypatch):
    Path("pyproject.toml").write_text('[tool.kernelfuzz]\ncorpus = "cases"')
    Path("below").mkdir()
    Path("shipped/top_k_top_p").mkdir(parents=True)
    monkeypatch.setattr(folders, "BUNDLED", tmp_path / "shipped")
    monkeypatch.setattr("kernelfuzz._cli.replay.NAMES", ["top_k_top_p"])
    monkeypatch.chdir("below")
    case = write_case(Path("a.json"), logits=[[1, 0]])
    for more in ([], ["--corpus", "named"]):
        cli("import", "top_k_top_p", case, "--target", f"{MASKS}:reference", *more)
    (saved,) = kernelfuzz.saved_cases("top_k_top_p")
    assert saved.parent == Path("../cases/top_k_top_p")
    assert Path("named/top_k_top_p", saved.name).exists()
    assert "\n1 case in" in cli("replay", "--target", f"{MASKS}:reference").stdout
    assert (pytests_corpus(tmp_path), pytests_corpus(tmp_path, "named")) == ("../cases", "named")

    for value, complaint in (("1", "should be a string"), ("cases", "cannot read")):
        (tmp_path / "pyproject.toml").write_text(f"[tool.kernelfuzz]\ncorpus = {value}")
        assert complaint in cli("run", "top_k_top_p").stderr


@pytest.mark.parametrize("settings", ["[tool.kernelfuzz]\nbudgte = 1", "no TOML"])
def test_without_the_key_the_corpus_stays_where_it_was(cli, tmp_path, monkeypatch, settings):
    Path("pyproject.toml").write_text(settings)
    Path("below").mkdir()
    monkeypatch.chdir("below")
    assert (folders.default_corpus(), pytests_corpus(tmp_path)) == (Path("corpora"), "../corpora")
