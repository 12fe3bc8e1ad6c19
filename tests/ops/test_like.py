"""Fuzzing a kernel from its torch reference and one example call."""

import itertools
import re
import runpy
import shlex
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import kernelfuzz
from kernelfuzz._core.case import Case
from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.layout import Layout
from kernelfuzz._engine.search.budget import BUDGETS, Budget
from kernelfuzz._ops import registry
from kernelfuzz._ops._inference.wording import in_brief

from helpers import commit, edit, git, python, read_json
from in_process import define, first_failure, outcome, small_specs

pytestmark = pytest.mark.usefixtures("cli")  # which forgets the operations afterwards


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape))).to(dtype)


def write(key, cache, slots):
    live, page = slots >= 0, cache.shape[1]
    cache[slots[live] // page, slots[live] % page] = key[live]


def write_in_a_loop(key, cache, slots):
    cache = cache.clone()
    for row, slot in zip(key, slots.tolist(), strict=True):
        cache[slot] = row
    return cache


def doubles_into(x, into):
    into.data.copy_(x * 2)


def rope(x, cos):
    return x * cos[:, None]


def segment_sums(x, starts):
    return torch.stack([x[a:b].sum(0) for a, b in itertools.pairwise(starts)])


def masked_sum(x, counts):
    return (x * (torch.arange(x.shape[1]) < counts[:, None])).sum(1)


@pytest.mark.parametrize(
    ("reference", "like", "lines"),
    [
        (
            lambda a, b: a @ b,
            (randn(4, 8), randn(8, 16)),
            {"b": "float32[N, K]", "returns": "[M, K]"},
        ),
        (
            lambda x: x[:, : x.shape[1] // 2] * x[:, x.shape[1] // 2 :],
            randn(3, 64),
            {"x": "float32[M, 2*N]"},
        ),
        (
            lambda x: x.unflatten(1, (-1, 32)).amax(2),
            [randn(3, 96)],
            {"x": "float32[M, N*32]", "returns": "[M, N]"},
        ),
        (
            lambda q, k: q * k.repeat_interleave(4, 0),
            (randn(8, 5), randn(2, 5)),
            {"q": "float32[M*4, N]"},
        ),
        (lambda x, width: x.view(-1, width) + 1, (randn(3, 7), 7), {"x": "float32[M, width]"}),
        (
            lambda x, dim: x.softmax(dim),
            (randn(2, 3, 5), {"dim": 2}),
            {"x": "float32[M, N, K]", "dim": "2"},
        ),
        (
            lambda x, ids: x[ids],
            (randn(9, 4), torch.tensor([8, 0, 0])),
            {"ids": "int64[K], indices into M"},
        ),
        (
            write,
            (randn(3, 8), randn(5, 4, 8), torch.tensor([19, -1, 2])),
            {
                "cache": "float32[K, L, N], updated in place",
                "slots": "int64[M], distinct indices into K*L, or -1",
            },
        ),
        (
            write_in_a_loop,
            (randn(3, 8), randn(5, 8), torch.tensor([4, 0, 2])),
            {"slots": "int64[M], distinct indices into K"},
        ),
        (doubles_into, (randn(3, 8), randn(3, 8)), {"into": "float32[M, N], updated in place"}),
        (
            segment_sums,
            (randn(9, 4), torch.tensor([0, 2, 2, 9])),
            {"starts": "int64[K+1], offsets into M"},
        ),
        (
            masked_sum,
            (randn(3, 10), torch.tensor([4, 10, 1])),
            {"counts": "int64[M], lengths up to N"},
        ),
        (
            rope,
            (randn(5, 3, 8), randn(5, 4).repeat(1, 2)),
            {"cos": "float32[M, 8], with the example's values"},
        ),
    ],
)
def test_what_is_inferred(reference, like, lines):
    op = define(reference=reference, like=like)
    assert lines.items() <= in_brief(op).items()
    assert first_failure(op, reference, 12) is None


def test_rows_are_independent_only_if_the_reference_shows_it():
    assert define(reference=lambda x: x.softmax(1), like=randn(4, 6)).batch == "M"
    assert define(reference=lambda x: x.softmax(0), like=randn(4, 6)).batch is None
    for largest in range(4):
        x = torch.ones(4, 6).index_fill(0, torch.tensor(largest), 9)
        assert define(reference=lambda x: x / x.max(), like=x).batch is None


def group_maxima(x):
    return F.pad(x.abs(), (0, -x.shape[1] % 128)).unflatten(1, (-1, 128)).amax(2)


@pytest.mark.parametrize("reference", [group_maxima, lambda x: x[:, :8] * 2])
def test_a_size_that_only_looks_constant_is_left_to_the_reference(reference):
    op = define(reference=reference, like=randn(4, 200))
    assert op.outputs is None
    assert first_failure(op, reference, 12) is None


def test_a_wrong_guess_at_a_size_accuses_no_kernel():
    op = define(reference=group_maxima, like=randn(4, 20))
    assert "another shape" in outcome(op, group_maxima, Case({"x": randn(4, 200)})).skipped


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.device("meta")])
def test_the_modes_of_a_test_do_not_matter(mode):
    x = randn(4, 6)
    with mode():
        op = define(reference=lambda x: x + torch.arange(x.shape[1]), like=x.clone())
    assert op.batch == "M"


