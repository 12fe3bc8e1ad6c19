"""The manual's examples and commands run, in a folder like a newcomer's, on a few cases each.

A command has to exit with 0, unless its comment says "exit status N". A block marked `python` is
run, and one marked `py` is an excerpt.
"""

import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from kernelfuzz._cli.main import main
from kernelfuzz._engine.search.budget import BUDGETS, Budget

from helpers import EXAMPLE, ROOT, commit, environment, git, python

TUTORIAL = ROOT / "docs" / "tutorial.md"
MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES = [*MANUAL, EXAMPLE / "README.md"]
# What these need is a library, a download or a second machine; only their options are checked.
ELSEWHERE = re.compile(r"--target (vllm|flashinfer|sglang|deep_gemm)|dumps/|CASE|h200\.json")

MY_KERNELS = """
from kernelfuzz.kernels.tuned_lookup import tuned_lookup
from targets.masks import reference
from targets.w8a8 import reference as gemm


def top_k_top_p(logits, k, p):
    return reference(logits, k, p)


def scale_rows(x, factor):
    return x * factor[:, None]


def is_tuned(arch, cu_num, dtype, m, n, k):
    return tuned_lookup(arch, cu_num, dtype, m, n, k) is not None
"""
TABLE = "gfx,cu_num,M,N,K,kernelId,splitK\ngfx950,256,16,512,4096,21,0\n"

# "far" and "reach" are plain English too, so they count only where they are written as names.
# The JSON report has a stored key `mended`.
RETIRED = re.compile(
    r"\b(drafts?|stud(y|ies)|accidents?|corners?|vast|preceded|pulses?|nursery|standouts?"
    r"|mend(s|ed|ing)?(?!`)|far_columns|far (layouts?|rows|strides?))\b|[`\"](far|reach)[`\"]",
    re.IGNORECASE,
)
SPECULATIVE = re.compile(r"speculative|chain|draft (tokens?|models?)", re.IGNORECASE)


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def fenced(page):
    """Each block of code, with its language."""
    found = re.findall(r"^( *)```(\w*)\n(.*?)^\1```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [(kind, re.sub(f"(?m)^{indent}", "", code)) for indent, kind, code in found]


def blocks(page, language):
    return [code for kind, code in fenced(page) if kind == language]


def commands(page, language="sh"):
    text = "".join(blocks(page, language)).replace("\\\n", " ")
    lines = re.split(r"\n(?! )", text)
    return [
        line[line.index("kernelfuzz ") :] for line in lines if re.search(r"(^| )kernelfuzz ", line)
    ]


def expected_status(command):
    stated = re.search(r"#.*exit status (\d+)", command)
    return int(stated[1]) if stated else 0


def retired_words(text):
    """By paragraph or table row. One that tells of an alias may use any of them."""
    passages = [" ".join(one.split()) for one in re.split(r"\n\n|\n(?=\|)", text)]
    return [
        match[0]
        for passage in passages
        for match in RETIRED.finditer(passage)
        if "alias" not in passage
        and not (match[0].lower().startswith("draft") and SPECULATIVE.search(passage))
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


@pytest.mark.slow
@each([page for page in MANUAL if page != TUTORIAL])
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
            assert result.exit_code == expected_status(command), (command, result.output)


def shell(command, folder):
    """Returns the result, and the folder in which the command leaves the reader."""
    interpreter = shlex.quote(sys.executable)
    script = f"""
        python() {{ {interpreter} "$@"; }}
        kernelfuzz() {{ python -m kernelfuzz "$@"; }}
        git() {{ command git -c user.name=test -c user.email=test@localhost "$@"; }}
        exec 2>&1
        {command}
    """
    result = subprocess.run(
        ["bash", "-c", script], cwd=folder, env=environment(), capture_output=True, text=True
    )
    return result, folder / command[3:] if command.startswith("cd ") else folder


@pytest.mark.slow
def test_the_tutorial_goes_as_it_says(tmp_path):
    folder, printed = tmp_path / "checkout", ""
    shutil.copytree(ROOT / "examples" / "tutorial", folder / "examples" / "tutorial")
    # Sizes, times and hashes vary, but how each step ends does not.
    endings = r"wrong: gives a wrong weight|in replay|AssertionError|no findings|gate \w+:"
    for language, code in fenced(TUTORIAL):
        if language == "sh":
            printed = ""
            for command in code.splitlines():
                result, folder = shell(command, folder)
                printed += result.stdout
                assert result.returncode == expected_status(command), (command, result.stdout)
        elif language == "text":
            shown = re.findall(endings, code)
            assert shown, code
            assert all(ending in printed for ending in shown), printed
        else:
            source = folder / {"py": "router.py", "toml": "pyproject.toml"}[language]
            assert all(line in source.read_text() for line in code.splitlines()), code


@pytest.mark.slow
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
    git("init", "-q")
    commit()
    result = newcomer("gate", "--base", "HEAD")
    assert result.exit_code == 0, result.output


@each(PAGES)
def test_its_options_scripts_and_links_exist(page):
    for usage in commands(page) + commands(page, ""):
        command = main
        for word in usage.split()[1:]:
            command = getattr(command, "commands", {}).get(word, command)
        assert command is not main, usage
        known = {name for parameter in command.params for name in parameter.opts}
        assert set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", usage)) <= known, usage
    text = page.read_text()
    for path in re.findall(r"(?:python |`)((?:benchmarks|examples|src|tests)/[\w./-]*)[`\s]", text):
        assert (ROOT / path).exists(), path
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", linked.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], anchor


@each(PAGES)
def test_it_uses_no_retired_word(page):
    assert retired_words(page.read_text()) == []


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("Drafts come in groups, and each is a study.", ["Drafts", "study"]),
        ("A chain accepts drafts by accident.", ["accident"]),
        ("The key `mended` lists what is mended.", ["mended"]),
        ('Leave out `far` and "reach".', ["`far`", '"reach"']),
        ("How far can a server reach? We recommend less.", []),
        ("`vast` is an alias.\n\nA pulse.", ["pulse"]),
        ("| `reach` | An alias |\n| `preceded` | Rows |", ["preceded"]),
    ],
)
def test_retired_words_are_told_from_plain_english(text, found):
    assert retired_words(text) == found
