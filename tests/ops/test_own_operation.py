"""An operation defined through the public API: the example's RMSNorm."""

import shlex
import shutil
from pathlib import Path

import pytest

import kernelfuzz
from kernelfuzz._core.errors import SetupError

from helpers import EXAMPLE, edit, python, read_json

pytestmark = pytest.mark.slow

KERNELS = """
import os, torch

def right(x, weight, eps):
    normed = x.float() * (x.float().square().mean(1, keepdim=True) + eps).rsqrt()
    return normed.to(x.dtype) * weight

def squares_in_its_dtype(x, weight, eps):
    return (x * (x.square().float().mean(1, keepdim=True) + eps).rsqrt() * weight).to(x.dtype)

def ignores_strides(x, weight, eps):
    return right(x.as_strided(x.shape, (x.shape[1], 1)) if x.stride(1) == 1 else x, weight, eps)

def crashes(x, weight, eps):
    return os.abort() if x.shape[1] > 2 else right(x, weight, eps)
"""
PAIR = """
import kernelfuzz

def integers(rng, n):
    return {"x": rng.integers(-99, 99, n), "by": 7}

def divide(x, by):
    return x // by, x % by

OP = kernelfuzz.operation(
    "divide",
    arguments={"x": kernelfuzz.tensor("n", dtypes=[__import__("torch").int32]), "by": int},
    inputs=[integers],
    reference=divide,
    legal=lambda x, by: by > 0,
    sizes={"n": range(1, 9)},
)

def truncates(x, by):
    return x // by, x.fmod(by)

def test_both(fuzz, replay):
    fuzz(OP, divide, budget="quick")
    assert kernelfuzz.saved_cases(OP)
    for case in kernelfuzz.saved_cases(OP):
        replay(case, divide)
"""


@pytest.fixture
def run(cli):
    shutil.copy(EXAMPLE / "rms_norm_op.py", ".")
    Path("mine.py").write_text(KERNELS)
    words = ["--seed", 0, "--cases", 150, "-x", "--json", "r.json"]
    return lambda name: cli("run", "rms_norm_op.py:rms_norm", "--target", f"mine.py:{name}", *words)


def test_a_right_kernel_is_not_accused(run):
    assert run("right").exit_code == 0
    coverage = read_json("r.json")["coverage"]
    assert (len(coverage["inputs"]), len(coverage["x.dtype"])) == (3, 3)


@pytest.mark.parametrize(
    ("name", "kinds"),
    [("ignores_strides", {"wrong", "invalid"}), ("crashes", {"crash"})],
)
def test_layouts_isolation_shrinking_and_replay_come_free(cli, run, name, kinds):
    assert run(name).exit_code == 1
    (finding,) = read_json("r.json")["findings"]
    rows, width = read_json(finding["case"])["args"]["x"]["shape"]
    assert (finding["kind"] in kinds, rows * width <= 4) == (True, True)
    for function, status in ((name, 1), ("right", 0)):
        assert cli("replay", finding["case"], "--target", f"mine.py:{function}").exit_code == status


def test_its_replay_command_and_its_script_work_in_a_new_process(cli, run):
    assert run("squares_in_its_dtype").exit_code == 1
    (finding,) = read_json("r.json")["findings"]
    assert python("-m", *shlex.split(finding["replay"]), cwd=Path.cwd()).returncode == 1
    script = cli("show", finding["case"], "--script").stdout
    assert "kernelfuzz" not in script
    Path("script.py").write_text(script)
    assert "AssertionError: out[0" in python("script.py", cwd=Path.cwd()).stderr
    edit("script.py", "squares_in_its_dtype", "right")
    assert python("script.py", cwd=Path.cwd()).returncode == 0


def test_a_target_may_bring_its_operation_and_pytest_takes_it(cli):
    Path("test_pair.py").write_text(PAIR)
    result = cli("run", "divide", "--target", "test_pair.py:truncates", "-x", "--seed", 0)
    assert (result.exit_code, "gives a wrong value in out[1]" in result.stdout) == (1, True)
    assert "1 passed" in python("-m", "pytest", "--fuzz-device=cpu", cwd=Path.cwd()).stdout


def test_a_case_cannot_name_a_module(cli):
    Path("trap.py").write_text("open('ran', 'w')")
    Path("a.json").write_text('{"op": "trap.py:x", "args": {}, "found": {"target": "trap.py:x"}}')
    for words in (["show"], ["show", "--script"], ["replay"]):
        assert "unknown operation" in cli(*words, "a.json").stderr
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("size=width)", "size=width + 1)", "weight has shape"),
        (', "eps": 1e-6', ', "epsilon": 1e-6', "should return a dict of x, weight, eps"),
        ("x = x.double()", "x = x.dobule()", "reference() raises AttributeError"),
        ('"eps": float', '"eps": 1e-6', "should be kernelfuzz.tensor(), kernelfuzz.scalar()"),
    ],
)
def test_a_mistake_in_the_definition_is_not_the_kernels(run, old, new, complaint):
    edit("rms_norm_op.py", old, new)
    result = run("right")
    assert (result.exit_code, complaint in result.stderr) == (2, True)


def test_an_axis_has_to_be_one():
    with pytest.raises(SetupError, match="is no axis"):
        kernelfuzz.tensor("rows", "2**D")
