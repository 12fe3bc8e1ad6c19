"""Costly shapes that have their own turns: huge batches, and long distribution tests."""

import itertools

import pytest
import torch

from kernelfuzz._core.case import Case
from kernelfuzz._core.layout import MOST_ROWS, PACKED, Layout
from kernelfuzz._engine.corpus.files import load_case, save_case
from kernelfuzz._engine.search import stream
from kernelfuzz._engine.search.offsets import offsets_hint
from kernelfuzz._engine.search.shrink import as_case
from kernelfuzz._inputs.distributions import RAGGED
from kernelfuzz._ops.catalogue import NAMES, find_operation
from kernelfuzz._report.script import script

from helpers import CPU, DEVICE, mask_args, needs_gpu, python, specs, worker
from targets import masks
from targets.catalogue import correct_targets

WITH_HUGE_BATCHES = [name for name in NAMES if find_operation(name).long_axis]


def narrow_tests(op, aim):
    return (s for s in specs(op) if s.shape.get("test") == aim and s.shape["V"] not in RAGGED)


def huge_batches(op, count, **terms):
    operation = find_operation(op)
    contract = operation.contract(
        sizes={**operation.usual_sizes, **terms.pop("sizes", {})}, **terms
    )
    groups = itertools.islice(stream.specs(operation, contract, 0, lambda: stream.GPU), count)
    first = operation.arguments[0].name
    return [(g[0], n) for g in groups if g and (n := g[0].layouts.get(first, PACKED).rows_before)]


def test_a_gpu_gets_rows_past_every_32_bit_offset():
    taken = huge_batches("top_k_top_p", 48)
    assert {(n * spec.shape["V"]).bit_length() - 1 for spec, n in taken} == {30, 31, 32}
    assert all(n + spec.shape["B"] <= MOST_ROWS for spec, n in taken)


def test_a_huge_batch_leaves_no_filter_out():
    assert all(s.shape["k"] and s.shape["p"] for s, _ in huge_batches("top_k_top_p", 640))


def test_a_search_for_rare_draws_has_rows_that_sum_short_of_one():
    cases = [spec.expand(CPU) for spec in itertools.islice(narrow_tests("sample", "rare draws"), 4)]
    kept = [masks.reference(args["logits"], args["k"], args["p"]) for args in cases]
    short = torch.cat([logits.softmax(1).double().sum(1).float() < 1 for logits in kept])
    assert short.float().mean() > 0.4  # of rows taken as they come, a quarter do


@pytest.mark.parametrize("terms", [{"layouts": ("huge_stride",)}, {"sizes": {"B": range(4096)}}])
def test_a_contract_can_rule_huge_batches_out(terms):
    assert not huge_batches("top_k_top_p", 48, **terms)


@pytest.mark.parametrize(
    ("pace", "experts", "taken"),
    # With 8 experts, only the cost of its rows keeps the batch from the interpreter.
    [(stream.CPU, 128, True), (stream.INTERPRETER, 128, False), (stream.INTERPRETER, 8, False)],
)
def test_a_cpu_routes_tall_batches_but_the_interpreter_does_not(pace, experts, taken):
    operation = find_operation("moe_gate")
    contract = operation.contract(sizes={"E": [experts]})
    groups = itertools.islice(stream.specs(operation, contract, 0, lambda: pace), 48)
    assert any(group[0].shape["T"] > 2**16 for group in groups if group) == taken


@pytest.mark.slow
@pytest.mark.parametrize("op", WITH_HUGE_BATCHES)
def test_a_correct_kernel_and_its_script_pass_after_filler(op, tmp_path):
    operation = find_operation(op)
    target = correct_targets(op)[0]
    small = (s for s in specs(op) if 1 < s.shape[operation.rows] < 8 and s.size < 2**16)
    case = Case(as_case(next(small)).args, {operation.arguments[0].name: Layout(rows_before=5)})
    with worker(op, target) as running:
        outcome = running.run(case)
        text = script(operation, case, tmp_path, f"targets.{target}", running.contract)
    assert (outcome.fault, outcome.skipped, outcome.refusal) == (None, None, None)
    if op == "paged_mqa_logits":  # its weights have several rows for each sequence
        (tmp_path / "script.py").write_text(text)
        assert python(tmp_path / "script.py").returncode == 0


