"""The routers' allowances: what libraries do passes, and the slightly worse does not."""

import pytest
import torch

from kernelfuzz._core.case import Case
from kernelfuzz._core.errors import Failure, SetupError
from kernelfuzz.oracles import _scoring
from kernelfuzz.oracles._routing import RouterContract

import helpers
from helpers import needs_gpu, reproduce
from targets import grouped_routers


def one_of_two(logit, renormalize=True):
    return {
        "logits": torch.full((1, 2), float(logit)),
        "bias": torch.tensor([12.0, 11.0]),
        "k": 1,
        "groups": 1,
        "top_groups": 1,
        "renormalize": renormalize,
        "scale": 1.0,
    }


def judge(args, weight, op="grouped_moe_gate", **terms):
    output = torch.tensor([[float(weight)]]), torch.tensor([[0]])
    helpers.judge(op, args, output, RouterContract.declare(terms))


@pytest.mark.parametrize("op", ["grouped_moe_gate", "moe_gate"])
@pytest.mark.parametrize("wrong", [0, 0.41, 0.9999])
def test_the_only_expert_weighs_one_however_small_its_score(op, wrong):
    args = one_of_two(-17) | {"scoring": "sigmoid"}
    judge(args, 1, op)
    with pytest.raises(Failure, match=r"should be from 0\.9999997\d* to 1\.000000"):
        judge(args, wrong, op)


def test_a_score_cannot_be_recovered_from_its_sum_with_the_bias():
    args = one_of_two(-17)
    weights, _ = grouped_routers.subtracts_the_bias_again(**args)
    assert weights.item() == 0
    for name in ("reference", "by_tanh_last_on_ties", "in_float64"):
        weights, _ = getattr(grouped_routers, name)(**args)
        assert weights.item() == 1


def test_the_reproducer_fails_a_lost_weight_too():
    case = Case(one_of_two(-17))
    for name in ("reference", "by_tanh_last_on_ties", "in_float64"):
        reproduce("grouped_moe_gate", case, f"grouped_routers:{name}")
    with pytest.raises(AssertionError, match=r"row 0 has the weights \[0.0\]"):
        reproduce("grouped_moe_gate", case, "grouped_routers:subtracts_the_bias_again")


def test_a_softmax_has_the_same_guard():
    args = {"logits": torch.tensor([[-30.0, 0]]), "bias": torch.tensor([12.0, 0]), "k": 1}
    judge(args | {"renormalize": True}, 1, "moe_gate")
    with pytest.raises(Failure, match="should be from"):
        judge(args | {"renormalize": True}, 0.99, "moe_gate")


def test_a_wider_guard_is_a_term():
    score = torch.tensor(-17.0).sigmoid().item()
    judge(one_of_two(-17), score / (score + 1e-6), renormalize_eps=1e-6)
    with pytest.raises(Failure, match="should be from"):
        judge(one_of_two(-17), 0, renormalize_eps=1e-6)


@pytest.mark.parametrize("renormalize", [False, True])
def test_a_score_that_tanh_loses_may_be_zero_unless_the_contract_keeps_it(renormalize):
    args = one_of_two(-20, renormalize)
    judge(args, 0)
    judge(args, 1 if renormalize else 2.0611536e-9, sigmoid_error=0)
    with pytest.raises(Failure, match="should be from"):
        judge(args, 0, sigmoid_error=0)


@pytest.mark.parametrize("term", ["renormalize_eps", "sigmoid_error"])
@pytest.mark.parametrize("value", [-1e-9, 1, float("nan")])
def test_an_allowance_that_makes_no_sense_is_refused(term, value):
    with pytest.raises(SetupError, match=term):
        RouterContract.declare({term: value})


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize(
    ("sigmoid", "error"),
    [
        (grouped_routers.by_tanh, _scoring.SIGMOID_ERROR),
        (torch.sigmoid, 0),
        (lambda x: 1 / (1 + (-x * 1.4426950408889634).exp2()), 0),
    ],
    ids=["tanh", "exp", "exp2"],
)
def test_each_librarys_sigmoid_lies_in_its_range(sigmoid, error, device):
    logits = torch.linspace(-110, 30, 2**19, device=device)
    scores, allowed = sigmoid(logits), _scoring.sigmoid(logits.double(), error)
    assert ((allowed.low <= scores) & (scores <= allowed.high)).all()
