"""One draw per row from the filtered softmax: which tokens may be drawn, and how often."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch

from kernelfuzz._core.case import Args, expect_input, first_index
from kernelfuzz._core.contract import term
from kernelfuzz._core.errors import Failure, SetupError
from kernelfuzz._core.verdict import Power, Trial
from kernelfuzz.oracles import _distribution, filters
from kernelfuzz.oracles._law import Law
from kernelfuzz.oracles._ranking import row_chunks, traits
from kernelfuzz.oracles.filters import blur, healthy, survivors
from kernelfuzz.oracles.formats import ROUNDOFF


@dataclass(frozen=True, kw_only=True)
class SampleContract(filters.FilterContract):
    ranks: Literal["logits", "probabilities"] = "probabilities"  # as most samplers do
    noise_bits: int = term(24, min)  # of its uniforms and sums; fp32 has 24

    def is_batch_invariant(self, args: Args) -> bool:
        """One seed for the whole batch gives each place in it other noise."""
        return self.batch_invariant and ("row_seeds" in args or "uniforms" in args)


@dataclass(frozen=True)
class Support:
    law: Law
    allowed: torch.Tensor  # this includes tokens too light for float64


def check(args: Args) -> None:
    filters.check(args)
    if (t := args.get("temperature")) is not None:
        peak = args["logits"].double().amax(1) / t if len(t) else t
        expect_input("logit / temperature", peak, ~(peak.abs() > 1e38), "has to fit fp32")
    if (u := args.get("uniforms")) is not None:
        expect_input("uniforms", u, (u >= 0) & (u < 1), "should be from 0 to just under 1")
        if "row_seeds" in args:
            raise SetupError("uniforms and row_seeds each stand in for the seed; give one of them")


def noise_error(noise_bits: int, like: torch.Tensor) -> torch.Tensor:
    """Rounding moves both ends of a token's share of [0, 1) by up to one step."""
    return torch.full_like(like, 2.0 ** (1 - noise_bits))


def support(args: Args, contract: SampleContract) -> Support:
    logits = healthy(args["logits"])[1].double()
    temperature = args["temperature"][:, None].double() if "temperature" in args else 1.0
    peak = logits.amax(1, keepdim=True)
    scaled = (logits - peak) / temperature
    # Two logits are rounded if divided by a temperature, and again if noise is added to them.
    grain = 4 * ROUNDOFF * peak.abs() / temperature
    slack = grain if "temperature" in args else 0.0
    if "temperature" in args:  # far below the peak, the division rounds at the logit's own size
        contract = replace(contract, ranks="probabilities")
    right = survivors(scaled, args["k"], args["p"], contract, slack)

    ranked = torch.nn.functional.pad(right.ranked, (0, 1), value=-math.inf)
    last_allowed, first_optional = ranked.gather(1, right.most - 1), ranked.gather(1, right.fewest)
    allowed = scaled >= last_allowed - blur(contract, last_allowed, peak * 0) - slack
    sure = scaled > first_optional + blur(contract, first_optional, peak * 0) + slack
    fewest, most = right.fewest, right.most
    if "min_p" in args:
        floor = args["min_p"][:, None].double().log()
        margin = (8 * ROUNDOFF * (1 - floor)).nan_to_num(posinf=0) + slack
        may_pass, must_pass = scaled >= floor - margin, (scaled >= floor + margin) | (scaled == 0)
        allowed, sure = allowed & may_pass, sure & must_pass
        fewest = torch.minimum(fewest, must_pass.sum(1, keepdim=True))
        most = torch.minimum(most, may_pass.sum(1, keepdim=True))

    weights, mass = scaled.exp(), ranked.exp().cumsum(1)
    sure_weights = weights * sure
    least, greatest = (
        (mass.gather(1, count - 1) - sure_weights.sum(1, keepdim=True)).clamp(min=0)
        for count in (fewest, most)
    )
    # exp errs by about 4 roundoffs for each unit below the peak, and fp32 ends 104 below it.
    relative = 512 * ROUNDOFF + 2 * grain
    law = Law(
        sure_weights,
        weights * (allowed & ~sure),
        least,
        greatest,
        relative,
        noise_error(contract.noise_bits, relative),
        lambda row: f"row {row}",
    )
    return Support(law, allowed & (logits > -math.inf))