@pytest.mark.slow
def test_a_fault_of_late_rows_is_found_saved_and_reproduced(tmp_path):
    op, target = find_operation("top_k_top_p"), "masks:gives_up_in_large_batches"
    args = mask_args([[3, 2, 1, -110]], p=[0.5])
    path = save_case(tmp_path, op, Case(args, {"logits": Layout(rows_before=100)}), {})
    case = load_case(path)[1]
    with worker(op.name, target) as running:
        assert running.run(Case(args)).fault is None
        assert running.run(case).fault.kind == "wrong"
    ran = python("-c", script(op, case, path, f"targets.{target}", op.contract()))
    assert "row 0 keeps 4 tokens" in ran.stderr


@pytest.mark.slow
def test_a_huge_column_stride_is_checked_and_reproduced(tmp_path):
    op, layout = find_operation("top_k_top_p"), Layout(transposed=True, span=2**33)
    case = Case(mask_args([list(range(100))] * 2, k=[1, 2]), {"logits": layout})
    with worker(op.name, "masks:reference") as running:
        assert "huge_column_stride" in running.run(case).skipped
    target = "masks:wraps_a_columns_offset"
    with worker(op.name, target) as running:
        assert running.run(Case(case.args, {"logits": Layout(transposed=True)})).fault is None
        assert running.run(case).fault.kind == "wrong"
    assert "column stride" in offsets_hint(op, case)
    ran = python("-c", script(op, case, tmp_path, f"targets.{target}", op.contract()))
    assert "row 0 keeps" in ran.stderr


def test_gigabytes_are_not_laid_out_on_a_cpu():
    case = Case(mask_args([[0.0] * 2**13]), {"logits": Layout(rows_before=2**15)})
    with worker("top_k_top_p", "masks:reference") as running:
        assert "a GPU" in running.run(case).skipped


@pytest.mark.slow
@pytest.mark.parametrize("op", WITH_HUGE_BATCHES)
def test_a_gpus_huge_batch_is_skipped_on_a_cpu(op):
    target = correct_targets(op)[0]
    cases = [as_case(spec) for spec, _ in huge_batches(op, 24)]
    with worker(op, target) as running:
        assert all("a GPU" in running.run(case).skipped for case in cases)
    assert len(cases) == 4


@needs_gpu
def test_a_packed_offset_that_wraps_is_found_on_a_gpu():
    target = "reported.masking:wraps_an_unsigned_packed_offset"
    args = mask_args([list(range(2**17))], k=[1])
    with worker("top_k_top_p", target, DEVICE) as running:
        assert running.run(Case(args, {"logits": Layout(rows_before=2**15)})).fault.kind == "wrong"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "target", "aim"),
    [
        ("sample", "samplers:sixteen_bit_noise", "faint tail"),
        ("sample", "samplers:inverts_a_16_bit_uniform", "faint tail"),
        ("sample", "samplers:takes_the_first_token_once_in_a_million", "rare draws"),
        ("speculative_sample", "chains:rejects_at_a_uniform_of_one", "rare draws"),
        ("speculative_sample", "chains:accepts_at_a_uniform_of_zero", "rare draws"),
        ("speculative_sample", "reported.sampling:guards_the_ratio_with_a_millionth", "acceptance"),
    ],
)
def test_a_long_distribution_test_finds_its_kind_of_fault(op, target, aim):
    tests = narrow_tests(op, aim)
    with worker(op, target) as running:
        outcomes = (running.run(spec, effort=spec.effort) for spec in itertools.islice(tests, 8))
        assert any(outcome.fault for outcome in outcomes)


@pytest.mark.slow
@pytest.mark.parametrize("target", correct_targets("speculative_sample"))
def test_a_search_for_rare_draws_passes_a_correct_chain(target):
    spec = next(narrow_tests("speculative_sample", "rare draws"))
    with worker("speculative_sample", target) as running:
        outcome = running.run(spec, effort=spec.effort)
    assert (outcome.fault, outcome.skipped) == (None, None)
