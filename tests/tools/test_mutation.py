"""Mutants of a small Triton kernel, and what the command makes of them."""

import ast
import contextlib
import itertools
import json
import runpy
from dataclasses import replace

import pytest
from click.testing import CliRunner

from kernelfuzz._tools.mutation.hunt import Hunt, passing_cases
from kernelfuzz._tools.mutation.kernels import functions_in, is_jitted
from kernelfuzz._tools.mutation.mutants import mutants_of

from helpers import ROOT, read_json, worker

FILE = ROOT / "tests" / "targets" / "mutable.py"
UNMASKED = "tl.load(logits_ptr + row * stride_row + offs)"
HARMLESS = "tl.program_id(0).to(tl.int32)"


def mutants(path=FILE):
    return mutants_of(filter(is_jitted, functions_in(path)))


def mutant(after):
    (found,) = (m for m in mutants() if m.after == after)
    return found


def line_of(text):
    return FILE.read_text().partition(text)[0].count("\n") + 1


def mutate(cli, *words, target=f"{FILE}:route"):
    return cli("mutate", "moe_gate", "--target", target, "--seed", 0, "--cases", 6, *words)


@pytest.fixture(scope="module")
def hunting():
    with worker("moe_gate", "mutable:route") as running:
        with contextlib.closing(passing_cases(running, 0)) as cases:
            passed = list(itertools.islice(cases, 25))
        yield running, passed


@pytest.mark.parametrize(
    ("code", "kind", "after"),
    [
        ("y = x < n", "comparison", "x <= n"),
        ("y = 0 <= x < n", "comparison", "0 <= x <= n"),
        ("y = x >> 4", "off by one", "x >> 3"),
        ("y = tl.cdiv(n, 8)", "off by one", "n // 8"),
        ("for i in range(0, n, 8): pass", "off by one", "range(0, n - 1, 8)"),
        ("y = tl.load(x, m, 0)", "dropped mask", "tl.load(x)"),
        ("tl.store(x, y, mask=m)", "dropped mask", "tl.store(x, y)"),
        ("y = m & (x < n)", "dropped term", "m"),
        ("y += x", "dropped term", "y = x"),
        ("tl.debug_barrier()", "dropped statement", "pass"),
        ("y = x * stride_am", "stride", "x * stride_ak"),
        ("y = strides[0]", "stride", "strides[1]"),
        ("y = x.to(tl.int64)", "narrower type", "x.to(tl.int32)"),
        ("pass", "narrower type", "n: tl.int32"),
        ("y = tl.maximum(x, n)", "arithmetic", "tl.minimum(x, n)"),
        ("y = x if m else n", "branch", "x if True else n"),
        ("y = tl.where(m, x, -float('inf'))", "constant", "tl.where(m, x, -0.0)"),
    ],
)
def test_each_kind_of_mistake_is_made(tmp_path, code, kind, after):
    path = tmp_path / "k.py"
    path.write_text(f"@triton.jit\ndef k(n: tl.int64, stride_bm, stride_am, stride_ak):\n  {code}")
    assert (kind, after) in {(m.kind, m.after) for m in mutants(path)}


def test_hints_shapes_and_host_code_are_left_alone(tmp_path):
    path = tmp_path / "k.py"
    path.write_text(
        "@triton.jit(repr=1 + 1)\ndef k(x, B: tl.constexpr = 8):\n"
        "  tl.static_assert(B > 0)\n  y = tl.multiple_of(tl.arange(0, B), 16)[0]\n"
        "def host(x):\n  return x + 1"
    )
    assert mutants(path) == []


def test_each_mutant_is_other_code_and_leaves_the_original_alone():
    every = mutants()
    originals = {m.kernel: ast.unparse(m.kernel.tree) for m in every}
    assert all(ast.unparse(m.tree()) != originals[m.kernel] for m in every)
    assert all(ast.unparse(kernel.tree) == text for kernel, text in originals.items())


def test_ids_are_distinct_and_outlive_shifted_lines(tmp_path):
    moved = tmp_path / FILE.name
    text = FILE.read_text().replace("    free = ", "    # new\n    more = k + 1\n    free  =  ")
    moved.write_text("\ufeff" + text, newline="\r\n")
    ids = [m.id for m in mutants()]
    assert len(set(ids)) == len(ids)
    assert ids == [m.id for m in mutants(moved) if m.before != "k + 1"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("after", "status", "fault"),
    [
        (UNMASKED, "killed", "memory"),
        ("_narrowed(tl.exp(logits - tl.max(logits)))", "killed", "wrong"),
        ("tl.full((), 0, tl.int64)", "killed", "hang"),
        (HARMLESS, "survived", None),
        ("tl.store(ids_ptr, -2)", "unreached", None),
        ("tl.where(False, offs, BLOCK)", "killed", "invalid"),
        ("free = offs != winner", "killed", "invalid"),
        ("logits_ptr - row * stride_row", "killed", "memory"),
        ("(row * k).to(tl.int32)", "invalid", "error"),  # the loop would widen it
    ],
)
def test_fates(hunting, after, status, fault):
    fate = Hunt(*hunting).fate(mutant(after), 10)
    assert (fate.status, fate.fault and fate.fault.kind) == (status, fault)


