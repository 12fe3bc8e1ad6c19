"""What an example leaves open: flags, further examples, long rows and values beyond fp16's."""

import pytest
import torch

from kernelfuzz._core.callbacks import by_name
from kernelfuzz._core.case import Case
from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.judging import ask
from kernelfuzz._core.operation import sizes
from kernelfuzz._engine.search import stream
from kernelfuzz._ops._inference.wording import in_brief
from kernelfuzz._ops.arguments import tensor
from kernelfuzz._ops.declare import contract_of

from in_process import define, first_failure, outcome, small_specs

pytestmark = pytest.mark.usefixtures("cli")  # which forgets the operations afterwards

X, BIAS = torch.linspace(-2, 2, 24).view(4, 6), torch.linspace(-1, 1, 6)
EXAMPLES = [(X, BIAS, 3.0, "relu"), (X, None, None, "abs")]


def activation(x, bias, cap, kind):
    x = getattr(torch, kind)(x if bias is None else x + bias)
    return x if cap is None else x.clamp(max=cap)


def interpreted_specs(op, groups):
    stream_of = stream.specs(op, contract_of(op, {}), 0, lambda: stream.INTERPRETER)
    return [spec for _, group in zip(range(groups), stream_of, strict=False) for spec in group]


def test_each_case_has_the_options_of_one_example():
    op = define(reference=activation, like=EXAMPLES)
    assert in_brief(op)["bias"] == "float32[N], or None"
    assert in_brief(op)["cap"] == "3.0 or 1.5 or 0.375 or None"
    calls = [spec.expand("cpu") for spec in small_specs(op, 40)]
    options = {(call["bias"] is None, call["cap"] is None, call["kind"]) for call in calls}
    assert options == {(False, False, "relu"), (True, True, "abs")}
    assert len({call["cap"] for call in calls}) == 4


def test_a_fault_under_another_examples_options_is_found():
    def kernel(x, bias, cap, kind):
        return activation(x, bias, 100.0 if cap is None else cap, kind)

    assert first_failure(define(reference=activation, like=EXAMPLES[0]), kernel, 30) is None
    op = define(reference=activation, like=EXAMPLES)
    assert first_failure(op, activation, 30) is None
    assert first_failure(op, kernel, 60)


@pytest.mark.parametrize(
    ("other", "complaint"),
    [
        ((X[:2], BIAS, 3.0, "abs"), r"x is float32\[4, 6\] and then float32\[2, 6\]"),
        ((None, BIAS, 3.0, "abs"), "leave out the first tensor"),
        ((X, BIAS, 3, "abs"), "cap should have one type"),
        ((X, BIAS, torch.inf, "abs"), "cannot store cap"),
        ((X, BIAS, 3.0, {"kind": "abs"}), "in the same way"),
        ((X, BIAS, 3.0, "nothing"), "raises AttributeError"),
    ],
)
def test_examples_that_differ_in_more_than_options_are_refused(other, complaint):
    with pytest.raises(SetupError, match=complaint):
        define(reference=activation, like=[EXAMPLES[0], other])


def test_an_index_needs_what_it_points_into():
    def reference(x, ids, table):
        return x if table is None else x * table[ids, None]

    ids = torch.tensor([0, 8, 2, 2])
    with pytest.raises(SetupError, match="ids points into a tensor that an example leaves out"):
        define(reference=reference, like=[(X, ids, torch.ones(9)), (X, ids, None)])


def with_sums(x, flag):
    return (x * 2, x.sum(1)) if flag else x * 2


def in_place(x, flag):
    return x.mul_(2) if flag else x * 2


@pytest.mark.parametrize("reference", [with_sums, in_place])
def test_a_negated_flag_may_change_what_is_returned_or_written(reference):
    op = define(reference=reference, like=(X, False))
    case = Case({"x": X, "flag": True})
    assert outcome(op, reference, case).sharpness
    assert outcome(op, lambda x, flag: reference(x, False), case).fault


def test_bf16_gets_values_that_fp16_cannot_hold():
    def underflows(x):
        return x.where(x.abs().amax(1, True) > 2**-19, x.half().to(x.dtype)) * 3

    op = define(reference=lambda x: x * 3, like=X.bfloat16())
    assert first_failure(op, lambda x: x.clamp(-65504, 65504) * 3)
    assert first_failure(op, underflows)
    assert first_failure(op, lambda x: (x.float() * 3).bfloat16()) is None


def test_two_summands_are_small_together():
    def scale_with(eps):
        return lambda x, residual: ((x + residual).square().mean(1) + eps).rsqrt()

    op = define(reference=scale_with(1e-12), like=(X, X.flip(0)))
    held = {"sizes": {"N": [64]}, "layouts": []}  # so that no short row cancels by chance
    spec, _ = first_failure(op, scale_with(2e-12), 60, **held)
    args = spec.expand("cpu")
    assert args["x"].abs().sort().values.equal(args["residual"].abs().sort().values)
    assert first_failure(op, scale_with(1e-12), 30, **held) is None


def test_some_rows_are_longer_than_a_block():
    widths = [spec.shape["N"] for spec in interpreted_specs(define(reference=abs, like=X), 100)]
    assert 2 <= sum(width > 2**15 for width in widths) <= 7
    square = define(reference=torch.matmul, like=(X, torch.eye(6)))
    assert max(spec.shape["N"] for spec in interpreted_specs(square, 100)) < 2**15


def test_the_interpreter_is_charged_for_each_head():
    op = define(reference=abs, like=X.view(2, 3, 4))
    heads = [spec.shape["M"] * spec.shape["N"] for spec in interpreted_specs(op, 300)]
    assert max(heads) <= stream.INTERPRETER.largest // stream.INTERPRETER.row_cost
    assert 4 < sum(heads) / len(heads) < 32


def test_distinct_indices_have_room_at_the_examples_sizes():
    def write(rows, cache, slots):
        cache[slots] = rows

    op = define(reference=write, like=(X, torch.ones(9, 6), torch.tensor([8, 0, 2, 5])))
    known = [sizes(op, spec.expand("cpu")) for spec in small_specs(op, 120)]
    assert all(one["M"] <= one["K"] for one in known)


@pytest.mark.parametrize("name", ["args", "contract", "outputs", "shared_input"])
@pytest.mark.parametrize("updated", [False, True])
def test_an_argument_may_have_a_name_that_callbacks_ask_for(name, updated):
    def reference(x):
        return None if updated and x.neg_().numel() else -x

    op = define(arguments={name: tensor("M", "N", updated=updated)}, reference=reference)
    assert outcome(op, reference, Case({name: X})).fault is None
    assert outcome(op, torch.clone, Case({name: X})).fault


def test_a_callbacks_own_names_come_first_but_an_argument_before_its_output():
    assert by_name(lambda count, args: (count, args), {"count": 1}, count=2) == (2, {"count": 1})
    seen = ask(lambda x, out, outputs: (x, out, outputs["x"]), {"x": 1}, {"x": 2, "out": 3}, None)
    assert seen == (1, 3, 2)
