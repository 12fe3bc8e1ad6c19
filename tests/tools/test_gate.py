"""The gate, in a small repository of plain torch kernels."""

import os
import shutil
import subprocess
import tomllib
from pathlib import Path
from xml.etree import ElementTree

import pytest

from kernelfuzz._engine.corpus import folders

from helpers import EXAMPLE, MASKS, ROOT, commit, edit, git, read_json, write_case

CONFIG = """
[tool.kernelfuzz]
budget = 0.3

[tool.kernelfuzz.targets.mask]
op = "top_k_top_p"
target = "python/lib/mask.py:mask"
sources = ["csrc/*.cu"]

[tool.kernelfuzz.targets.other]
op = "top_k_top_p"
target = "lib.other:other"
"""
KNOWN = """
[[tool.kernelfuzz.targets.mask.known]]
case = "ties.json"
cause = "raises ValueError at mask.py:99"
reason = "a <b>@team</b> | `decision`"
"""
FILES = {
    "pyproject.toml": CONFIG,
    "README.md": "",
    "python/lib/__init__.py": "from . import mask, other\n",
    "python/lib/mask.py": "from .cuts import cut\ndef mask(x, k, p):\n    return cut(x, k, p)\n",
    "python/lib/cuts.py": "from lib.masks import reference as cut\n",
    "python/lib/other.py": "def other(*a):\n import lib.masks as m\n return m.thresholds(*a)\n",
    "python/lib/masks.py": Path(MASKS).read_text(),
    "csrc/mask.cu": '#include "util/warp.cuh"\n',
    "include/util/warp.cuh": "",
}


@pytest.fixture
def gate(cli, tmp_path, monkeypatch):
    for name, content in FILES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)
    git("init", "-qb", "main")
    Path(".git/info/exclude").write_text("r.*\n")
    commit()
    monkeypatch.syspath_prepend(tmp_path / "python")
    (tmp_path / ".git/shipped/top_k_top_p").mkdir(parents=True)
    monkeypatch.setattr(folders, "BUNDLED", tmp_path / ".git/shipped")  # they take seconds
    files = ["--json", "r.json", "--junit", "r.xml", "--markdown", "r.md"]
    return lambda *words: cli("gate", "--base", "main", "--seed", 0, *files, *words)


def ran():
    return [run["name"] for run in read_json("r.json")["runs"]]


def add(path, text="\n"):
    with Path(path).open("a") as file:
        file.write(text)


def raise_if(condition, error="ValueError"):
    edit(
        "python/lib/mask.py",
        "    return",
        f"    if {condition}:\n        raise {error}\n    return",
    )


def test_nothing_touched_passes_and_says_so(gate):
    add("README.md")
    result = gate()
    assert (result.exit_code, ran()) == (0, [])
    assert "no target is touched" in result.stdout
    assert ElementTree.parse("r.xml").getroot().get("skipped") == "2"


@pytest.mark.parametrize(
    ("path", "names"),
    [
        ("python/lib/cuts.py", ["mask"]),
        ("python/lib/other.py", ["other"]),
        ("python/lib/masks.py", ["mask", "other"]),
        ("python/lib/__init__.py", ["mask", "other"]),
        ("include/util/warp.cuh", ["mask"]),
        ("csrc/new.cu", ["mask"]),
        ("pyproject.toml", ["mask", "other"]),
    ],
)
def test_a_change_picks_the_targets_that_depend_on_it(gate, path, names):
    add(path)
    assert (gate("--time", 0.01).exit_code, ran()) == (0, names)


def test_only_the_branchs_own_commits_count(gate, monkeypatch):
    git("branch", "work")
    add("python/lib/other.py")
    commit()
    git("switch", "work")
    add("python/lib/cuts.py")
    commit()
    monkeypatch.chdir("csrc")
    assert (gate().exit_code, ran()) == (0, ["mask"])


def test_a_deleted_helper_does_not_pass(gate):
    git("mv", "python/lib/cuts.py", "python/lib/moved.py")
    result = gate()
    assert (result.exit_code, "cannot import" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("budget", "budgte", "did you mean 'budget'"),
        ("sources", "source", "targets.mask: 'source'; did you mean 'sources'"),
        ("0.3", '"long"', "budget is 'long', but should be a number"),
        ("0.3", "0", "should be above 0"),
        ("0.3", "", "cannot read"),
        ("csrc/", "crsc/", "'crsc/*.cu', which matches no file"),
        ("lib/mask.py", "lib/masc.py", "there is no file"),
        ("lib.other", "elsewhere", "needs sources"),
        ('"top_k_top_p"', '"topk"', "unknown operation 'topk'"),
        ("tool.kernelfuzz", "tool.kernelfuz", "no pyproject.toml"),
        ("0.3", "0.3\nrequire_gpu = true", "has to be checked on a GPU"),
        ('other"\n', f'other"\n{KNOWN}', "ties.json: cannot read it"),
    ],
)
def test_a_mistake_in_the_settings_never_passes(gate, old, new, complaint):
    edit("pyproject.toml", old, new)
    commit()  # so that nothing is touched
    result = gate("--device", "cpu")
    (line,) = result.stderr.splitlines()
    assert (result.exit_code, complaint in line) == (2, True)
    assert ElementTree.parse("r.xml").getroot().get("errors") == "1"
    assert "could not finish" in Path("r.md").read_text()


