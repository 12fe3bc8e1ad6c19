"""`merge_states` and `cache_write`: their verdicts, their inputs and what they catch."""

import itertools
import math

import pytest
import torch

from kernelfuzz._core.case import Case
from kernelfuzz._core.errors import Failure, SetupError
from kernelfuzz._core.layout import Layout
from kernelfuzz._core.legality import check
from kernelfuzz._engine.search import stream
from kernelfuzz._ops.catalogue import find_operation
from kernelfuzz._ops.declare import contract_of

from helpers import InProcess, judge, reproduce, small_specs
from targets import writes
from targets.catalogue import CATALOGUE

INF, E4M3 = math.inf, torch.float8_e4m3fn
# These need the interpreter or a large shape, so the test below asks only that such shapes come.
COSTLY = ("in_32_bits", "beyond_64_heads", "second_axis", "ids_in_16_bits", "tile_of_4096", "512")
FAULTS = [
    entry
    for entry in CATALOGUE
    if entry.op in ("merge_states", "cache_write")
    if not entry.needs_gpu and not any(word in entry.name for word in COSTLY)
]


@pytest.mark.parametrize("entry", FAULTS, ids=lambda entry: entry.name)
def test_a_fault_is_caught(entry):
    faulty = InProcess(entry.op, entry.name)
    assert any(faulty.run(spec).fault for spec in small_specs(entry.op, faulty.contract, 150))


def first_of_each_group(name, pace, groups):
    op = find_operation(name)
    drawn = itertools.islice(stream.specs(op, op.contract(), 0, lambda: pace), groups)
    return [group[0] for group in drawn if group]


def test_a_cpu_gets_wide_rows_tall_batches_and_many_blocks():
    merges = [spec.shape for spec in first_of_each_group("merge_states", stream.CPU, 250)]
    assert any(s["H"] > 64 and s["D"] >= 128 for s in merges)
    assert any(s["D"] > 512 for s in merges)
    stores = [spec.shape for spec in first_of_each_group("cache_write", stream.CPU, 250)]
    assert any(s["G"] * s["D"] > 8192 for s in stores)
    assert any(s["blocks"] > 2**16 for s in stores)
    assert all(any(s["T"] > 2**16 for s in shapes) for shapes in (merges, stores))


@pytest.mark.parametrize(
    ("name", "first", "row"), [("merge_states", "a", "HD"), ("cache_write", "k", "PGD")]
)
def test_a_gpu_gets_packed_tensors_past_every_32_bit_offset(name, first, row):
    specs = first_of_each_group(name, stream.GPU, 22)
    offsets = [s.layouts[first].rows_before * math.prod(map(s.shape.get, row)) for s in specs]
    assert {offset.bit_length() - 1 for offset in offsets if offset} == {30, 31, 32}


def states(a=1.0, a_lse=0.0, b=0.0, b_lse=0.0, dtype=torch.bfloat16):
    values = {"a": [[[a]]], "b": [[[b]]]}
    lse = {"a_lse": torch.tensor([[a_lse]]), "b_lse": torch.tensor([[b_lse]])}
    return lse | {name: torch.tensor(value, dtype=dtype) for name, value in values.items()}


def judge_merge(args, out, lse, **terms):
    answer = torch.tensor([[[out]]], dtype=args["a"].dtype), torch.tensor([[lse]])
    judge("merge_states", args, answer, contract_of(find_operation("merge_states"), terms))


def test_a_merge_is_held_to_one_rounding():
    args, lse = states(b_lse=math.log(2)), math.log(3)
    judge_merge(args, 1 / 3, lse)
    for out, its_lse in ((1 / 3 + 2**-9, lse), (1 / 3, lse + 1e-5)):
        with pytest.raises(Failure):
            judge_merge(args, out, its_lse)


def test_a_merge_may_overflow_only_where_its_weights_are_that_uncertain():
    judge_merge(states(65504, 1e3, 65504, 1e3, torch.float16), INF, 1e3 + math.log(2))
    with pytest.raises(Failure):
        judge_merge(states(65504, 0.0, 65504, 0.0, torch.float16), INF, math.log(2))


def test_two_empty_states_are_for_the_contract_to_settle():
    args = states(0.0, -INF, 0.0, -INF)
    assert "empty_rows" in find_operation("merge_states").contract().excludes(args)
    judge_merge(args, math.nan, math.nan, empty_rows="ignored")
    judge_merge(args, 0, -INF, empty_rows="zero")
    with pytest.raises(Failure):
        judge_merge(args, 0, INF, empty_rows="zero")