def judge(args: Args, out: torch.Tensor, contract: SampleContract) -> None:
    logits = args["logits"]
    for rows in row_chunks(*logits.shape):
        part = {n: v[rows] if isinstance(v, torch.Tensor) else v for n, v in args.items()}
        _check_support(args, support(part, contract).allowed, out[None, rows].long(), rows.start)


def _check_support(args: Args, allowed: torch.Tensor, tokens: torch.Tensor, first: int = 0) -> None:
    """`tokens` are [copies, rows], for the rows from `first` on."""
    width = allowed.shape[1]
    in_range = (tokens >= 0) & (tokens < width)
    if (in_range & allowed.gather(1, tokens.T.clamp(0, width - 1)).T).all():
        return
    logits = args["logits"][first : first + len(allowed)]
    allowed = allowed | ~healthy(logits)[0]
    legal = in_range & allowed.gather(1, tokens.T.clamp(0, width - 1)).T
    if legal.all():
        return
    copy, row = first_index(~legal)
    token, number = int(tokens[copy, row]), first + row
    batch = f" (copy {copy} of {len(tokens)})" if len(tokens) > 1 else ""
    subject = f"with seed {args['seed']}, row {number}{batch} draws token {token}"
    if not 0 <= token < width:
        message = f"{subject}, but there are only tokens 0 to {width - 1}"
        raise Failure("invalid", "draws a token out of range", message, row=number)
    value, lowest = float(logits[row, token]), float(logits[row][allowed[row]].min())
    message = (
        f"{subject}, whose logit is {value:.9g}; "
        f"with {filters.settings_in_words(args, number)} "
        f"only {int(allowed[row].sum())} tokens may be drawn, down to a logit of {lowest:.9g}"
    )
    cause = "draws a -inf token" if value == -math.inf else "draws a filtered token"
    special = traits(logits[row], lowest) | filters.filter_traits(args, number)
    raise Failure("wrong", cause, message, row=number, traits=special, at={"V": [token]})


def restage(args: Args, copies: int, call_seed: int) -> Args:
    call = _distribution.repeated(args, copies) | {"seed": call_seed}
    if (given := args.get("uniforms")) is not None:
        fresh = np.random.default_rng([call_seed, 0x0F0]).random(copies * len(given))
        call["uniforms"] = torch.from_numpy(fresh).to(given.device)
    return call


def test_distribution(args: Args, trial: Trial) -> Power | None:
    logits = args["logits"]
    if len(logits) == 0 or trial.spent >= trial.effort:
        return None
    right, sound = support(args, trial.contract), healthy(logits)[0].flatten()
    sound_rows = bool(sound.all())
    next_row_seed = args["seed"] + 1

    def draw(copies: int, seed: int) -> torch.Tensor:
        nonlocal next_row_seed
        call = dict(restage(args, copies, seed))
        count = copies * len(logits)
        if "row_seeds" in args:
            # All but the first row get new seeds, so a kernel that reads one seed repeats itself.
            row_seeds = torch.arange(next_row_seed, next_row_seed + count, device=logits.device)
            row_seeds[0], next_row_seed = args["seed"], next_row_seed + count
            call |= {"seed": args["seed"], "row_seeds": row_seeds}
        tokens: torch.Tensor = trial.call(call)["out"].long().view(copies, -1)
        _check_support({**args, "seed": call["seed"]}, right.allowed, tokens)
        if "row_seeds" in args:
            tokens[0, 0] = -1
        return tokens if sound_rows else tokens.masked_fill(~sound, -1)

    return _distribution.test(_distribution.Sampler(right.law, len(logits), draw), args, trial)
