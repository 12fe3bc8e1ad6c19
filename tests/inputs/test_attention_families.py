"""Each kind of scores and of values has a fault that no family without it shows."""

import functools
import math
from dataclasses import replace
from unittest import mock

import pytest
import torch

from kernelfuzz._core import ranges
from kernelfuzz._inputs.attention import batches, families
from kernelfuzz._inputs.making import make
from kernelfuzz._ops.catalogue import find_operation
from kernelfuzz.oracles import paged_attention as oracle

from helpers import CPU
from targets.attention import by_request, without
from targets.softmaxes import scores_of, textbook

OP, KEYS, DRAWS = find_operation("paged_attention"), 8192, 3
# A census shares these keys out among 6 of the 16 queries and heads.
SHAPE = {
    **{"B": 1, "T": 2, "H": 8, "G": 1, "D": 32, "P": 16, "W": KEYS // 16, "scale": 1.0},
    **{"q.dtype": torch.bfloat16, "k_cache.dtype": torch.bfloat16},
    **{argument.name: None for argument in OP.arguments if argument.keyword},
    **{batches.QUERIES: (2,), batches.LONGEST: KEYS, batches.SPARE_BLOCKS: 0, batches.ONLY_CASE: 1},
}


@functools.cache
def cases():
    """Each family's calls, with their right answers."""
    made = []
    for family in dict.fromkeys([*families._FOR_ANY_LENGTH, (families.random, families.noise)]):
        with mock.patch.object(families, "suited_to", return_value=[family]):
            for draw in range(DRAWS):
                args = make(OP, OP.contract(), SHAPE, f"{draw}", False, CPU)
                made.append((family, args, next(oracle.ranges(args, OP.contract()))))
    return made


def weights_of(r):
    scores = scores_of(r).masked_fill(~r.seen, -math.inf)
    return (scores - scores.amax(-1, keepdim=True)).exp()


def mean(r, weights, total):
    return weights @ r.v.float() / total, total[..., 0]


def loses_a_lane_of_one_value(r):
    v = r.v.clone()
    v[..., 1, 5] = 0
    return textbook(replace(r, v=v))


def takes_its_maximum_before_the_mask(r):
    scores = scores_of(r)
    weights = (scores - scores.amax(-1, keepdim=True)).exp() * r.seen
    return mean(r, weights, weights.sum(-1, keepdim=True))


def masks_with_minus_30000(r):
    return textbook(r, masked=-3e4)


def saturates_its_scores_as_fp16_does(r):
    return textbook(r, scores_of(r).clamp(max=65504))


def sums_its_tiles_in_bf16(r):
    weights, out = weights_of(r), r.q.new_zeros(())
    tiles = weights.unflatten(-1, (-1, 32)).movedim(-2, 0), r.v.unflatten(-2, (-1, 32))
    for tile in tiles[0] @ tiles[1].movedim(-3, 0).float():
        out = (out + tile).bfloat16()
    return out / weights.sum(-1, keepdim=True), weights[..., 0]


def leaves_subnormal_fp16_weights_out_of_their_sum(r):
    weights = weights_of(r)
    return mean(r, weights, (weights * (weights >= 2**-14)).sum(-1, keepdim=True))


def does_not_rescale_for_a_small_rise(r):
    scores = scores_of(r).masked_fill(~r.seen, -math.inf).unflatten(-1, (-1, 16))
    tops = scores.amax(-1).cummax(-1).values
    rises = tops.diff(prepend=tops[..., :1])
    applied = (rises * (rises > 1 / 64)).cumsum(-1)
    weights = (scores - (tops + applied[..., -1:] - applied)[..., None]).exp().flatten(-2)
    return mean(r, weights, weights.sum(-1, keepdim=True))


def showing(softmax):
    return {
        family
        for family, args, right in cases()
        if ranges.off(right, by_request(*args.values(), softmax=softmax)).any()
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "softmax"),
    [
        (families.needle, loses_a_lane_of_one_value),
        (families.decoy, takes_its_maximum_before_the_mask),
        (families.sunken, masks_with_minus_30000),
        (families.raised, saturates_its_scores_as_fp16_does),
        (families.constant, sums_its_tiles_in_bf16),
        (families.faint, leaves_subnormal_fp16_weights_out_of_their_sum),
        (families.ramp, does_not_rescale_for_a_small_rise),
    ],
)
def test_only_families_of_one_kind_show_its_fault(kind, softmax):
    found = showing(softmax)
    assert found
    assert all(kind in family for family in found), found


@pytest.mark.slow
def test_only_a_census_shows_whichever_key_is_lost():
    """Marks lie on any one of these by chance."""

    def losing(lost):
        return showing(lambda r: without(r, lambda key, keys: key == lost))

    assert losing(1234) & losing(5003) & losing(7777) == {(families.shared_out, families.census)}


@pytest.mark.slow
def test_only_marks_show_one_head_a_key_that_two_splits_count():
    """A census shows it only if that key is in the head's share."""

    def softmax(r):
        scores = scores_of(r)
        scores[..., 0, KEYS // 3] += math.log(2)
        return textbook(r, scores)

    found = showing(softmax)
    assert (families.equal, families.marks) in found
    assert {values for _, values in found} == {families.marks}


@pytest.mark.slow
def test_no_family_accuses_the_reference():
    assert not showing(textbook)