def test_a_bad_ref_a_missing_gpu_and_a_shallow_clone_never_pass(gate, tmp_path, monkeypatch):
    for words, complaint in (
        (["--base", "mian"], "is no commit"),
        (["--base=--output=x"], "is no commit"),
        (["--device", "cuda:99"], "is missing"),
    ):
        result = gate(*words)
        assert (result.exit_code, complaint in result.stderr) == (2, True)
    git("clone", "--depth", 1, f"file://{tmp_path}", "shallow")
    monkeypatch.chdir("shallow")
    result = gate()
    assert (result.exit_code, "shallow clone" in result.stderr) == (2, True)


@pytest.mark.slow
def test_a_known_entry_covers_its_own_fault_alone(gate):
    write_case(Path("ties.json"), logits=[[1, 0]], k=[1])
    add("pyproject.toml", KNOWN)
    commit()
    raise_if("k is not None")
    assert gate("--time", 1).exit_code == 0
    (known,) = read_json("r.json")["runs"][0]["findings"]
    assert known["count"] > 1
    assert "`` a <b>@team</b> ¦ `decision` ``" in Path("r.md").read_text()
    assert known["known"] in [s.get("message") for s in ElementTree.parse("r.xml").iter("skipped")]

    raise_if("p is not None")  # the same exception, from another line
    assert gate("--time", 1).exit_code == 1
    assert [f["inputs"]["k"] for f in read_json("r.json")["findings"]] == ["None"]
    shutil.rmtree("corpora")

    edit("python/lib/mask.py", "ValueError", "KeyError")
    assert "known for another cause" in gate().stdout
    assert "ties.json" in [finding["case"] for finding in read_json("r.json")["findings"]]

    git("checkout", ".")
    add("python/lib/mask.py")
    result = gate()
    assert (result.exit_code, "ties.json no longer fails" in result.stdout) == (0, True)

    # A CPU has to skip this one, which says nothing about its fault.
    edit("ties.json", '{"op"', '{"sanitizer": "racecheck", "op"')
    result = gate()
    assert (result.exit_code, "no longer fails" in result.stdout) == (0, False)


@pytest.mark.slow
def test_a_known_wrong_answer_does_not_hide_one_with_the_same_symptom(gate):
    write_case(Path("ties.json"), logits=[[2, 1, 1]], k=[2])
    add("pyproject.toml", KNOWN.replace("raises ValueError at mask.py:99", "keeps too few"))
    commit()
    edit("python/lib/cuts.py", "reference", "drops_ties")
    edit("python/lib/mask.py", "k, p)\n", "k, p if p is None else p * 0.9)\n")
    assert gate("--time", 6).exit_code == 1
    new = [f for f in read_json("r.json")["findings"] if f["cause"] == "keeps too few"]
    assert any(finding["inputs"]["p"] != "None" for finding in new)


def test_each_new_finding_is_offered_an_entry(gate):
    Path("corpora/top_k_top_p").mkdir(parents=True)
    for name in "ab":
        write_case(Path(f"corpora/top_k_top_p/{name}.json"), logits=[[1, 0]])
    commit()
    raise_if("True")
    offered = gate("--time", 0.01).stdout.partition("a reason in pyproject.toml:")[2]
    known = tomllib.loads(offered.partition("gate failed")[0])["tool"]["kernelfuzz"]["targets"]
    assert {"a", "b"} <= {Path(entry["case"]).stem for entry in known["mask"]["known"]}


@pytest.mark.slow
def test_refused_layouts_and_skipped_cases_never_read_as_clean(gate):
    add("python/lib/mask.py")
    assert "refused" not in gate("--time", 0.01).stdout
    assert "✅ clean" in Path("r.md").read_text()

    Path("corpora/top_k_top_p").mkdir(parents=True)
    half = {"data": [[1, 0]], "dtype": "float16"}
    write_case(Path("corpora/top_k_top_p/half.json"), logits=half)
    assert gate("--time", 0.01).stdout.endswith(", but 2 cases skipped\n")
    assert "✅" not in Path("r.md").read_text()
    assert "1 case skipped: `the contract does not take float16`" in Path("r.md").read_text()

    padded = {"data": [[1, 0], [0, 1]], "layout": {"padding": 3}}
    write_case(Path("corpora/top_k_top_p/padded.json"), logits=padded)
    raise_if("not x.is_contiguous()")
    result = gate("--time", 0.01)
    assert (result.exit_code, "refused" in result.stdout.splitlines()[-1]) == (0, True)
    summary = Path("r.md").read_text()
    assert "⚠️ no new findings" in summary
    assert "required_layouts" in summary
    skipped = [test.get("message") for test in ElementTree.parse("r.xml").iter("skipped")]
    assert any("refused" in message and "ValueError" in message for message in skipped)
    assert any("float16" in message for message in skipped)


def test_a_targets_text_stays_text(gate):
    raise_if("True", r"ValueError('\x1b[2J ``` ]]><b>')")
    assert gate().exit_code == 1
    assert "\\x1b[2J ``` ]]><b>" in next(ElementTree.parse("r.xml").iter("failure")).text
    assert Path("r.md").read_text().count("````") == 2


@pytest.mark.slow
def test_xdist_workers_bring_back_the_same_verdict(gate, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path("python").absolute()), prepend=os.pathsep)
    raise_if("k is not None")
    add("python/lib/other.py")
    assert gate("-n", 2).exit_code == 1
    runs = read_json("r.json")["runs"]
    assert {run["name"]: len(run["findings"]) for run in runs} == {"mask": 1, "other": 0}
    assert {run["worker"] for run in runs} == {"gw0", "gw1"}


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint")
def test_the_workflows_pass_actionlint():
    workflows = [folder / ".github/workflows/gate.yml" for folder in (ROOT, EXAMPLE)]
    subprocess.run(["actionlint", *workflows], check=True)
