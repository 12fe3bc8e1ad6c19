"""The experts, their alignment and the two GEMMs of their page: faults, verdicts and refusals."""

import itertools

import pytest
import torch

from kernelfuzz._core import judging
from kernelfuzz._core.case import Case
from kernelfuzz._core.errors import Failure, SetupError
from kernelfuzz._core.layout import Layout
from kernelfuzz._core.legality import check, outside
from kernelfuzz._core.outputs import named
from kernelfuzz._engine.search import stream
from kernelfuzz._engine.search.shrink import as_case
from kernelfuzz._ops.arguments import tensor
from kernelfuzz._ops.catalogue import find_operation
from kernelfuzz._ops.declare import contract_of

from helpers import InProcess, judge, reproduce, small_specs, specs
from in_process import define
from targets import alignments
from targets.catalogue import CATALOGUE

OPS = ("moe_experts", "moe_align", "gemm", "block_gemm")
FAULTS = [entry for entry in CATALOGUE if entry.op in OPS and not entry.needs_gpu]
NEED_LARGE_CASES = {"keeps_positions_in_16_bits": 2**19, "indexes_scales_by_launch_order": 2**19}
BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn


@pytest.mark.parametrize("entry", FAULTS, ids=lambda entry: entry.name)
def test_a_fault_is_found(entry):
    faulty = InProcess(entry.op, entry.name)
    largest = NEED_LARGE_CASES.get(entry.name.partition(":")[2], 2**17)
    specs = small_specs(entry.op, faulty.contract, 300, largest)
    spec = next((spec for spec in specs if faulty.run(spec).fault), None)
    assert spec is not None
    if entry.op == "moe_align" and entry.kind not in (8, 12):  # those rest on memory's contents
        with pytest.raises(AssertionError):
            reproduce(entry.op, Case(as_case(spec).args), entry.name)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def expert(gate, up=1.0, down=1.0, weight=1.0, dtype=BF16, **more):
    """One token of one element, and its one expert."""
    x, w1, w2 = (torch.tensor(v).to(dtype) for v in ([[1.0]], [[[gate], [up]]], [[[down]]]))
    routed = {"weights": torch.tensor([[weight]]), "ids": ints([[0]])}
    return {"x": x, "w1": w1, "w2": w2, **routed, **more}


def answer(args, op="moe_experts", **terms):
    op = find_operation(op)
    (right,) = judging.right_ranges(op, args, {}, contract_of(op, terms))
    return right.low.item(), right.high.item()


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
def test_an_exact_expert_has_one_right_answer(activation):
    assert answer(expert(32.0, 3.0, -2.0, 0.25, activation=activation)) == (-48, -48)


@pytest.mark.parametrize(
    ("activation", "value"), [("silu", -0.142278), ("gelu", -0.0040497), ("gelu_tanh", -0.0036374)]
)
def test_each_activation_is_told_from_the_others(activation, value):
    low, high = answer(expert(-3.0, activation=activation))
    assert 1.04 * value < low <= value <= high < 0.96 * value


def test_a_weight_on_the_input_goes_through_the_activation_and_up():
    assert answer(expert(64.0, weight=0.5, weight_on_input=True)) == (16, 16)


def test_an_absent_expert_adds_exactly_nothing():
    assert answer(expert(32.0, expert_map=ints([-1, 0]))) == (0, 0)


def test_a_step_that_overflows_fp16_is_judged_only_if_the_kernel_promises_fp32():
    args = expert(512.0, 512.0, 2.0**-10, dtype=torch.float16)
    assert torch.tensor(answer(args)).isnan().all()
    assert answer(args, intermediates="fp32") == (256, 256)


def test_a_hardware_tanh_has_to_be_declared():
    args, out = expert(-8.0), torch.tensor([[-8 * 2**-11]]).to(BF16)
    judge("moe_experts", args, out, find_operation("moe_experts").contract(tanh_bits=11))
    with pytest.raises(Failure):
        judge("moe_experts", args, out)


def test_a_finding_names_the_term_that_would_allow_it():
    with pytest.raises(Failure, match='the term partial_sums="output" would allow this'):
        judge("moe_experts", expert(32.0), torch.tensor([[32.25]]).to(BF16))
    with pytest.raises(Failure, match=r"are off\)$"):
        judge("moe_experts", expert(32.0), torch.tensor([[35.0]]).to(BF16))


def test_a_gpu_gets_packed_experts_beyond_signed_and_unsigned_offsets():
    op, contract = (
        find_operation("moe_experts"),
        InProcess("moe_experts", "mixtures:reference").contract,
    )
    first = itertools.islice(specs(op.name, contract, pace=stream.GPU), 600)
    grown = [(s.shape, s.layouts["w1"].rows_before) for s in first if "w1" in s.layouts]
    before = [count * 2 * shape["I"] * shape["D"] for shape, count in grown if count]
    assert [size.bit_length() for size in before] == [32, 33]


def test_ids_move_with_their_experts_in_a_huge_batch():
    w1, w2 = (torch.tensor(w).to(BF16) for w in ([[[32], [1]], [[32], [3]]], [[[1]], [[2]]]))
    args = expert(0.0, w1=w1, w2=w2, ids=ints([[1, 0]]), weights=torch.tensor([[1, 0.5]]))
    case, name = Case(args, {"w1": Layout(rows_before=200)}), "forgets_the_experts_beyond_100"
    right, faulty = (InProcess("moe_experts", f"mixtures:{n}") for n in ("reference", name))
    assert (right.run(case).fault, right.run(case).skipped) == (None, None)
    assert faulty.run(Case(args)).fault is None
    assert "is 16, but should be exactly 208" in faulty.run(case).fault.message
    reproduce("moe_experts", case, "mixtures:reference")
    with pytest.raises(AssertionError):
        reproduce("moe_experts", case, f"mixtures:{name}")
    mapped = Case(args | {"expert_map": ints([1, 0])}, case.layouts)
    assert "takes no tensor as an option" in right.run(mapped).skipped


