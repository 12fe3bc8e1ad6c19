"""The mutation score of the real kernels counts what it says, for the fuzzer and `assert_close`."""

import json
import runpy
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from kernelfuzz._tools.mutation.kernels import functions_in, is_jitted
from kernelfuzz._tools.mutation.marks import Trace
from kernelfuzz._tools.mutation.mutants import mutants_of

from helpers import ROOT, python

FOLDER = ROOT / "benchmarks" / "real_kernels"
DOUBLING = """
import os, pathlib, sys, types
os.environ["TRITON_INTERPRET"] = "1"
sys.path.append(sys.argv[1])
import torch, triton, triton.language as tl
from example_call import ExampleCall
from kernelfuzz._tools.mutation.kernels import functions_in, is_jitted
from kernelfuzz._tools.mutation.mutants import mutants_of

@triton.jit
def kernel(x, out, n):
    offs = tl.arange(0, 8)
    tl.store(out + offs, tl.load(x + offs, mask=offs < n) * 2.0)

def double(x):
    kernel[(1,)](x, out := torch.empty_like(x), len(x))
    return out

trial = types.SimpleNamespace(
    functions=lambda: (lambda x: 2 * x, double, None), examples=lambda: [[torch.randn(8)]]
)
call = ExampleCall(trial)
for mutant in mutants_of(filter(is_jitted, functions_in(pathlib.Path(__file__).resolve()))):
    print(mutant.after, call.outcome(mutant))
"""


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    return runpy.run_path(str(FOLDER / "mutate.py"))["score"].callback.__globals__


def test_a_sample_has_lines_that_never_ran_but_no_guide(script, tmp_path, monkeypatch):
    kernels = [*filter(is_jitted, functions_in(ROOT / "tests" / "targets" / "mutable.py"))]
    passed = [SimpleNamespace(trace=Trace({kernel.entry for kernel in kernels}))]
    guide, *rest = (one.id for one in script["mutants_in_order"](passed))
    assert {guide, *rest} == {one.id for one in mutants_of(kernels)}
    (tmp_path / "guides").write_text(guide)
    monkeypatch.setitem(script, "GUIDES", tmp_path / "guides")
    assert [one.id for one in script["mutants_in_order"](passed)] == rest


def test_the_score_counts_both_sides_and_refuses_a_wrong_label(script, tmp_path, monkeypatch):
    fates = {
        "both": ("killed", "differs"),
        "ours": ("killed", "passes"),
        "raises": ("invalid", "raises"),
        "never run": ("unreached", "passes"),
        **dict.fromkeys(("missed", "internal", "equivalent"), ("survived", "passes")),
    }
    usual = {"trial": "a.b", "line": 1, "before": "x", "after": "y"}
    results = [
        {**usual, "id": name, "status": ours, "assert_close": theirs}
        for name, (ours, theirs) in fates.items()
    ]
    (tmp_path / "a.b.jsonl").write_text("\n".join(map(json.dumps, results)))
    labels = {name: name for name in ("missed", "internal", "equivalent")}
    monkeypatch.setitem(script, "read_labels", lambda: labels)

    result = CliRunner().invoke(script["score"], [str(tmp_path)])
    assert result.exit_code == 0
    assert "4 that are not equivalent: kernelfuzz kills 2 (50.0%" in result.stdout
    assert "assert_close 1 (25.0%" in result.stdout
    assert "3 of those on lines that ran: kernelfuzz kills 2 (66.7%" in result.stdout
    assert "5 that a direct launch could tell apart: kernelfuzz kills 2 (40.0%" in result.stdout

    labels["ours"] = labels.pop("equivalent")
    result = CliRunner().invoke(script["score"], [str(tmp_path)])
    assert result.exit_code == 1
    assert "unexplained: equivalent" in result.stderr
    assert "killed, though labelled equivalent: ours" in result.stderr


@pytest.mark.slow
def test_the_example_call_sees_a_wrong_factor_but_no_wrong_mask(tmp_path):
    (path := tmp_path / "doubling.py").write_text(DOUBLING)
    lines = python(str(path), str(FOLDER)).stdout.splitlines()
    assert "tl.load(x + offs, mask=offs < n) * 4.0 differs" in lines
    assert "offs <= n passes" in lines
