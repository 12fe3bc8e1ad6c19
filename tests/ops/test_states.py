"""`causal_conv` and `gated_delta`: their verdicts, their inputs and what they catch."""

import itertools
import math

import pytest
import torch

from kernelfuzz._core.case import Case
from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.layout import Layout
from kernelfuzz._core.legality import check, outside
from kernelfuzz._engine.search import stream
from kernelfuzz._inputs.choices import generator
from kernelfuzz._inputs.shapes import draw_shape
from kernelfuzz._ops.catalogue import find_operation
from kernelfuzz._ops.declare import contract_of
from kernelfuzz.oracles import gated_delta as delta_oracle

from helpers import CPU, InProcess, reproduce, small_specs
from targets import convolutions, delta_rules
from targets.catalogue import CATALOGUE

OPS = ("causal_conv", "gated_delta")
FAULTS = [entry for entry in CATALOGUE if entry.op in OPS and not entry.needs_gpu]
LARGER = (
    "convolutions:reads_the_state_after_writing_it",
    "delta_rules:loses_a_gate_between_chunks",
)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def conv_args(x=(16.0,), state=(1.0, 2, 4, 8), **changes):
    """One channel with unit taps. Slot 1 is the sequence's."""
    return {
        "x": torch.tensor(x).bfloat16()[:, None],
        "weight": torch.ones(1, len(state) + 1).bfloat16(),
        "bias": None,
        "states": torch.tensor([[[0.0] * len(state)], [state]]).bfloat16(),
        "starts": ints(0, len(x)),
        "slots": ints(1),
        "has_state": torch.tensor([True]),
    } | changes


def delta_args(v=(1.0,), g=0.0, beta=1.0, **changes):
    """One head, whose queries and keys are all e₀. Slot 1 is the sequence's."""
    e0 = torch.tensor([1.0, 0]).bfloat16().repeat(len(v), 1, 1)
    return {
        "q": e0,
        "k": e0,
        "v": torch.tensor(v).bfloat16()[:, None, None],
        "g": torch.full((len(v), 1), g),
        "beta": torch.full((len(v), 1), beta),
        "states": torch.tensor([[[[0.0, 0]]], [[[4.0, 8]]]]),
        "starts": ints(0, len(v)),
        "slots": ints(1),
        "scale": 1.0,
    } | changes


def fault_of(op, args, out, state, **terms):
    """For a kernel that gives this answer, and writes this to slot 1."""

    def kernel(*given, **options):
        states = given[list(args).index("states")]
        states[1] = torch.tensor(state)
        return torch.tensor(out).to(given[0].dtype).view(-1, *[1] * (given[0].ndim - 1))

    outcome = InProcess(op, kernel, **terms).run(Case(args))
    assert not outcome.skipped
    return outcome.fault


@pytest.mark.parametrize("entry", FAULTS, ids=lambda entry: entry.name)
def test_a_fault_is_caught(entry):
    faulty = InProcess(entry.op, entry.name)
    effort = 1 / 4 if "aside" in entry.name else 1 / 16
    specs = small_specs(
        entry.op, faulty.contract, 150, largest=2**16 if entry.name in LARGER else 2**14
    )
    assert any(faulty.run(spec, effort).fault for spec in specs)


def test_a_convolution_by_hand():
    args, options = conv_args(silu=False), {"options": ["silu"]}
    assert fault_of("causal_conv", args, [31], [2, 4, 8, 16], **options) is None
    assert "exactly 31" in fault_of("causal_conv", args, [31.125], [2, 4, 8, 16], **options).message
    assert (
        "slot of sequence 0" in fault_of("causal_conv", args, [31], [1, 2, 4, 8], **options).message
    )


def test_the_delta_rule_by_hand():
    """The state (4, 8) halves, and half of the way from 2 to 1 is 1.5."""
    args = delta_args(g=-math.log(2), beta=0.5)
    assert fault_of("gated_delta", args, [1.5], [1.5, 4], intermediates="fp32") is None
    assert fault_of("gated_delta", args, [1.5], [1.5, 4.01], intermediates="fp32")
    assert fault_of("gated_delta", args, [1.5], [1.5, 4.01]) is None
    assert fault_of("gated_delta", args, [2], [1.5, 4])


def test_a_lookup_is_exact_however_long():
    values = [float(n % 32) for n in range(200)]
    args = delta_args(values)
    assert fault_of("gated_delta", args, values, [7, 8]) is None
    assert fault_of("gated_delta", args, values, [7.0001, 8])
    for change in (
        {"scale": 0.3},
        {"l2norm": True},
        {"beta": args["beta"] / 2},
        {"v": args["v"] * 2},
    ):
        assert not delta_oracle.is_lookup(args | change)


def test_the_oracle_is_the_recurrence():
    op = find_operation("gated_delta")
    contract = contract_of(op, delta_rules.EVERYTHING)
    for spec in small_specs("gated_delta", contract, 10):
        args = spec.expand(CPU)
        out, states = delta_oracle.ranges(args, contract)
        after = args | {"states": args["states"].clone()}
        got = delta_rules.reference(
            *(after[name] for name in op.positional), l2norm=args.get("l2norm")
        )
        live = ~out.expected.isnan()
        torch.testing.assert_close(got[live].double(), out.expected[live], rtol=2**-8, atol=1e-3)
        due = states.expected.float()
        torch.testing.assert_close(after["states"], due, rtol=1e-4, atol=1e-3, equal_nan=True)