def test_a_kernel_may_keep_its_own_copy_of_a_fixed_tensor():
    weight = randn(6)
    op = define(reference=lambda x, w: x * w, like=(randn(4, 6), weight), fixed=["w"])
    assert first_failure(op, lambda x, w: x * weight, 24, layouts=[]) is None


def test_a_stated_tolerance_judges_hostile_inputs_where_no_bound_can_be_derived():
    def reference(x):
        return torch.special.bessel_j0(x.topk(4).values)

    def clamps(x):
        return reference(x.clamp(-9, 9))

    op = define(reference=reference, like=randn(3, 16), tolerance={"rtol": 1e-3, "atol": 1e-3})
    assert "refuses" in outcome(op, reference, Case({"x": randn(3, 2)})).skipped
    assert first_failure(op, reference, 30) is None
    assert first_failure(op, clamps, 30)


@pytest.mark.parametrize("fixed", ["K", "x[-1]", "cos"])
def test_an_axis_or_an_argument_can_be_held(fixed):
    x, cos = randn(5, 3, 8), randn(5, 8)
    calls = [
        s.expand("cpu")
        for s in small_specs(define(reference=rope, like=(x, cos), fixed=[fixed]), 20)
    ]
    assert {call["x"].shape[2] for call in calls} == {8}
    assert len({call["x"].shape[1] for call in calls}) > 2
    assert all(torch.equal(call["cos"], cos) for call in calls) == (fixed == "cos")


def rms_norm(x, weight, eps):
    wide = x.float()
    return weight * (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt()).to(x.dtype)


def norm_by(mean_square):
    def kernel(x, weight, eps):
        return (x.float() / mean_square(x, eps).sqrt() * weight).to(x.dtype)

    return kernel


def squares(x):
    return x.float().square()


NORMS = {
    "rounds once": (
        norm_by(lambda x, eps: squares(x).flip(1).sum(1, True) / x.shape[1] + eps),
        False,
    ),
    "squares in fp16": (norm_by(lambda x, eps: x.square().float().mean(1, True) + eps), True),
    "adds eps outside": (
        norm_by(lambda x, eps: (squares(x).mean(1, True).sqrt() + eps) ** 2),
        True,
    ),
    "loses a column": (
        norm_by(lambda x, eps: squares(x)[:, :1024].sum(1, True) / x.shape[1] + eps),
        True,
    ),
    "has its own eps": (norm_by(lambda x, eps: squares(x).mean(1, True) + 1e-6), True),
}


@pytest.mark.parametrize("name", NORMS)
def test_hostile_inputs_and_a_derived_bound_tell_right_from_wrong(name):
    like = (randn(4, 512, dtype=torch.float16), randn(512, dtype=torch.float16), 1e-6)
    kernel, faulty = NORMS[name]
    torch.testing.assert_close(kernel(*like), rms_norm(*like), rtol=2e-3, atol=1e-5)
    assert bool(first_failure(define(reference=rms_norm, like=like), kernel, 100)) == faulty


def test_an_input_that_the_reference_refuses_is_never_passed_on():
    def reference(x):
        assert x.abs().max() < 50
        return x * 2

    def kernel(x):
        return x * 2 / (x.abs().max() < 50)

    op = define(reference=reference, like=randn(4, 6))
    assert "refuses" in outcome(op, kernel, Case({"x": torch.full((1, 1), 99.0)})).skipped
    assert first_failure(op, kernel, 40) is None


def test_a_kernels_own_check_narrows_the_guess_but_another_error_is_a_finding():
    def checks(x):
        assert x.shape[1] % 2 == 0
        return x.relu()

    op, odd = define(reference=F.relu, like=randn(4, 6)), Case({"input": torch.ones(1, 3)})
    assert "the target refuses" in outcome(op, checks, odd).skipped
    assert outcome(op, lambda x: x.view(-1, 2).relu().view_as(x), odd).fault.kind == "error"


