"""`quantize`, `rms_norm`, `act_and_mul` and `rope`: their verdicts, inputs and what they catch."""

import itertools
import math

import pytest
import torch

from kernelfuzz._core.errors import Failure, SetupError
from kernelfuzz._core.legality import check
from kernelfuzz._engine.search import stream
from kernelfuzz._ops.catalogue import find_operation
from kernelfuzz._ops.declare import contract_of
from kernelfuzz.kernels.quantize import quantize

from helpers import DEVICE, InProcess, judge, small_specs
from targets.catalogue import CATALOGUE

OPS = ("quantize", "rms_norm", "act_and_mul", "rope")
FN, FNUZ, INT8 = torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.int8
# It needs a long table, so a test below asks only that such a table comes.
COSTLY = "rotations:keeps_positions_in_16_bits"
FAULTS = [e for e in CATALOGUE if e.op in OPS and not e.needs_gpu and e.name != COSTLY]


@pytest.mark.parametrize("entry", FAULTS, ids=lambda entry: entry.name)
def test_a_fault_is_caught(entry):
    faulty = InProcess(entry.op, entry.name)
    assert any(faulty.run(spec).fault for spec in small_specs(entry.op, faulty.contract, 200))


def drawn(name, pace, groups, **terms):
    op = find_operation(name)
    every = stream.specs(op, contract_of(op, terms), 0, lambda: pace)
    return [group[0] for group in itertools.islice(every, groups) if group]


@pytest.mark.parametrize(
    ("name", "row"),
    [("quantize", ["D"]), ("rms_norm", ["D"]), ("act_and_mul", ["D"]), ("rope", ["Hq", "D"])],
)
def test_a_gpu_gets_packed_tensors_past_every_32_bit_offset(name, row):
    first, halves = find_operation(name).tensors[0].name, 1 + (name == "act_and_mul")
    offsets = [
        spec.layouts[first].rows_before * math.prod(map(spec.shape.get, row)) * halves
        for spec in drawn(name, stream.GPU, 22)
    ]
    assert {offset.bit_length() - 1 for offset in offsets if offset} == {30, 31, 32}


def test_a_cpu_gets_long_tables_and_empty_batches_only_on_request():
    shapes = [spec.shape for spec in drawn("rope", stream.CPU, 200)]
    assert any(shape["P"] > 2**16 for shape in shapes)
    assert all(shape["T"] for shape in shapes)
    assert not all(s.shape["T"] for s in drawn("rope", stream.CPU, 200, sizes={"T": range(99)}))


def bf16(*values):
    return torch.tensor(values, dtype=torch.bfloat16)


def passes(name, args, answer, **terms):
    try:
        judge(name, args, answer, contract_of(find_operation(name), terms))
    except Failure:
        return False
    return True


@pytest.mark.parametrize(
    ("x", "dtype", "q", "scale", "more", "right"),
    [
        ([127, 0.5, 1.5], INT8, [127, 0, 2], 1, {}, True),
        ([127, 0.5, 1.5], INT8, [127, 1, 1], 1, {}, True),
        ([127, 0.9, -0.9], INT8, [127, 0, 0], 1, {}, False),
        ([127, 0.9, -0.9], INT8, [127, 0, 0], 1, {"rounding": "any"}, True),
        ([127, 1.9, -0.9], INT8, [127, 0, 0], 1, {"rounding": "any"}, False),
        ([448, 16], FN, [448, 15], 1, {}, False),
        ([448, 16], FN, [448, 16], 1.0001, {}, False),
        ([3], FNUZ, [224], 3 / 224, {}, True),
        ([3], FNUZ, [240], 3 / 240, {}, True),
        ([3], FNUZ, [224], 3 / 230, {}, False),
        ([0], FN, [0], 1, {}, True),
        ([0], FN, [0], 0, {}, True),
        ([0], FN, [0], math.inf, {}, False),
        ([0], FN, [0], 1e-12, {"scale_floor": 1e-10}, False),
        ([2**-18], FN, [1], 2**-18, {}, True),
        ([2**-17], FN, [1], 2**-17, {}, False),
    ],
)
def test_a_quantisers_leeway(x, dtype, q, scale, more, right):
    args = {"x": bf16(x), "group": len(x), "dtype": dtype}
    answer = bf16(q).to(dtype), torch.tensor([[float(scale)]])
    assert passes("quantize", args, answer, **more) == right