def test_two_empty_states_do_not_count_as_a_bound_that_is_too_wide():
    args = states(0.0, -INF, 0.0, -INF)
    args |= {name: torch.zeros(1, 1, 64, dtype=torch.bfloat16) for name in "ab"}
    outcome = InProcess("merge_states", "merges:by_the_formula").run(Case(args))
    assert outcome.fault is None
    assert outcome.sharpness.too_wide <= 1  # the lse


def tokens(values, slots, blocks=2, **scales):
    k = torch.tensor(values, dtype=torch.bfloat16).view(-1, 1, 1)
    cache = torch.full((blocks, 2, 1, 1), 9.0).to(E4M3 if scales else k.dtype)
    return {
        "k": k,
        "v": -k,
        "k_cache": cache,
        "v_cache": cache,
        "slots": torch.tensor(slots),
    } | scales


@pytest.mark.parametrize(
    ("value", "right"), [(17, {16, 18}), (17.25, {18}), (16.75, {16}), (1000, {448})]
)
def test_fp8_may_round_either_way_only_near_a_midpoint(value, right):
    def passes(stored):
        kernel = writes.quantising(lambda given, scale: (given.sign() * stored).to(E4M3))
        case = Case(tokens([2 * value], [3], k_scale=2.0, v_scale=2.0))
        return not InProcess("cache_write", kernel, options=("k_scale", "v_scale")).run(case).fault

    assert {stored for stored in (15, 16, 18, 20, 416, 448) if passes(stored)} == right


@pytest.mark.parametrize(
    ("name", "args", "complaint"),
    [
        ("merge_states", states(a_lse=-INF), "an empty state holds zeros"),
        ("merge_states", states(a_lse=INF), "should be within"),
        ("cache_write", tokens([1, 2], [3, 3]), "a slot twice"),
        ("cache_write", tokens([math.nan], [3]), "should be finite"),
        ("cache_write", tokens([1], [3], k_scale=1.0), "go with FP8 caches"),
    ],
)
def test_an_input_that_no_kernel_need_take_is_refused(name, args, complaint):
    with pytest.raises(SetupError, match=complaint):
        check(find_operation(name), args)


@pytest.mark.parametrize(
    ("args", "term"),
    [
        (tokens([1, 2], [0, 0]), {"reserved_slot": 0}),
        (tokens([1, 2], [0, 0]), {"reserved_slot": True}),
        (tokens([math.nan], [-1]), {"nan_padding": True}),
    ],
)
def test_only_its_term_brings_other_padding(args, term):
    op = find_operation("cache_write")
    assert next(iter(term)) in op.contract().excludes(args)
    assert contract_of(op, term).excludes(args) is None


@pytest.mark.parametrize("terms", [{"reserved_slot": 5}, {"options": ["k_scale"]}])
def test_a_term_that_would_check_nothing_is_refused(terms):
    with pytest.raises(SetupError):
        contract_of(find_operation("cache_write"), terms)


def test_a_finding_says_where_a_stray_token_came_from():
    faulty = InProcess("cache_write", "writes:writes_padding_to_the_last_slot")
    message = faulty.run(Case(tokens([1, 2], [0, -1]))).fault.message
    assert "slot 3 (block 1, position 1)" in message
    assert "holds k[1, 0], whose slot is -1" in message


def test_a_script_checks_fp8():
    case = Case(tokens([17, 1000], [0, 3], k_scale=1.0, v_scale=1.0))
    reproduce("cache_write", case, "writes:reference")
    with pytest.raises(AssertionError, match=r"the slots \[3\] of k_cache"):
        reproduce("cache_write", case, "writes:does_not_saturate")


def test_slots_follow_their_blocks_into_a_huge_cache():
    case = Case(tokens([1, 2, 3], [5, 0, 1], blocks=3), {"k": Layout(rows_before=2**16 - 2)})
    for name in ("reference", "by_gathering"):  # the second reserves slot 0
        right = InProcess("cache_write", f"writes:{name}")
        outcome = right.run(case)
        assert (outcome.fault, outcome.skipped) == (None, None)
        reproduce("cache_write", case, f"writes:{name}", right.contract)
    faulty = InProcess("cache_write", "writes:keeps_block_ids_in_16_bits")
    assert faulty.run(Case(case.args)).fault is None
    assert faulty.run(case).fault.row == 0
    with pytest.raises(AssertionError, match=r"the slots \[5\]"):
        reproduce("cache_write", case, "writes:keeps_block_ids_in_16_bits")
