"""The sampling verdict's bounds, against exact probabilities and simulated samplers."""

import itertools
import math

import pytest
import torch

from kernelfuzz._core.case import Case
from kernelfuzz.oracles import sample
from kernelfuzz.oracles._law import surprise

from helpers import mask_args, worker
from simulation import Simulation, alarms
from targets import samplers


@pytest.mark.parametrize(("draws", "rate"), [(5, 0.5), (200, 0.3), (300, 1e-3), (1000, 1e-9)])
@pytest.mark.parametrize("level", [0.05, 1e-6])
def test_a_surprise_is_no_likelier_than_it_claims(draws, rate, level):
    counts, one = torch.arange(draws + 1).double(), torch.ones(()).double()
    alarming = surprise(counts, draws * one, rate * one, rate * one) > math.log(2 / level)
    chance = sum(
        math.comb(draws, n) * rate**n * (1 - rate) ** (draws - n)
        for n in alarming.nonzero()[:, 0].tolist()
    )
    assert chance <= level
    assert alarming.any() or draws == 5


def test_bounds_hold_every_choice_among_ties_and_little_more():
    args = mask_args([[2, 1, 1, 1, 0]], k=[2])
    law, weights = (
        sample.support(args, sample.SampleContract()).law,
        args["logits"][0].double().exp(),
    )
    supports = [[0, *tied] for n in (1, 2, 3) for tied in itertools.combinations((1, 2, 3), n)]
    for members in itertools.product([0, 1], repeat=5):
        members = torch.tensor(members)
        chances = [(weights * members)[s].sum() / weights[s].sum() for s in supports]
        parts = ((part * members).sum(1, keepdim=True) for part in (law.sure, law.optional))
        low, high = law.bounds(*parts, members.sum())
        assert min(chances) - 1e-4 <= low <= min(chances)
        assert max(chances) <= high <= max(chances) + 1e-4


@pytest.mark.slow
def test_a_right_sampler_is_rejected_less_often_than_the_level():
    args = mask_args([[2, 1, 1, 0, -9]], k=[4])
    assert alarms(samplers.inverse_cdf, args, alpha=0.2, runs=50) <= 10
    assert alarms(samplers.skips_the_last_column, mask_args([[1, 0]]), 0.2, runs=5) == 5


@pytest.mark.slow
def test_a_bias_as_large_as_a_pass_reports_is_caught():
    args = mask_args([[0, 0]])
    effort = 2  # a simulation spends 3/4 on the draws at the case's own batch size
    simulation = Simulation(samplers.inverse_cdf, 1e-6, effort)
    bias = sample.test_distribution({**args, "seed": 0}, simulation).bias

    def biased(logits, k, p, seed):
        return (samplers.uniforms(seed, logits, len(logits)) < 0.5 + bias).long()

    assert bias < 0.05
    assert alarms(biased, args, alpha=1e-6, runs=20, effort=effort) >= 18


@pytest.mark.slow
def test_a_finding_names_tokens_and_counts():
    with worker("sample", "samplers:never_draws_the_boundary") as running:
        fault = running.run(Case({**mask_args([[1, 0.5, 0, -1]], k=[3]), "seed": 0})).fault
    assert "over-drawn: token " in fault.message
    assert "under-drawn: token 2 (0 for " in fault.message


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("rows_share_noise", "rows are not independent"),
        ("truncates_the_seed", "seeds are not independent"),
        ("skips_the_last_column", "draws with the wrong frequencies"),
    ],
)
def test_dependence_and_bias_are_told_apart(target, cause):
    with worker("sample", f"samplers:{target}") as running:
        assert running.run(Case({**mask_args([[0, 0, 0]]), "seed": 0})).fault.cause == cause