def test_a_kernel_may_refuse_neither_the_example_nor_a_required_layout():
    def packed_and_narrow(x):
        assert x.is_contiguous()
        assert x.shape[1] < 8
        return x.relu()

    padded = Case({"input": randn(4, 6)}, {"input": Layout(padding=2)})
    op = define(reference=F.relu, like=randn(4, 6))
    assert outcome(op, packed_and_narrow, padded).refusal
    assert outcome(op, packed_and_narrow, padded, required_layouts=["padded"]).fault.kind == "error"
    with pytest.raises(SetupError, match="refuses the example itself"):
        first_failure(define(reference=F.relu, like=randn(4, 9)), packed_and_narrow, 9)


def test_a_term_of_the_contract_widens_the_bound():
    def in_tf32(a, b):
        return (a.view(torch.int32) & -(2**13)).view(torch.float32) @ b

    op = define(reference=lambda a, b: a @ b, like=(randn(4, 8), randn(8, 16)))
    assert first_failure(op, in_tf32, 20, layouts=[])
    assert first_failure(op, in_tf32, 20, layouts=[], tf32=True) is None


@pytest.mark.parametrize(
    ("like", "more", "complaint"),
    [
        ((randn(2),), {}, "does not fit rope"),
        ((randn(2, 3, 4), randn(5, 4)), {}, "raises RuntimeError.*on the example"),
        ((1, 2), {}, "needs a tensor"),
        (([randn(2)], randn(2)), {}, "x holds tensors"),
        ((randn(2, 3, 4), randn(2, 4)), {"fixed": ["coss"]}, "did you mean 'cos'"),
    ],
)
def test_a_bad_example_is_named(like, more, complaint):
    with pytest.raises(SetupError, match=complaint):
        define(reference=rope, like=like, **more)


@pytest.mark.slow
def test_one_fault_is_one_finding_in_all_dtypes_and_keeps_the_size_of_its_error(cli):
    Path("turn.py").write_text(TURN)
    words = ["--like", "turn.py:example", "--cases", 24, "--seed", 0, "--json", "r.json"]
    assert cli("run", "turn.py:turn", "--target", "turn.py:drifts", *words).exit_code == 1
    (finding,) = read_json("r.json")["findings"]
    assert finding["count"] > 10
    assert re.fullmatch(r"too large by [0-2](\.\d+)?%.*", finding["detail"])


TURN = """
import torch
import kernelfuzz

def turn(x, cos):
    return (x.float() * cos).to(x.dtype)

def example():
    return torch.randn(4, 64), torch.rand(64)

@kernelfuzz.target(turn, dtypes=[torch.float32, torch.float16], layouts=[])
def drifts(x, cos):
    return (x.float() * cos * (1 + 2**-8)).to(x.dtype)
"""
FILE = """
import torch
import kernelfuzz

def swiglu(gate, up, *, limit):
    return torch.nn.functional.silu(gate.clamp(max=limit)) * up

def example():
    return torch.randn(4, 96).bfloat16(), torch.randn(4, 96).bfloat16(), {"limit": 20.0}

@kernelfuzz.target(swiglu, sizes={"N": range(8, 200, 8)})
def right(gate, up, limit):
    assert gate.shape[1] % 8 == 0
    gate = gate.float().clamp(max=limit)
    return (gate / (1 + (-gate).exp()) * up).to(up.dtype)

def clamps_at_7(gate, up, limit):
    return swiglu(gate, up, limit=min(limit, 7))

def test_inside(fuzz):
    fuzz(swiglu, lambda *both, limit: clamps_at_7(*both, limit), like=example(), budget="quick")
"""
LIKE = ["--like", "act.py:example", "--device", "cpu"]
FEW = ["--seed", 0, "--cases", 16]


@pytest.fixture
def act():
    Path("act.py").write_text(FILE)


@pytest.fixture
def run_pytest(monkeypatch, capsys):
    """In this process and with a few cases, as tests/plugin has the plugin in a new one."""
    monkeypatch.setitem(BUDGETS, "quick", Budget(cases=8))

    def run(*words):
        pytest.main(["--fuzz-device=cpu", *words])
        registry.DEFINED.clear()
        return capsys.readouterr().out

    return run


