"""The manual's examples and commands run, in a folder like a newcomer's, on a few cases each."""

import json
import re
import runpy
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from kernelfuzz._cli.main import main
from kernelfuzz._engine.search.budget import BUDGETS, Budget

from helpers import ROOT, python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
# What these need is a library, a download or a second machine; only their options are checked.
ELSEWHERE = re.compile(r"--target (vllm|flashinfer|sglang|deep_gemm)|dumps/|CASE|h200\.json")

MY_KERNELS = """
from targets.masks import reference
from targets.w8a8 import reference as gemm


def top_k_top_p(logits, k, p):
    return reference(logits, k, p)


def scale_rows(x, factor):
    return x * factor[:, None]


def is_tuned(arch, cu_num, dtype, m, n, k):
    return False
"""
TABLE = "gfx,cu_num,M,N,K,kernelId,splitK\ngfx950,256,16,512,4096,21,0\n"


def blocks(page, language):
    fenced = re.findall(r"^( *)```(\w*)\n(.*?)^\1```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [re.sub(f"(?m)^{indent}", "", code) for indent, kind, code in fenced if kind == language]


def commands(page, language="sh"):
    text = "".join(blocks(page, language)).replace("\\\n", " ")
    lines = re.split(r"\n(?! )", text)
    return [
        line[line.index("kernelfuzz ") :] for line in lines if re.search(r"(^| )kernelfuzz ", line)
    ]


@pytest.fixture
def newcomer(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(BUDGETS, "default", Budget(cases=3))
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("my_kernels.py", "mine.py"):
        Path(name).write_text(MY_KERNELS)
    np.save("logits.npy", np.random.default_rng(0).random((2, 64), np.float32))
    Path("aiter/configs").mkdir(parents=True)
    for name in ("a4w4_blockscale_tuned_gemm.csv", "a8w8_tuned_gemm.csv"):
        Path("aiter/configs", name).write_text(TABLE)
    Path("a8w8_tuned_gemm.csv").write_text(TABLE)
    shutil.copytree(ROOT / "kernels" / "tuned", "aiter/ops/triton/configs")
    return cli


@each_page
def test_its_examples_and_commands_run(page, newcomer):
    for number, code in enumerate(blocks(page, "python")):
        named = re.match(r"# (\S+\.py)\n", code)
        path = Path(named[1] if named else f"example_{number}.py")
        path.write_text(code)
        if not named:  # a named one is imported by the command below it
            runpy.run_path(str(path), {"top_k_top_p": lambda logits, k, p: logits})
    for number, text in enumerate(blocks(page, "json")):
        path = Path(f"case_{number}.json")
        path.write_text(text)
        assert newcomer("show", path).output.startswith(json.loads(text)["op"])
    for command in commands(page):
        if not ELSEWHERE.search(command):
            result = newcomer(*shlex.split(command, comments=True)[1:])
            assert result.exit_code in (0, 1), (command, result.output)


def test_the_pytest_examples_pass(newcomer, tmp_path):
    examples = {code for page in PAGES for code in blocks(page, "python") if "my_kernels" in code}
    for number, code in enumerate(examples):
        Path(f"test_{number}.py").write_text(code)
    result = python("-m", "pytest", "-q", "--fuzz-budget=quick", cwd=tmp_path)
    assert result.returncode == 0, result.stdout


def test_the_gates_settings_are_read(newcomer):
    settings = "".join(blocks(ROOT / "docs" / "gate.md", "toml"))
    case = next(iter((ROOT / "corpora" / "top_k_top_p").glob("*.json")))
    for name in re.findall(r'"(\S+?\.\w+)[":]', settings):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(case.read_text() if name.endswith(".json") else MY_KERNELS)
    Path("pyproject.toml").write_text(settings)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "Start"]):
        subprocess.run([*git, *words], check=True)
    result = newcomer("gate", "--base", "HEAD")
    assert result.exit_code == 0, result.output


@each_page
def test_its_options_scripts_and_links_exist(page):
    for usage in commands(page) + commands(page, ""):
        command = main
        for word in usage.split()[1:]:
            command = getattr(command, "commands", {}).get(word, command)
        assert command is not main, usage
        known = {name for parameter in command.params for name in parameter.opts}
        assert set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", usage)) <= known, usage
    text = page.read_text()
    for script in re.findall(r"python (\S+\.py)", text):
        assert (ROOT / script).exists(), script
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", linked.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], anchor