@pytest.mark.parametrize(
    ("x", "scale", "right"), [(448, 1, True), (448, 2, True), (448, 1.75, False), (384, 2, False)]
)
def test_either_power_of_two_is_right_only_at_a_boundary(x, scale, right):
    args = {"x": bf16([x]), "group": 1, "dtype": FN, "power_of_two": True}
    answer = bf16([x / scale]).to(FN), torch.tensor([[float(scale)]])
    assert passes("quantize", args, answer) == right


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("rms_norm", "norms:rounds_every_intermediate"),
        ("act_and_mul", "activations:through_exp2"),
        ("rope", "rotations:in_16_bits"),
    ],
)
def test_a_kernel_that_promises_fp32_may_not_round_its_intermediates(name, target):
    strict = InProcess(name, InProcess(name, target).target.function, intermediates="fp32")
    assert any(strict.run(spec).fault for spec in small_specs(name, strict.contract, 20))


def test_the_terms_of_an_activation():
    args = {"x": bf16([2, 1]), "activation": "silu", "limit": 1.5}
    assert passes("act_and_mul", args, bf16([1.5]), clamps="after")
    assert not passes("act_and_mul", args, bf16([1.5]))
    args = {"x": bf16([-4, 1]), "activation": "gelu_tanh"}
    assert passes("act_and_mul", args, bf16([0]), tanh_bits=11)
    assert not passes("act_and_mul", args, bf16([0]))


def test_a_gate_near_the_end_of_bf16_proves_nothing():
    """torch's own GELU overflows there on a CPU."""
    assert passes(
        "act_and_mul", {"x": bf16([2.5e38, 0.25]), "activation": "gelu"}, bf16([math.inf])
    )
    assert not passes(
        "act_and_mul", {"x": bf16([1e37, 0.25]), "activation": "gelu"}, bf16([math.inf])
    )


ONES = bf16([1, 1, 1])
HEADS = {"q": bf16([[1, 1]]), "k": None, "positions": torch.tensor([0]), "neox": True}


@pytest.mark.parametrize(
    ("name", "args", "reason"),
    [
        ("quantize", {"x": ONES, "group": 2, "dtype": FN}, "should divide D=3"),
        ("quantize", {"x": ONES, "group": 3, "dtype": FN, "scale": torch.ones(1, 1)}, "group=None"),
        ("rms_norm", {"x": ONES, "weight": None, "eps": 0.1, "weight_offset": 1.0}, "a weight"),
        ("act_and_mul", {"x": bf16([1, 1]), "activation": "gelu", "alpha": 2.0}, "silu"),
        ("rope", HEADS | {"cos_sin": torch.ones(1, 4)}, "from 2 to D=2"),
        ("rope", HEADS | {"q": ONES[None], "cos_sin": torch.ones(1, 2)}, "D is 3"),
        ("rope", HEADS | {"cos_sin": torch.ones(1, 2).half()}, "the dtype of q"),
    ],
)
def test_an_illegal_input_is_refused(name, args, reason):
    with pytest.raises(SetupError, match=reason):
        check(find_operation(name), args)


def test_the_bundled_quantiser_rounds_every_fp16_to_the_nearest_fnuz():
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16)
    x = every[(every.abs() > 2**-13) & (every.abs() <= 2**8)][None].to(DEVICE)
    q, _ = quantize(x, None, FNUZ, scale=torch.ones(1, 1, device=DEVICE))
    assert torch.equal(q.view(torch.uint8), x.clamp(-224, 224).to(FNUZ).view(torch.uint8))
