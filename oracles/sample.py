"""One draw per row from the filtered softmax: which tokens may be drawn, and how often."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import torch

from kernelfuzz._core.case import Args, expect_input, first_index
from kernelfuzz._core.contract import term
from kernelfuzz._core.errors import Failure, SetupError
from kernelfuzz._core.verdict import Outputs, Power, Trial
from kernelfuzz.oracles import _distribution, filters
from kernelfuzz.oracles._law import Law
from kernelfuzz.oracles._ranking import row_chunks, traits
from kernelfuzz.oracles.filters import blur, healthy, survivors
from kernelfuzz.oracles.formats import ROUNDOFF

_BY_ROW = ("logits", "k", "p", "temperature", "min_p")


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
    check_uniforms(args)
    if "uniforms" in args and "row_seeds" in args:
        raise SetupError("uniforms and row_seeds each stand in for the seed; give one of them")
    if "indices" in args and ("uniforms" in args or "row_seeds" in args):
        raise SetupError("with indices, noise is by output: give output_seeds, or only the seed")
    if "output_seeds" in args and "indices" not in args:
        raise SetupError("output_seeds needs indices; without them, give row_seeds")


def check_uniforms(args: Args) -> None:
    if (u := args.get("uniforms")) is not None:
        expect_input("uniforms", u, (u >= 0) & (u < 1), "should be from 0 to just under 1")


def source_rows(args: Args) -> torch.Tensor:
    """The row of the logits that each output is drawn from."""
    logits = args["logits"]
    rows: torch.Tensor = args.get("indices", torch.arange(len(logits), device=logits.device))
    return rows.long()


def by_output(args: Args, outputs: slice = slice(None)) -> Args:
    """The logits and their filters, with one row for each of these outputs."""
    rows = args["indices"][outputs].long() if "indices" in args else outputs
    return {
        name: None if args[name] is None else args[name][rows] for name in _BY_ROW if name in args
    }


def drawn(outputs: Outputs) -> torch.Tensor:
    """The output has another name with indices, because it has another axis."""
    tokens: torch.Tensor = outputs["ids" if "ids" in outputs else "out"]
    return tokens.long()


def _in_words(args: Args, output: int) -> str:
    if "indices" in args:
        return f"output {output} (from row {int(args['indices'][output])})"
    return f"row {output}"


def noise_error(noise_bits: int, like: torch.Tensor) -> torch.Tensor:
    """Rounding moves both ends of a token's share of [0, 1) by up to one step."""
    return torch.full_like(like, 2.0 ** (1 - noise_bits))


def support(case: Args, contract: SampleContract) -> Support:
    """It has a row for each output."""
    args = by_output(case)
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
        lambda output: _in_words(case, output),
    )
    return Support(law, allowed & (logits > -math.inf))


def judge(args: Args, outputs: Outputs, contract: SampleContract) -> None:
    tokens = drawn(outputs)
    for part in row_chunks(len(tokens), args["logits"].shape[1]):
        allowed = support(by_output(args, part), contract).allowed
        _check_support(args, allowed, tokens[None, part], part.start)


def _check_support(args: Args, allowed: torch.Tensor, tokens: torch.Tensor, first: int = 0) -> None:
    """`tokens` are [copies, outputs], for the outputs from `first` on."""
    width = allowed.shape[1]
    in_range = (tokens >= 0) & (tokens < width)
    if (in_range & allowed.gather(1, tokens.T.clamp(0, width - 1)).T).all():
        return
    logits = by_output(args, slice(first, first + len(allowed)))["logits"]
    allowed = allowed | ~healthy(logits)[0]
    legal = in_range & allowed.gather(1, tokens.T.clamp(0, width - 1)).T
    if legal.all():
        return
    copy, place = first_index(~legal)
    token, output = int(tokens[copy, place]), first + place
    row, at = int(source_rows(args)[output]), {"N": [output]} if "indices" in args else {}
    batch = f" (copy {copy} of {len(tokens)})" if len(tokens) > 1 else ""
    subject = f"with seed {args['seed']}, {_in_words(args, output)}{batch} draws token {token}"
    if not 0 <= token < width:
        message = f"{subject}, but there are only tokens 0 to {width - 1}"
        raise Failure("invalid", "draws a token out of range", message, row=row, at=at)
    value, lowest = float(logits[place, token]), float(logits[place][allowed[place]].min())
    message = (
        f"{subject}, whose logit is {value:.9g}; "
        f"with {filters.settings_in_words(args, row)} "
        f"only {int(allowed[place].sum())} tokens may be drawn, down to a logit of {lowest:.9g}"
    )
    cause = "draws a -inf token" if value == -math.inf else "draws a filtered token"
    special = traits(logits[place], lowest) | filters.filter_traits(args, row)
    raise Failure("wrong", cause, message, row=row, traits=special, at=at | {"V": [token]})


def restage(args: Args, copies: int, call_seed: int) -> Args:
    """Copies of an index name the same row, so noise that goes by the row shows as dependence."""
    return _distribution.restaged(args, copies, call_seed)


def test_distribution(args: Args, trial: Trial) -> Power | None:
    rows = source_rows(args)
    if len(rows) == 0 or trial.spent >= trial.effort:
        return None
    right, sound = support(args, trial.contract), healthy(args["logits"])[0].flatten()[rows]
    sound_rows = bool(sound.all())
    own_seeds = next((name for name in ("row_seeds", "output_seeds") if name in args), None)
    next_seed = args["seed"] + 1

    def draw(copies: int, seed: int) -> torch.Tensor:
        nonlocal next_seed
        call = dict(restage(args, copies, seed))
        count = copies * len(rows)
        if own_seeds:
            # All but the first row get new seeds, so a kernel that reads one seed repeats itself.
            seeds = torch.arange(next_seed, next_seed + count, device=rows.device)
            seeds[0], next_seed = args["seed"], next_seed + count
            call |= {"seed": args["seed"], own_seeds: seeds}
        tokens = drawn(trial.call(call)).view(copies, -1)
        _check_support({**args, "seed": call["seed"]}, right.allowed, tokens)
        if own_seeds:
            tokens[0, 0] = -1
        return tokens if sound_rows else tokens.masked_fill(~sound, -1)

    try:
        return _distribution.test(_distribution.Sampler(right.law, len(rows), draw), args, trial)
    except Failure as failure:
        fault = failure.fault
        if "indices" in args and fault.kind == "distribution" and fault.row is not None:
            failure.fault = replace(fault, row=int(rows[fault.row]), at={"N": [fault.row]})
        raise
