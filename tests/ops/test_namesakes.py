"""A user's operation with the name of a bundled one, as when a release bundles that name."""

import json
from pathlib import Path

import pytest
import torch

import kernelfuzz
from kernelfuzz._core.case import Case
from kernelfuzz._core.errors import SetupError
from kernelfuzz._engine.corpus.files import load_case, save_case
from kernelfuzz._ops import declare
from kernelfuzz._ops.catalogue import bundled_operation, open_operation
from kernelfuzz._tools.like import from_example, open_any

from helpers import ROOT, commit, git, read_json, write_case

NAME = "top_k_top_p"
SHIPPED = min((ROOT / "corpora" / NAME).glob("*.json"))
DEFINITION = f"""
import kernelfuzz

kernelfuzz.operation("{NAME}", arguments={{"x": kernelfuzz.tensor("n")}}, reference=lambda x: -x)
"""
KERNELS = f"""
import kernelfuzz

@kernelfuzz.target("{NAME}", sizes={{"n": range(1, 9)}})
def right(x):
    return -x

def faulty(x):
    return -x.abs()
"""
pytestmark = pytest.mark.usefixtures("cli")


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def project(settings=""):
    table = f'[tool.kernelfuzz]\noperations = ["own.py"]\n{settings}'
    write({"own.py": DEFINITION, "mine.py": KERNELS, "pyproject.toml": table})


@pytest.mark.parametrize(
    ("files", "target"),
    [
        ({"mine.py": DEFINITION}, "mine.py:f"),
        ({"mine.py": "import own", "own.py": DEFINITION}, "mine.py:f"),
        (
            {"own/__init__.py": "from . import op", "own/op.py": DEFINITION, "own/k.py": ""},
            "own.k:f",
        ),
        ({"pyproject.toml": '[tool.kernelfuzz]\noperations = ["o.py"]', "o.py": DEFINITION}, ""),
    ],
)
def test_it_takes_precedence_wherever_it_is_defined(files, target):
    write(files)
    assert open_operation(NAME, target).positional == ["x"]


def test_nothing_is_imported_for_a_bundled_name_that_nobody_defines():
    table = '[tool.kernelfuzz]\noperations = ["own.py"]'
    other = DEFINITION.replace(NAME, "other") + "1 / 0"
    write({"pyproject.toml": table, "own.py": other, "mine.py": KERNELS + "1 / 0"})
    assert open_operation(NAME, "mine.py:right").bundled


def test_it_gets_no_bundled_case_or_target(cli):
    project()
    released = write_case(Path("released.json"), NAME, x=[1.0])
    assert not load_case(released)[0].bundled
    assert load_case(SHIPPED)[0].bundled
    assert kernelfuzz.saved_cases(NAME) == []
    (section,) = (part for part in cli("list").stdout.split("\n\n") if part.startswith(NAME))
    assert section == f"{NAME}(x): your own"
    assert "has no bundled kernel" in cli("show", released, "--script").stderr


def test_an_adapter_keeps_to_the_bundled_operation():
    project()
    open_operation(NAME)
    code = f"import kernelfuzz\nkernelfuzz.target({NAME!r}, sizes={{'V': [8]}})"
    exec(code, {"__name__": "kernelfuzz._ops.sampling.adapters.top_k_top_p"})
    with pytest.raises(SetupError, match="axis"):
        exec(code, {"__name__": "mine"})


@pytest.fixture
def bundled_later(monkeypatch):
    for module in ("kernelfuzz._engine.corpus.files", declare.__name__):
        monkeypatch.setattr(f"{module}.FIRST_RELEASE", ())


@pytest.mark.usefixtures("bundled_later")
def test_a_reference_keeps_its_name_and_its_cases_stay_apart():
    def top_k_top_p(x):
        return -x

    inferred = from_example(top_k_top_p, (torch.ones(3),))
    own = save_case(Path("corpora"), inferred, Case({"x": torch.ones(3)}), {})
    other = save_case(Path("corpora"), *load_case(SHIPPED))
    assert (inferred.name, kernelfuzz.saved_cases(NAME)) == (NAME, [own])
    assert (load_case(own)[0], load_case(other)[0]) == (inferred, bundled_operation(NAME))

    assert open_any(NAME, None, ()).bundled
    assert {own, other} & {*kernelfuzz.saved_cases(NAME)} == {other}
    with pytest.raises(SetupError, match="a case of your own"):
        load_case(own)


@pytest.mark.slow
def test_the_gate_and_replay_take_its_cases_from_before_the_name_was_bundled(cli):
    project(f'[tool.kernelfuzz.targets.{NAME}]\ntarget = "mine.py:right"')
    Path("corpora", NAME).mkdir(parents=True)
    case = write_case(Path("corpora", NAME, "released.json"), NAME, x=[-1.0])
    Path(case.with_name("bundled.json")).write_text(
        json.dumps(read_json(SHIPPED) | {"bundled": True})
    )
    git("init", "-q")
    commit()
    result = cli("gate", "--all", "--time", 1, "--json", "r.json")
    assert (result.exit_code, read_json("r.json")["runs"][0]["replayed"]) == (0, 1), result.output
    assert cli("replay", case, "--target", "mine.py:faulty").exit_code == 1


@pytest.mark.slow
def test_a_definition_that_no_text_shows_is_not_taken_for_the_bundled_one(cli):
    write({"mine.py": (DEFINITION + KERNELS).replace(f'"{NAME}"', '"top_k" + "_top_p"')})
    result = cli("run", NAME, "--target", "mine.py:right")
    assert (result.exit_code, f"mine.py:{NAME}" in result.stderr) == (2, True)
