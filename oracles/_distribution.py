"""Draws from a sampler in ever larger batches, and looks at the evidence now and then.

Look j may raise a false alarm with probability alpha / (j·(j + 1)), so all of them together stay
within alpha, wherever the test stops. The order of calls depends on nothing but the case, so a
test with more effort repeats one with less.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch

from kernelfuzz._core.case import Args, elements
from kernelfuzz._core.errors import Failure
from kernelfuzz._core.layout import MOST_ROWS
from kernelfuzz._core.verdict import Power, Trial
from kernelfuzz.oracles._frequencies import Evidence, Tally
from kernelfuzz.oracles._independence import Coincidences, copies_apart
from kernelfuzz.oracles._law import Law

# A round calls with a seed, its neighbour, and one that differs only in a high bit.
_SEED_GAPS = (0, 1, 2**24)
_FIRST_LOOK = 1 / 16  # then at each doubling of what was spent
_FAMILIES = 6  # of tests at one look, at most
# A sampler that looks wrong at this level, but not yet at alpha, gets this many times the effort.
_SUSPICION, _ESCALATION, _MOST_EFFORT = math.log(0.05), 16, 64
# Wide rows get this many times the effort if they need it for so many draws, which show gross bias.
_FEWEST_DRAWS, _STRETCH = 48, 8
_MOST_UNSEEN = 2**24  # draws that are kept for the next look
_LARGEST_BATCH = {"cpu": (2**13, 2**20), "cuda": (MOST_ROWS, 2**27)}  # rows, elements
_MOST_DECLARED_ROWS = 2**17  # too many for a grid's second axis, which is why it is not the default
# The case's own batch size may take another kernel than large ones, so it gets draws of its own.
_OWN_SIZE_AT, _OWN_SIZE_ROUNDS = 1 / 8, 16


@dataclass(frozen=True)
class Sampler:
    law: Law
    rows: int  # of the case. The law may have more, which need not be independent of these.
    # Calls the target on so many copies of the case with a seed: [copies, R] tokens, -1 for none.
    draw: Callable[[int, int], torch.Tensor]
    # The log p-value of a test that `draw` makes itself, with half of alpha.
    own_test: Callable[[], float] | None = None


def repeated(args: Args, copies: int) -> dict[str, object]:
    return {
        name: value.repeat(copies, *[1] * (value.ndim - 1))
        if isinstance(value, torch.Tensor)
        else value
        for name, value in args.items()
    }


def restaged(args: Args, copies: int, seed: int) -> dict[str, object]:
    """A call on copies of the case, with other noise."""
    call = repeated(args, copies) | {"seed": seed}
    if (given := args.get("uniforms")) is not None:
        fresh = np.random.default_rng([seed, 0x0F0]).random((copies * len(given), *given.shape[1:]))
        call["uniforms"] = torch.from_numpy(fresh).to(given.device)
    return call


def test(sampler: Sampler, args: Args, trial: Trial) -> Power:
    tally, coincidences = Tally(sampler.law), Coincidences(sampler.law, sampler.rows)
    seeds = itertools.count(args["seed"] + 2, 2)
    alpha = trial.alpha / 2 if sampler.own_test else trial.alpha
    levels = (math.log(alpha / _FAMILIES / (j * (j + 1))) for j in itertools.count(1))
    device = sampler.law.sure.device.type
    most_rows, most_elements = _LARGEST_BATCH[device]
    if "B" in trial.contract.sizes and device == "cuda":  # it has said how many rows it takes
        most_rows = _MOST_DECLARED_ROWS
    most_copies = min(most_rows // sampler.rows, most_elements // elements(args))

    def draw_round(copies: int) -> torch.Tensor:
        first, drawn = next(seeds), []
        for seed in ((first + gap) % 2**32 for gap in _SEED_GAPS):  # numpy's old seeds end there
            try:
                drawn.append(sampler.draw(copies, seed))
            except Failure as failure:
                failure.fault = replace(failure.fault, call={"copies": copies, "seed": seed})
                raise
        return torch.stack(drawn)

    def look(tally: Tally, rounds: list[torch.Tensor]) -> tuple[float, float]:
        level, tokens = next(levels), torch.cat(rounds, 1)
        found = _evidence(sampler, tally, coincidences, tokens, rounds[-1])
        # Dependent draws also upset the counts, but come first as the better explanation.
        worst = min(found, key=lambda evidence: max(evidence.log_p, level - 1))
        if worst.log_p < level:
            odds = f"p < 1e{max(worst.log_p / math.log(10), -300):.0f}"
            row = None if worst.row is None else worst.row % sampler.rows
            raise Failure("distribution", worst.cause, f"{worst.message} ({odds})", row=row)
        return worst.log_p, level

    # Where one token is all but certain, more draws would show nothing.
    runner_up = tally.law.sure[:, 1:].sum(1) + tally.law.optional.sum(1)
    effort = trial.effort if runner_up.max() > 1e-6 else _FIRST_LOOK
    escalated = max(effort, min(effort * _ESCALATION, _MOST_EFFORT))
    open_race = sampler.rows <= 3 and bool((runner_up > tally.law.sure[:, 0] / 8).any())
    copies, draws, due, own_size_due = 1, 0, _FIRST_LOOK, True
    while True:
        rounds: list[torch.Tensor] = []
        seen = draws
        while not rounds or (trial.spent < due and draws - seen < _MOST_UNSEEN):
            before = trial.spent
            rounds.append(draw_round(copies))
            draws += len(_SEED_GAPS) * copies * sampler.rows
            room = max(trial.spent, _FIRST_LOOK) / 2 / (trial.spent - before)
            for growth in (8, 4, 2):
                fits = growth <= max(room, 2 * (room > 0.6)) and copies * growth <= most_copies
                if fits and trial.takes(repeated(args, copies * growth)):
                    copies *= growth
                    break
        log_p, level = look(tally, rounds)
        log_p = min(log_p, sampler.own_test()) if sampler.own_test else log_p
        enough = effort * _STRETCH if open_race and draws < _FEWEST_DRAWS * sampler.rows else effort
        if trial.spent >= (escalated if log_p < _SUSPICION else enough):
            return Power(draws, tally.detectable_bias(level))
        due = 2 ** (math.floor(math.log2(trial.spent)) + 1)
        if own_size_due and trial.spent >= _OWN_SIZE_AT and copies > _OWN_SIZE_ROUNDS:
            own_size_due = False
            look(Tally(sampler.law), [draw_round(1) for _ in range(_OWN_SIZE_ROUNDS)])


def _evidence(
    sampler: Sampler,
    tally: Tally,
    coincidences: Coincidences,
    tokens: torch.Tensor,
    last: torch.Tensor,
) -> list[Evidence]:
    """`tokens` are [seed, draws, R]; `last` is the largest round."""
    frequencies = tally.look(tokens.flatten(0, 1))
    tokens, last = tokens[..., : sampler.rows], last[..., : sampler.rows].contiguous()
    by_seed = {
        f"seeds {gap:,} apart": (tokens[0], tokens[number])
        for number, gap in enumerate(_SEED_GAPS)
        if gap
    }
    dependence = []
    if last.shape[1] > 1:
        dependence.append(coincidences.test("rows are not independent", copies_apart(last)))
        shifted = {
            "a row and the next one under the seed before": (last[0, 1:], last[1, :-1]),
            "a row and the next one under the next seed": (last[0, :-1], last[1, 1:]),
        }
        dependence.append(coincidences.test("seeds are not independent", shifted))
    dependence.append(coincidences.test("seeds are not independent", by_seed))
    return dependence + sorted(frequencies, key=lambda evidence: evidence.log_p)
