"""Which tokens a sampler may draw."""

import contextlib
import itertools

import pytest
import torch

import kernelfuzz
from kernelfuzz._core.case import Case
from kernelfuzz._core.errors import Failure, SetupError
from kernelfuzz._core.legality import check, is_legal
from kernelfuzz._engine.corpus.files import load_case
from kernelfuzz._ops.catalogue import find_operation
from kernelfuzz.oracles import sample

from helpers import InProcess, judge, mask_args, reproduce


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def test_logits_that_a_temperature_merges_may_tie():
    close = torch.tensor(-7.5) + 2**-21 * torch.arange(8)
    merged = int(((close / 1.5).diff() == 0).nonzero()[0])
    logits = torch.tensor([[0, close[merged + 1], close[merged], -7.501]])
    args = {"logits": logits, "k": torch.tensor([2]), "p": None}
    contract = sample.SampleContract(ranks="logits")
    assert sample.support(args, contract).allowed.tolist() == [[True, True, False, False]]
    args["temperature"] = torch.tensor([1.5])
    assert sample.support(args, contract).allowed.tolist() == [[True, True, True, False]]


def test_filters_go_by_the_row_that_an_index_names():
    args = mask_args([[1, 0], [0, 1]], k=[1, 2]) | {"seed": 0, "indices": ints([1, 0, 1])}
    judge("sample", args, ints([0, 0, 1]))
    with pytest.raises(Failure, match=r"output 1 \(from row 0\) draws token 1.*k=1") as raised:
        judge("sample", args, ints([0, 1, 1]))
    assert raised.value.fault.row == 0
    with pytest.raises(Failure, match=r"should have \[3\]"):
        judge("sample", args, ints([0, 0]))


def chain(target, token=0, u=None):
    """One draft token from an even draft of two, with an even bonus row."""
    args = {
        "draft_probs": torch.tensor([[[0.5, 0.5]]]),
        "draft_ids": ints([[token]]),
        "target_probs": torch.tensor([[[target, 1 - target], [0.5, 0.5]]]),
        "seed": 0,
    }
    return args if u is None else args | {"uniforms": torch.tensor([[u, 0]], dtype=torch.float64)}


def right_chains(args):
    def is_right(out):
        with contextlib.suppress(Failure):
            judge("speculative_sample", args, ints([out]))
            return True

    return set(filter(is_right, itertools.product((-1, 0, 1, 2), repeat=2)))


ACCEPTED, REJECTED = {(0, 0), (0, 1)}, {(1, -1)}


@pytest.mark.parametrize(
    ("args", "right"),
    [
        (chain(0, u=0), REJECTED),
        (chain(0.25, u=0), ACCEPTED),
        (chain(0.25, u=0.499), ACCEPTED),
        (chain(0.25, u=0.5), ACCEPTED | REJECTED),
        (chain(0.25, u=0.501), REJECTED),
        (chain(1e-9, u=0), ACCEPTED | REJECTED),  # some kernels raise a uniform of 0 a little
        (chain(0.25, token=-1), {(0, -1), (1, -1)}),
        (chain(0, token=-1, u=0), REJECTED),
        (chain(torch.nan, u=0), set(itertools.product((-1, 0, 1), repeat=2))),
    ],
)
def test_which_chains_are_right(args, right):
    assert right_chains(args) == right


@pytest.mark.parametrize(
    ("args", "term"), [(chain(0.25, token=-1), "negative_ids"), (chain(torch.nan), "nan_rows")]
)
def test_a_target_gets_padding_and_nan_only_if_it_asks(args, term):
    op = find_operation("speculative_sample")
    assert not is_legal(op, op.contract(), Case(args))
    assert is_legal(op, op.contract(**{term: True}), Case(args))


TWO_STEPS = {"draft_probs": torch.ones(1, 2, 1), "target_probs": torch.ones(1, 3, 1), "seed": 0}
ONE_ROW, SEEDS = mask_args([[0]]) | {"seed": 0}, torch.tensor([1])


@pytest.mark.parametrize(
    ("op", "args", "complaint"),
    [
        ("speculative_sample", TWO_STEPS | {"draft_ids": ints([[-1, 0]])}, "only -1 may follow"),
        ("speculative_sample", chain(0.25, u=1), "just under 1"),
        ("speculative_sample", chain(-0.25), "at least 0"),
        ("sample", ONE_ROW | {"indices": ints([1])}, "B is 1"),
        ("sample", ONE_ROW | {"indices": ints([0]), "row_seeds": SEEDS}, "give output_seeds"),
        ("sample", ONE_ROW | {"output_seeds": SEEDS}, "needs indices"),
    ],
)
def test_an_illegal_input_is_named(op, args, complaint):
    with pytest.raises(SetupError, match=complaint):
        check(find_operation(op), args)


def saved(op, words):
    cases = map(load_case, kernelfuzz.saved_cases(op))
    return next(case for _, case, found in cases if words in found.get("source", ""))


def test_the_picture_of_a_misjudged_draft_token_shows_its_uniform():
    faulty = InProcess("speculative_sample", "reported.sampling:accepts_a_coin_equal_to_its_chance")
    picture = faulty.run(saved("speculative_sample", "35771"), extras=["picture"]).picture
    assert [row[0].label for row in picture.cells] == ["0", "0", "0", "yes"]
    assert picture.cells[-1][0].state == "bad"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "words", "right", "faulty"),
    [
        (
            "speculative_sample",
            "35771",
            "chains:takes_everything",
            "chains:redraws_token_zero_at_a_uniform_of_zero",
        ),
        (
            "speculative_sample",
            "padding",
            "chains:takes_everything",
            "chains:takes_padding_for_a_rejection",
        ),
        (
            "speculative_sample",
            "NaN",
            "chains:takes_everything",
            "chains:scales_by_the_largest_of_the_batch",
        ),
        (
            "sample",
            "outputs",
            "samplers:filters_each_row_once",
            "samplers:looks_its_seed_up_by_row",
        ),
    ],
)
def test_a_saved_case_and_its_reproducer_fail_only_the_faulty_target(op, words, right, faulty):
    case = saved(op, words)
    assert InProcess(op, faulty).run(case).fault
    reproduce(op, case, right)
    with pytest.raises(AssertionError):
        reproduce(op, case, faulty)


def test_the_reproducer_holds_each_draft_token_to_its_uniform():
    with pytest.raises(AssertionError, match="that its uniform rejects"):
        reproduce(
            "speculative_sample",
            Case(chain(0.25, u=0.75)),
            "chains:reads_its_uniforms_one_step_late",
        )
