"""The wheel and a git URL give the whole product, and the layers keep to themselves."""

import ast
import shutil
import subprocess
import zipfile

import pytest

from helpers import ROOT, python, write_case


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkout")
    for name in ("src", "kernels", "oracles", "corpora"):
        junk = shutil.ignore_patterns("__pycache__", "*.egg-info")
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=junk)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    for words in (
        "init -q",
        "add .",
        "-c user.name=test -c user.email=test@localhost commit -qm tree",
    ):
        subprocess.run(["git", *words.split()], cwd=folder, check=True)
    return folder


def test_the_wheel_matches_the_tree(checkout, tmp_path):
    package = checkout / "src" / "kernelfuzz"
    tree = {
        f"kernelfuzz/{path.relative_to(package)}"
        for top in package.iterdir()
        for path in (top, *top.rglob("*"))
        if path.is_file()
    }
    assert python("-m", "build", "--outdir", tmp_path, checkout).returncode == 0
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == tree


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


def imports(folder):
    for path in (ROOT / folder).glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                yield node.module
            elif isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)


def test_oracles_know_no_kernel_and_kernels_no_engine():
    assert not [
        name for name in imports("oracles") if name.startswith(("triton", "kernelfuzz.kernels"))
    ]
    assert {name.split(".")[1] for name in imports("kernels") if name.startswith("kernelfuzz")} == {
        "kernels"
    }