@pytest.mark.slow
def test_the_commands_work_from_a_reference(cli, act):
    words = ["run", "act.py:swiglu", *LIKE, *FEW, "--json", "r.json", "--target"]
    result = cli(*words, "act.py:right")
    assert (result.exit_code, "refuses" in result.stdout) == (0, False)
    assert "gate     bfloat16[M, N]" in result.stdout
    assert 0 < read_json("r.json")["sharpness"]["share"] <= 1

    assert cli(*words, "act.py:clamps_at_7").exit_code == 1
    (finding,) = read_json("r.json")["findings"]
    assert finding["detail"]
    registry.DEFINED.clear()  # the command has to name all that it needs
    assert cli(*shlex.split(finding["replay"])[1:]).exit_code == 1
    case = [finding["case"], "--reference", "act.py:swiglu"]
    assert cli("replay", *case, "--target", "act.py:swiglu", "--device", "cpu").exit_code == 0
    Path("script.py").write_text(cli("show", *case, "--script").stdout)
    assert "AssertionError: out[" in python("script.py", cwd=Path.cwd()).stderr

    both = ["act.py:right", "act.py:clamps_at_7", *FEW, "-x"]
    assert cli("diff", "act.py:swiglu", *both, *LIKE).exit_code == 1
    gate = torch.full((2, 8), 9.0).bfloat16()
    torch.save({"args": (gate, gate), "kwargs": {"limit": 20.0}}, "call.pt")
    dump = ["act.py:swiglu", "call.pt", "--like", "call.pt", "--device", "cpu", "--target"]
    assert cli("import", *dump, "act.py:right").exit_code == 0
    assert cli("import", *dump, "act.py:clamps_at_7").exit_code == 1


@pytest.mark.slow
def test_the_printed_description_can_be_edited_and_run(cli, act):
    code = cli("describe", "act.py:swiglu", "--like", "act.py:example").stdout
    Path("op.py").write_text(f"from act import *\n{code}")
    words = ["run", "op.py:swiglu", *FEW, "-x", "--device", "cpu", "--target"]
    assert [cli(*words, f"act.py:{name}").exit_code for name in ("right", "clamps_at_7")] == [0, 1]


@pytest.mark.slow
def test_a_test_finds_a_fault_and_replays_it_the_next_time(act, run_pytest):
    first = run_pytest("act.py", "--fuzz-seed=0")
    assert "gives a wrong value" in first
    assert "pytest act.py::test_inside --fuzz-replay=" in first
    assert ".json fails" in run_pytest("act.py")


ONE_REFERENCE = """
import pytest, torch

def scaled(x, k):
    return x * k

@pytest.mark.parametrize("k", [3, 5])
def test_times_five(fuzz, k):
    fuzz(scaled, lambda x, k: x * 5, like=(torch.randn(2, 4), k), budget="quick")
"""


@pytest.mark.slow
def test_a_case_is_not_held_against_a_test_with_another_example(run_pytest):
    Path("test_k.py").write_text(ONE_REFERENCE)
    assert "1 failed, 1 passed" in run_pytest("--fuzz-seed=0")


@pytest.mark.slow
def test_the_gate_checks_a_captured_call(cli, act):
    names = runpy.run_path("act.py")
    *both, limit = names["example"]()
    kernelfuzz.capture(names["swiglu"])(names["right"])(*both, **limit)
    registry.DEFINED.clear()
    (captured,) = Path("captured/swiglu").glob("*.json")
    entry = f'op = "act.py:swiglu"\nlike = "{captured}"\ntarget = "act.py:right"'
    Path("pyproject.toml").write_text(f"[tool.kernelfuzz.targets.act]\n{entry}\n")
    git("init", "-qb", "main")
    commit()
    edit("act.py", "1 + (-gate)", "2 + (-gate)")  # the first case shows it
    result = cli("gate", "--base", "main", "--time", 1, "--device", "cpu", "--seed", 0)
    assert (result.exit_code, "gives a wrong value" in result.stdout) == (1, True)
    assert cli("replay", "corpora", "--device", "cpu").exit_code == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("torch.special.bessel_j0(x)", "bessel_j0"),
        ("(x + 1e9) - 1e9", "too wide"),
    ],
)
def test_a_reference_that_can_show_nothing_is_a_set_up_error(cli, body, complaint):
    Path("r.py").write_text(
        f"import torch\nf = lambda x: {body}\ne = lambda: torch.rand(4, 8) / 99\n"
    )
    words = ["--like", "r.py:e", "--fixed", "x", "--cases", 9, "--device", "cpu"]
    result = cli("run", "r.py:f", "--target", "r.py:f", *words)
    assert (result.exit_code, complaint in result.stderr) == (2, True)


@pytest.mark.parametrize("name", ["args", "contract", "outputs"])
def test_an_argument_may_have_a_name_that_verdicts_use(name):
    reference = eval(f"lambda {name}: {name} + 1")
    op = define(reference=reference, like=(randn(3, 5),))
    assert outcome(op, reference, Case({f"{name}_": randn(3, 5)})).fault is None
    with pytest.raises(SetupError, match="pass that argument by position"):
        define(reference=reference, like={name: randn(3, 5)})