def test_a_mutant_is_gone_when_the_next_begins(hunting):
    hunt = Hunt(*hunting)
    assert hunt.fate(mutant("weights * tl.sum(weights)"), 10).status == "killed"
    fate = hunt.fate(mutant(HARMLESS), 10)
    assert (fate.status, fate.tried) == ("survived", 25)


def test_the_budget_limits_the_cases(hunting):
    fate = Hunt(*hunting).fate(mutant(HARMLESS), 1e-9)
    assert (fate.tried, fate.reaching) == (1, 25)


def test_a_killer_is_tried_early_the_next_time(hunting):
    running, passed = hunting
    # Made the dearest, the cases with two rows come last but for what they add.
    costed = [replace(c, trace=replace(c.trace, seconds=c.spec.shape["T"])) for c in passed]
    hunt = Hunt(running, costed)
    first, again = (hunt.fate(mutant("row * 1"), 100) for _ in range(2))
    assert first.tried > again.tried == 2


def test_the_command_tells_survivors_and_reach(cli):
    before = FILE.read_bytes()
    only = [f"--only={mutant(after).id}" for after in (UNMASKED, HARMLESS, "tl.store(ids_ptr, -2)")]
    result, report = mutate(cli, *only, "--source", FILE, "--json", "r.json"), read_json("r.json")
    assert (result.exit_code, report["score"]) == (1, 1 / 3)
    assert f"survived   {FILE}:{line_of('row, offs =')}  narrower type" in result.stdout
    assert f"+ {HARMLESS}" in result.stdout
    assert UNMASKED not in result.stdout
    assert "never true   if experts > BLOCK:" in result.stdout
    (reach,) = report["reach"]
    assert reach["functions"] == ["_softmax", "_too_wide", "_route"]
    assert reach["missed_lines"] == [line_of("ids_ptr, -1"), line_of("    _too_wide(")]
    assert reach["missed_branches"] == [{"line": line_of("if experts"), "never": True}]
    assert FILE.read_bytes() == before


def test_it_passes_when_all_are_killed(cli):
    result = mutate(cli, "-v", "--only", mutant(UNMASKED).id)
    assert result.exit_code == 0
    assert f"memory: reads outside logits at mutable.py:{line_of('logits = ')}" in result.stdout


@pytest.mark.slow
def test_shards_divide_the_seeds_sample(cli):
    def tried(shard):
        mutate(cli, "--sample", 4, "--cases", 1, "--shard", shard, "--json", "r.json")
        return [m["id"] for m in read_json("r.json")["mutants"]]

    whole = tried("1/1")
    assert len(whole) == 4
    assert sorted(tried("1/2") + tried("2/2")) == sorted(whole)


@pytest.mark.parametrize(
    ("target", "words", "message"),
    [
        (f"{FILE}:halves_its_weights", (), "fails unmutated"),
        ("targets.routers:reference", (), "launched no Triton kernel"),
        (f"{FILE}:route", ("--source", FILE, __file__), "uses no kernel of"),
        (f"{FILE}:route", ("--source", ROOT / "README.md"), "cannot read"),
        (f"{FILE}:route", ("--source", "missing.py"), "does not exist"),
        (f"{FILE}:route", (FILE,), "files follow --source"),
        (f"{FILE}:route", ("--only", "nonsense"), "there is no mutant nonsense"),
    ],
)
def test_set_up_errors(cli, target, words, message):
    result = mutate(cli, *words, target=target)
    assert result.exit_code == 2
    (line,) = result.stderr.splitlines()
    assert message in line


@pytest.mark.slow
def test_the_bundled_score_leaves_out_only_the_invalid_and_the_equivalent(tmp_path, monkeypatch):
    score = runpy.run_path(str(ROOT / "benchmarks" / "mutation.py"))["score"]
    names = score.callback.__globals__
    five = mutants()[:5]
    labels = {five[3].id: "equivalent", five[4].id: "gap"}
    monkeypatch.setitem(names, "all_mutants", lambda layer: five)
    monkeypatch.setitem(names, "read_labels", lambda: labels)
    statuses = ("killed", "killed", "invalid", "survived", "survived")
    (tmp_path / "1.jsonl").write_text(
        "\n".join(
            json.dumps({"id": m.id, "status": status, "fault": status != "survived"})
            for m, status in zip(five, statuses, strict=True)
        )
    )
    result = CliRunner().invoke(score, [str(tmp_path)])
    assert result.exit_code == 0
    assert "killed 2 of the 3 not equivalent" in result.stdout

    labels[five[0].id] = labels.pop(five[3].id)
    result = CliRunner().invoke(score, [str(tmp_path)])
    assert result.exit_code == 1
    assert f"unexplained: {five[3].id}" in result.stderr
    assert f"killed, though labelled equivalent: {five[0].id}" in result.stderr