@pytest.mark.parametrize(
    ("op", "args"), [("causal_conv", conv_args()), ("gated_delta", delta_args())]
)
def test_another_slot_keeps_its_bits_unless_it_is_the_null_slot(op, args):
    reference = {"causal_conv": convolutions, "gated_delta": delta_rules}[op].reference

    def flips_a_zero(*given):
        out = reference(*given)
        given[list(args).index("states")][0].neg_()
        return out

    assert InProcess(op, flips_a_zero).run(Case(args)).fault.kind == "memory"
    padded = args | {"starts": ints(0, 0, 1), "slots": ints(0, 1)}
    padded |= {"has_state": torch.tensor([True, True])} if op == "causal_conv" else {}
    terms = {"empty_sequences": True}
    assert InProcess(op, flips_a_zero, **terms).run(Case(padded)).fault.kind == "memory"
    padded = args | {"slots": ints(0)}
    assert InProcess(op, flips_a_zero).run(Case(padded)).fault.kind == "wrong"
    assert InProcess(op, flips_a_zero, null_slot=0).run(Case(padded)).fault is None


def test_two_calls_have_to_end_as_one_does():
    case, name = (
        Case(conv_args((9.0, 11, 13), (1.0, 2))),
        "convolutions:keeps_a_rounded_history_aside",
    )
    faulty = InProcess("causal_conv", name)
    assert faulty.run(case).fault is None
    assert faulty.run(case, effort=1).fault.cause == "ends otherwise when fed in two calls"
    with pytest.raises(AssertionError):
        reproduce("causal_conv", case, name)


@pytest.mark.parametrize(
    ("op", "args", "name"),
    [("causal_conv", conv_args(), "convolutions"), ("gated_delta", delta_args(), "delta_rules")],
)
def test_a_pool_grows_by_slots(op, args, name):
    first = next(iter(args))
    case = Case(args, {first: Layout(rows_before=100)})
    assert InProcess(op, f"{name}:reference").run(case).fault is None
    reproduce(op, case, f"{name}:reference")

    def has_few_slots(*given):
        given = dict(zip(args, given, strict=True))
        given["slots"] = given["slots"] % 64
        return InProcess(op, f"{name}:reference").target.function(*given.values())

    assert InProcess(op, has_few_slots).run(case).fault


def test_a_kernel_may_overwrite_its_input_beside_a_huge_pool():
    in_place = InProcess("causal_conv", "convolutions:all_tokens_at_once")
    for spec in small_specs("causal_conv", in_place.contract, 8, largest=2**10):
        case = Case(spec.expand(CPU), {"x": Layout(rows_before=100)})
        before = case.args["x"].clone()
        assert in_place.run(case).fault is None
        assert torch.equal(case.args["x"], before)


@pytest.mark.parametrize(("name", "first"), [("causal_conv", "x"), ("gated_delta", "q")])
def test_a_gpu_gets_pools_past_every_32_bit_offset_and_grids_past_their_limit(name, first):
    op = find_operation(name)
    groups = itertools.islice(stream.specs(op, op.contract(), 0, lambda: stream.GPU), 46)
    specs = [group[0] for group in groups if group]
    huge = [spec for spec in specs if spec.layouts.get(first, Layout()).rows_before]
    offsets = [s.layouts[first].rows_before * s.expand(CPU)["states"][0].numel() for s in huge]
    assert {offset.bit_length() - 1 for offset in offsets} == {30, 31, 32}
    assert any(spec.shape["B"] * spec.shape.get("Hv", 32) > 2**16 for spec in specs)


@pytest.mark.parametrize(
    ("op", "args", "words"),
    [
        ("causal_conv", conv_args(state=(math.nan, 1)), "is read"),
        ("causal_conv", conv_args(weight=torch.ones(1, 3).bfloat16()), "W-1=2"),
        ("gated_delta", delta_args(k=torch.ones(1, 1, 2).bfloat16()), "the norm of k"),
        ("gated_delta", delta_args(g=0.5), "from -32768.0 to 0"),
        ("gated_delta", delta_args() | {"g": torch.zeros(1, 1, 3)}, r"K\?=2"),
        ("gated_delta", delta_args((1, 2), starts=ints(0, 1, 2), slots=ints(1, 1)), "twice"),
    ],
)
def test_an_illegal_input_is_refused(op, args, words):
    with pytest.raises(SetupError, match=words):
        check(find_operation(op), args)


@pytest.mark.parametrize(
    ("changes", "narrow", "wide"),
    [
        ({"g": torch.zeros(1, 1, 2)}, {}, {"channel_gates": True}),
        ({"states": torch.zeros(2, 1, 1, 2).half()}, {}, {"state_dtypes": [torch.float16]}),
        ({"starts": ints(0, 0, 1), "slots": ints(0, 1)}, {}, {"empty_sequences": True}),
        ({"slots": ints(-1)}, {"null_slot": 0}, {}),
        ({}, {"lengths": [2]}, {"lengths": [1]}),
    ],
)
def test_a_term_decides_whether_an_input_is_taken(changes, narrow, wide):
    op, args = find_operation("gated_delta"), delta_args() | changes
    assert outside(op, contract_of(op, narrow), args, {})
    assert outside(op, contract_of(op, wide), args, {}) is None


def test_a_long_sequence_ends_anywhere_in_a_wide_tile():
    op = find_operation("causal_conv")
    shapes = (draw_shape(op, op.contract(), generator(f"0/{turn}"), turn) for turn in range(1500))
    long = {length for shape in shapes for length in shape["lengths"] if length > 256}
    assert {511, 0, 1} <= {length % 512 for length in long}
    assert {length % 1024 // 128 for length in long} == set(range(8))