def test_a_second_long_axis_has_to_be_a_caches():
    with pytest.raises(SetupError, match="should be a cache's first axis"):
        define(arguments={"x": tensor("E")}, reference=torch.neg, also_long=("E", "x"))


def test_splits_in_the_output_are_still_held_to_sums_that_it_can_hold():
    a = torch.ones(1, 3).to(BF16)
    small, large = (
        {"a": a, "b": torch.tensor([b]).to(BF16), "bias": None, "out_dtype": BF16, "split_k": 3}
        for b in ([64, 1, -64], [256, 1, -256])
    )
    assert answer(large, "gemm") == answer(small, "gemm", partial_sums="output") == (1, 1)
    assert answer(large, "gemm", partial_sums="output")[0] <= 0


def test_a_product_and_a_bias_that_both_overflow_the_output_may_give_nan():
    large = torch.tensor([[2.0**20]]).to(BF16)
    args = {"a": large, "b": large, "bias": -large[0], "out_dtype": torch.float16}
    judge("gemm", args, torch.tensor([[torch.nan]]).half())
    with pytest.raises(Failure):
        judge("gemm", args | {"bias": large[0]}, torch.tensor([[torch.nan]]).half())


def blocks(**changes):
    a, b = torch.ones(1, 3).to(E4M3), torch.ones(1, 3).to(E4M3)
    scales = {"a_scale": torch.tensor([[1.0, 4]]), "b_scale": torch.tensor([[2.0, 8]])}
    return {"a": a, "b": b, **scales, "block": (1, 2), "out_dtype": BF16} | changes


def test_each_block_has_its_own_two_scales():
    assert answer(blocks(), "block_gemm") == (36, 36)


def test_right_alignments_have_one_canonical_form():
    op = find_operation("moe_align")
    args = {"ids": ints([[2, 0], [-1, 2], [1, 2]]), "block": 2, "experts": 3}
    args["expert_map"] = ints([1, -1, 0])
    for name in alignments.CORRECT:
        outputs = named(op, args, getattr(alignments, name)(**args))
        same = judging.canonical(op, args, outputs, op.contract(), judging.Passed())
        assert [part.tolist() for part in same.values()] == [[0, 1, 3, 5], [0, 1, 0, 0], [4]]


def test_a_block_has_to_name_an_expert():
    args = {"ids": ints([[0]]), "block": 1, "experts": 1}
    with pytest.raises(Failure, match=r"block_experts\[0\] is 1, but should be from -1 to 0"):
        judge("moe_align", args, (ints([0]), ints([1]), ints([1])))


TWO_SLOTS = {"ids": ints([[0, 0]]), "weights": torch.ones(1, 2)}
FP8 = {"w1_scale": torch.ones(1, 2, 1), "w2_scale": torch.ones(1, 1, 1), "block": (1, 1)}
CODES = {"w1": torch.ones(1, 2, 1).to(E4M3), "w2": torch.ones(1, 1, 1).to(E4M3)}


@pytest.mark.parametrize(
    ("op", "args", "message"),
    [
        ("moe_experts", expert(1.0, **TWO_SLOTS), "names an expert twice"),
        ("moe_experts", expert(1.0, ids=ints([[1]])), "there are 1 experts"),
        ("moe_experts", expert(torch.nan), "should be within"),
        ("moe_experts", expert(1.0, expert_map=ints([0, 0])), "once each"),
        ("moe_experts", expert(1.0, expert_map=ints([0, 1])), "each of the 1 experts"),
        ("moe_experts", expert(1.0, block=(1, 1)), "go together"),
        ("moe_experts", expert(1.0, **FP8), "should be float8_e4m3fn with scales"),
        ("moe_experts", expert(1.0, **FP8 | CODES | {"block": (1, 2)}), "multiples of both"),
        ("block_gemm", blocks(block=(1, 4)), r"should have \[1, 1\]"),
        ("block_gemm", blocks(block=(128,)), r"should be \(bn, bk\)"),
        ("block_gemm", blocks(a_scale=torch.zeros(1, 2)), "should be positive"),
    ],
)
def test_an_illegal_call_is_refused(op, args, message):
    with pytest.raises(SetupError, match=message):
        check(find_operation(op), args)


@pytest.mark.parametrize(
    ("op", "args", "terms", "reason"),
    [
        ("moe_experts", expert(1.0, ids=ints([[-1]])), {}, "negative_ids"),
        ("moe_experts", expert(torch.nan), {}, "nan_experts"),
        ("moe_experts", expert(1.0), {"activations": ["gelu"]}, "activation silu"),
        ("moe_experts", expert(1.0, **FP8 | CODES), {"options": [*FP8]}, "block (1, 1)"),
        ("block_gemm", blocks(), {}, "block (1, 2)"),
        (
            "block_gemm",
            blocks(a_scale=torch.full((1, 2), 3.0)),
            {"blocks": [[1, 2]], "scales": "power_of_two"},
            "powers of two",
        ),
    ],
)
def test_a_contract_spares_a_target(op, args, terms, reason):
    op = find_operation(op)
    assert reason in outside(op, contract_of(op, terms), args, {})


def test_the_options_of_fp8_are_declared_together():
    with pytest.raises(SetupError, match="go together"):
        contract_of(find_operation("moe_experts"), {"options": ["w1_scale"]})
