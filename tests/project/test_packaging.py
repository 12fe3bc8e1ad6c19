"""The wheel and a git URL give the whole product."""

import re
import shutil
import tomllib
import zipfile

import numpy
import pytest
import torch
import triton

from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.requirements import OLDEST, check_requirements

from helpers import EXAMPLE, ROOT, commit, edit, git, python, read_json, write_case


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkout")
    for name in ("src", "kernels", "oracles", "corpora"):
        junk = shutil.ignore_patterns("__pycache__", "*.egg-info")
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=junk)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    git("init", "-q", cwd=folder)
    commit(folder)
    return folder


@pytest.fixture(scope="module")
def wheel(checkout, tmp_path_factory):
    folder, copy = tmp_path_factory.mktemp("wheel"), tmp_path_factory.mktemp("copy")
    shutil.copytree(checkout, copy, symlinks=True, dirs_exist_ok=True)  # building litters
    assert python("-m", "build", "--outdir", folder, copy).returncode == 0
    return next(folder.glob("*.whl"))


@pytest.mark.slow
def test_the_wheel_matches_the_tree(checkout, wheel):
    package = checkout / "src" / "kernelfuzz"
    tree = {
        f"kernelfuzz/{path.relative_to(package)}"
        for top in package.iterdir()
        for path in (top, *top.rglob("*"))
        if path.is_file()
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == tree


@pytest.mark.slow
def test_the_gate_from_a_wheel_catches_a_fault_and_its_return(wheel, tmp_path):
    site, repository = tmp_path / "site", tmp_path / "repository"
    assert python("-m", "pip", "install", "--no-deps", "--target", site, wheel).returncode == 0
    shutil.copytree(EXAMPLE, repository)
    kernel, right, wrong = repository / "my_kernels/norm.py", "/ width + eps", "/ BLOCK + eps"
    git("init", "-qb", "main", cwd=repository)
    commit(repository)
    git("switch", "-qc", "faster", cwd=repository)

    def installed(*words):
        return python(*words, cwd=repository, PYTHONPATH=str(site))

    def gate():
        words = ["--base", "main", "--device", "cpu", "--seed", 0, "--time", 3]
        files = ["--json", tmp_path / "r.json", "--html", tmp_path / "r.html"]
        status = installed(site / "bin/kernelfuzz", "gate", *words, *files).returncode
        return status, read_json(tmp_path / "r.json")

    assert installed("-c", "import kernelfuzz as k; print(k.__file__)").stdout.startswith(str(site))
    edit(kernel, right, wrong)
    commit(repository)
    status, report = gate()
    finding = report["findings"][0]
    assert (status, finding["kind"], finding["replayed"]) == (1, "wrong", False)
    assert read_json(repository / finding["case"])["args"]["x"]["shape"] == [1, 3]
    assert "error map" in (tmp_path / "r.html").read_text()

    edit(kernel, wrong, right)
    commit(repository)  # with the case
    status, report = gate()
    assert (status, [run["name"] for run in report["runs"]]) == (0, ["rms_norm"])
    assert report["cases"] > report["runs"][0]["replayed"] > 0

    git("branch", "-f", "main", cwd=repository)
    edit(kernel, right, wrong)
    commit(repository)
    status, report = gate()
    assert status == 1
    assert finding["case"] in [again["case"] for again in report["findings"] if again["replayed"]]


@pytest.mark.slow
def test_a_git_url_installs_and_runs_elsewhere(checkout, tmp_path):
    site = tmp_path / "site"
    assert (
        python(
            "-m", "pip", "install", "--no-deps", "--target", site, f"git+file://{checkout}"
        ).returncode
        == 0
    )
    where = python(
        "-c",
        "import kernelfuzz; print(kernelfuzz.saved_cases('indexer')[0])",
        cwd=tmp_path,
        PYTHONPATH=str(site),
    )
    assert where.stdout.startswith(str(site))
    case = write_case(tmp_path / "case.json", logits=[[3, 2, 1, -110]], p=[0.5])
    result = python(site / "bin" / "kernelfuzz", "replay", case, cwd=tmp_path, PYTHONPATH=str(site))
    assert (result.returncode, "1 case" in result.stdout) == (0, True)


def test_installing_cannot_replace_a_vendors_torch_or_triton():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    named = [line for line in project["dependencies"] if line.startswith(tuple(OLDEST))]
    assert sorted(named) == ["numpy", "torch"]


@pytest.mark.parametrize(
    ("library", "version"), [(torch, "2.9.1+cu130"), (triton, "3.5.1"), (numpy, "1.26.4")]
)
def test_tensorrt_llms_old_pins_are_refused_by_name(library, version, monkeypatch):
    monkeypatch.setattr(library, "__version__", version)
    with pytest.raises(SetupError, match=f"{library.__name__} .* has {re.escape(version)}"):
        check_requirements()


def test_a_vendors_prerelease_of_the_oldest_torch_is_taken(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.11.0a0+eb65b36914.nv26.02")
    assert check_requirements() is None


@pytest.mark.slow
def test_a_missing_triton_is_told_in_one_line(tmp_path):
    (tmp_path / "triton.py").write_text("raise ModuleNotFoundError(\"No module named 'triton'\")")
    result = python("-m", "kernelfuzz", "run", "top_k_top_p", cwd=tmp_path)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "pip install triton" in result.stderr
