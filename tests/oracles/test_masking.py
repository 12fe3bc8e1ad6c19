"""The masking verdict against exact arithmetic, over every subset of small rows."""

import itertools
import math
import random
from decimal import Decimal, localcontext
from fractions import Fraction

import pytest
import torch

from kernelfuzz._core.errors import Failure
from kernelfuzz._inputs.rows import batch
from kernelfuzz.oracles._rotation import unrepeated_rows
from kernelfuzz.oracles.filters import FilterContract

from helpers import judge, mask_args

VALUES = (-math.inf, -1e9, -110, -2, 0, 0, 0, 0.5, 1, 1, 1 + 2**-23, 3)


def weight(gap):
    with localcontext(prec=60):
        return Fraction(Decimal(gap).exp()) if gap > -5000 else Fraction(0)


def right_counts(row, k, p, band):
    """The definition, for each number of ties that top-k may keep and each p in the band."""
    ranked = sorted((x for x in row if x > -math.inf), reverse=True)
    weights = [weight(x - ranked[0]) for x in ranked]
    k = min(k, len(ranked))
    counts = set()
    for left in range(k, sum(x >= ranked[k - 1] for x in ranked) + 1):
        total = sum(weights[:left])
        for enough in range(1, left + 1):
            before, within = (sum(weights[:n]) / total for n in (enough - 1, enough))
            if p is None:
                fits = enough == left
            elif p == 1:
                fits = all(w / total < 2**-126 for w in weights[enough:left])
            else:
                reached = within >= Fraction(p) - band or enough == left
                fits = reached and before <= Fraction(p) + band
            if fits:
                ties = min(sum(x >= ranked[enough - 1] for x in ranked), left)
                counts |= set(range(enough, ties + 1))
    return counts


def accepts(args, kept, **terms):
    output = args["logits"].masked_fill(~torch.tensor([kept]), -math.inf)
    try:
        judge("top_k_top_p", args, output, FilterContract(**terms))
    except Failure:
        return False
    return True


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_it_accepts_exactly_the_right_answers(seed):
    rng = random.Random(seed)
    for _ in range(60):
        row = [rng.choice(VALUES[1:]), *rng.choices(VALUES, k=rng.randrange(5))]
        k = rng.randint(1, len(row))
        p = rng.choice([None, 0, 0.25, 0.5, 0.5, 0.75, 0.875, 1, rng.randrange(256) / 256])
        counts = right_counts(row, k, p, Fraction(1, 10_000))
        args = mask_args([row], [k], None if p is None else [p])
        for kept in itertools.product([False, True], repeat=len(row)):
            survivors = [x for x, keep in zip(row, kept, strict=True) if keep and x > -math.inf]
            best = sorted(row, reverse=True)[: len(survivors)]
            right = len(survivors) in counts and sorted(survivors, reverse=True) == best
            assert accepts(args, kept) == right, (row, k, p, kept)


@pytest.mark.parametrize(
    ("rule", "accepted"),
    [("any", "110 101 111"), ("all", "111"), ("fewest", "110 101"), ("first", "110")],
)
@pytest.mark.parametrize("filters", [{"k": [2]}, {"p": [0.7]}])
def test_a_promised_tie_rule_narrows_the_answers(rule, accepted, filters):
    args = mask_args([[2, 1, 1]], **filters)
    for kept in ("100", "110", "101", "111"):
        mask = [digit == "1" for digit in kept]
        assert accepts(args, mask, top_k_ties=rule, top_p_ties=rule) == (kept in accepted.split())


def test_the_band_moves_the_cutoff_by_its_width_and_no_more():
    first = 1 / (1 + math.exp(-1))
    assert accepts(mask_args([[1, 0]], p=[first + 0.9e-4]), [True, False])
    assert not accepts(mask_args([[1, 0]], p=[first + 1.1e-4]), [True, False])
    assert accepts(mask_args([[1, 0]], p=[first - 0.9e-4]), [True, True])
    assert not accepts(mask_args([[1, 0]], p=[first - 1.1e-4]), [True, True])


def test_logits_an_ulp_apart_tie_only_for_a_kernel_that_ranks_probabilities():
    args = mask_args([[1, 1 + 2**-23]], k=[1])
    assert not accepts(args, [True, False])
    assert accepts(args, [True, False], ranks="probabilities")


def test_joint_filters_take_p_of_the_whole_row():
    args = mask_args([[1, 0.9, 0.8, 0.7]], k=[2], p=[0.5])
    assert not accepts(args, [True, True, False, False])
    assert accepts(args, [True, True, False, False], filter_order="joint")


@pytest.mark.parametrize("output", [None, torch.zeros(1, 3), torch.zeros(1, 2).half()])
def test_an_output_of_the_wrong_kind_is_invalid(output):
    with pytest.raises(Failure) as caught:
        judge("top_k_top_p", mask_args([[0, 0]]), output)
    assert caught.value.fault.kind == "invalid"


def rotated_batch():
    """Two rows, 64 times rotated, with their two best tokens kept. The second best is tied."""
    distinct = torch.randn(2, 2**14, generator=torch.Generator().manual_seed(0)).numpy()
    distinct[:, [0, 5000, 6000]] = 9, 8, 8
    kinds = torch.arange(64) % 2
    logits = batch(list(distinct), kinds, torch.device("cpu"))
    kept = batch([torch.arange(2**14).numpy()] * 2, kinds, torch.device("cpu"))
    args = {"logits": logits, "k": torch.full((64,), 2, dtype=torch.int32), "p": None}
    return args, logits.masked_fill((kept != 0) & (kept != 5000), -math.inf)


def failing_row(args, out, **terms):
    with pytest.raises(Failure) as caught:
        judge("top_k_top_p", args, out, FilterContract(**terms))
    return caught.value.fault.row


def test_only_the_first_of_rotated_rows_is_sorted():
    args, out = rotated_batch()
    assert unrepeated_rows([args["logits"], out], [args["k"]]).tolist() == [0, 1, 2]
    judge("top_k_top_p", args, out)
    assert unrepeated_rows([torch.randn(64, 8)], []) is None


@pytest.mark.parametrize("row", [0, 1, 2, 37, 62, 63])
@pytest.mark.parametrize("what", ["answer", "k", "order"])
def test_a_row_that_is_no_exact_repeat_is_judged_itself(what, row):
    args, out = rotated_batch()
    logits, best = args["logits"][row], int(out[row].argmax())
    if what == "answer":
        out[row, best] = -math.inf
    elif what == "k":
        args["k"][row] = 1
    else:  # the sum of its bits stays
        logits[[best, best - 1]] = logits[[best - 1, best]]
    assert failing_row(args, out) == row


def test_the_first_of_rows_that_are_wrong_alike_is_named():
    args, out = rotated_batch()
    out[20:] = args["logits"][20:]
    assert failing_row(args, out) == 20


def test_a_rotation_does_not_vouch_for_ties_that_go_by_index():
    args, out = rotated_batch()
    tied = [(row == 8).nonzero()[0] for row in args["logits"]]
    first_wrong = next(n for n, column in enumerate(tied) if out[n, column].isneginf())
    assert first_wrong > 2
    assert failing_row(args, out, top_k_ties="first") == first_wrong
