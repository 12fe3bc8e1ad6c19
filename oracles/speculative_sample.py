"""Chain rejection sampling: whatever the draft, each emitted token follows its target row.

At step j a draft token x passes with probability min(1, t[x] / d[x]), so x is emitted that way with
probability min(d[x], t[x]). A rejection draws from max(t - d, 0), which makes up the rest of t.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch

from kernelfuzz._core.case import Args, expect_input
from kernelfuzz._core.contract import Contract, term
from kernelfuzz._core.errors import Failure, SetupError
from kernelfuzz._core.verdict import Power, Trial
from kernelfuzz.oracles import _distribution
from kernelfuzz.oracles._chains import SUM_ERROR, Chains, sound_chains
from kernelfuzz.oracles._law import Law
from kernelfuzz.oracles._sure_drafts import SureDrafts
from kernelfuzz.oracles.sample import check_uniforms, noise_error


@dataclass(frozen=True, kw_only=True)
class ChainContract(Contract):
    noise_bits: int = term(24, min)
    negative_ids: bool = False  # a chain's drafts may end early, and be padded with -1
    nan_rows: bool = False  # a chain with NaN may give any ids in range, but must not harm others

    def excludes(self, args: Args) -> str | None:
        if not self.negative_ids and (args["draft_ids"] < 0).any():
            return "draft_ids holds -1, and the contract has no negative_ids"
        if not self.nan_rows and not sound_chains(args).all():
            return "the contract does not take NaN rows"
        return None

    def is_batch_invariant(self, args: Args) -> bool:
        """One seed for the whole batch gives each place in it other noise."""
        return False


def check(args: Args) -> None:
    """NaN passes each of these comparisons."""
    draft, ids = args["draft_probs"], args["draft_ids"]
    if 0 in draft.shape[1:]:
        raise SetupError("draft_probs needs a step and a token")
    for name in ("draft_probs", "target_probs"):
        expect_input(name, args[name], ~(args[name] < 0), "should be at least 0")
        sums = args[name].double().sum(2)
        expect_input(f"the sum of {name}", sums, ~((sums - 1).abs() > SUM_ERROR), "should be 1")
    padding = ids < 0
    expect_input("draft_ids", ids, padding == (padding.cumsum(1) > 0), "only -1 may follow -1")
    chance = draft.gather(2, ids.clamp(min=0)[..., None].long())[..., 0]
    rule = "the draft gives that token no probability"
    expect_input("draft_ids", ids, padding | (chance != 0), rule)
    check_uniforms(args)


def draw_drafts(draft_probs: torch.Tensor, copies: int, seed: int) -> torch.Tensor:
    """[copies · B, n] ids, from a generator that no target shares."""
    batch, steps, _ = draft_probs.shape
    draft_probs = draft_probs.nan_to_num(1)
    cumulative = draft_probs.double().cumsum(2)
    uniforms = np.random.default_rng([seed, 0xD4AF7]).random((batch, steps, copies))
    points = torch.from_numpy(uniforms).to(draft_probs.device) * cumulative[..., -1:]
    ids = torch.searchsorted(cumulative, points, right=True).clamp(max=draft_probs.shape[2] - 1)
    # A parallel sum need not be level across tokens of no probability.
    ids = torch.where(draft_probs.gather(2, ids) > 0, ids, draft_probs.argmax(2, keepdim=True))
    return ids.permute(2, 0, 1).reshape(-1, steps).int()


def judge(args: Args, out: torch.Tensor, contract: ChainContract) -> None:
    Chains.of(args, contract.noise_bits).check(args, out)


def law(chains: Chains) -> Law:
    """Rows are [step, B]: the token at each step, then whether each draft passes (1) or not (0)."""
    draft, target = (probs.double().transpose(0, 1) for probs in (chains.draft, chains.target))
    steps, batch, width = draft.shape
    passes = torch.minimum(draft, target[:-1]).sum(2, keepdim=True).clamp(max=1)
    columns = max(width, 2)
    parts = [target, torch.cat([1 - passes, passes], 2)]
    weights = torch.cat([torch.nn.functional.pad(p, (0, columns - p.shape[2])) for p in parts])
    weights = weights.flatten(0, 1)
    none = weights.new_zeros(len(weights), 1)
    # Sums that miss 1 leave that much mass to fall anywhere. Passing adds up every token's error.
    sums = torch.cat([draft.sum(2), target.sum(2)])
    imbalance = float((sums[sums > 0] - 1).abs().max())
    absolute = noise_error(chains.noise_bits, none) + 2 * imbalance
    absolute[(steps + 1) * batch :] *= width

    def describe(row: int) -> str:
        step, number = divmod(row, batch)
        if step <= steps:
            return f"row {number} at step {step}"
        return f"row {number}'s verdict on draft {step - steps - 1} (token 1 means accepted)"

    return Law(weights, weights * 0, none, none, none + 4 * SUM_ERROR, absolute, describe)


def restage(args: Args, copies: int, call_seed: int) -> Args:
    ids = draw_drafts(args["draft_probs"], copies, call_seed)
    ids = ids.masked_fill(args["draft_ids"].repeat(copies, 1) < 0, -1)
    return _distribution.restaged(args, copies, call_seed) | {"draft_ids": ids}


def as_draws(out: torch.Tensor, batch: int) -> torch.Tensor:
    """[copies, rows of the law] for [copies · B, n + 1] chains, with -1 for no draw."""
    passed = torch.where(out[:, :-1] >= 0, (out[:, 1:] >= 0).long(), -1)
    both = torch.cat([out, passed], 1)
    return both.view(-1, batch, both.shape[1]).transpose(1, 2).flatten(1)


def test_distribution(args: Args, trial: Trial) -> Power | None:
    batch = len(args["draft_probs"])
    if batch == 0 or trial.spent >= trial.effort:
        return None
    chains = Chains.of(args, trial.contract.noise_bits)
    sure = SureDrafts(
        (chains.target[:, :-1] >= chains.draft) & (args["draft_ids"] >= 0)[..., None],
        # A uniform's last step; and a ratio of rows that were normalised again, or of logarithms.
        2.0 ** (1 - trial.contract.noise_bits) + 4 * SUM_ERROR,
        trial.alpha / 2,
    )

    def draw(copies: int, seed: int) -> torch.Tensor:
        call = restage(args, copies, seed)
        returned = trial.call(call)["out"]
        try:
            out = chains.check(call, returned)
        except Failure as failure:
            # Or else shrinking would trade the case's own uniforms for ones that nobody sees.
            redrawn = {"other uniforms"} if "uniforms" in args else set()
            failure.fault = replace(failure.fault, traits=failure.fault.traits | redrawn)
            raise
        sure.add(call["draft_ids"].clamp(min=0), out)
        return as_draws(out, batch)

    sampler = _distribution.Sampler(law(chains), batch, draw, sure.log_p)
    return _distribution.test(sampler, args, trial)
