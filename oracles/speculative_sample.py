"""Chain rejection sampling: whatever the draft, each emitted token follows its target row.

At step j a draft token x passes with probability min(1, t[x] / d[x]), so x is emitted that way with
probability min(d[x], t[x]). A rejection draws from max(t - d, 0), which makes up the rest of t.
"""

from dataclasses import dataclass

import numpy as np
import torch

from kernelfuzz._core.case import Args, expect_input, first_index
from kernelfuzz._core.contract import Contract, term
from kernelfuzz._core.errors import Failure, SetupError
from kernelfuzz._core.verdict import Power, Trial
from kernelfuzz.oracles import _distribution
from kernelfuzz.oracles._law import Law
from kernelfuzz.oracles._sure_drafts import SureDrafts
from kernelfuzz.oracles.sample import noise_error

# How far a row's sum may be from 1: about 100 roundoffs, as an fp32 softmax leaves it.
SUM_ERROR = 1e-5


@dataclass(frozen=True, kw_only=True)
class ChainContract(Contract):
    noise_bits: int = term(24, min)

    def is_batch_invariant(self, args: Args) -> bool:
        """One seed for the whole batch gives each place in it other noise."""
        return False


def check(args: Args) -> None:
    draft, ids = args["draft_probs"], args["draft_ids"]
    if 0 in draft.shape[1:]:
        raise SetupError("draft_probs needs a step and a token")
    for name in ("draft_probs", "target_probs"):
        sums = args[name].double().sum(2)
        expect_input(f"the sum of {name}", sums, (sums - 1).abs() <= SUM_ERROR, "should be 1")
    chance = draft.gather(2, ids[..., None].long())[..., 0]
    expect_input("draft_ids", ids, chance > 0, "the draft gives that token no probability")


def draw_drafts(draft_probs: torch.Tensor, copies: int, seed: int) -> torch.Tensor:
    """[copies · B, n] ids, from a generator that no target shares."""
    batch, steps, _ = draft_probs.shape
    cumulative = draft_probs.double().cumsum(2)
    uniforms = np.random.default_rng([seed, 0xD4AF7]).random((batch, steps, copies))
    points = torch.from_numpy(uniforms).to(draft_probs.device) * cumulative[..., -1:]
    ids = torch.searchsorted(cumulative, points, right=True).clamp(max=draft_probs.shape[2] - 1)
    # A parallel sum need not be level across tokens of no probability.
    ids = torch.where(draft_probs.gather(2, ids) > 0, ids, draft_probs.argmax(2, keepdim=True))
    return ids.permute(2, 0, 1).reshape(-1, steps).int()


def judge(args: Args, out: torch.Tensor) -> None:
    _check_chains(args, _no_residual(args), args["draft_ids"], out)


def _no_residual(args: Args) -> torch.Tensor:
    """[B, n + 1, V]: the tokens that the draft already gives clearly more than their due."""
    draft, target = args["draft_probs"], args["target_probs"][:, :-1]
    # Where rounding can explain the whole residual, a kernel may fall back on the target.
    substantial = (target - draft).relu().sum(2, keepdim=True) > 10 * SUM_ERROR
    surplus = substantial & (draft > target * (1 + 4 * SUM_ERROR))
    return torch.nn.functional.pad(surplus, (0, 0, 0, 1))


def _check_chains(
    args: Args, no_residual: torch.Tensor, draft_ids: torch.Tensor, output: torch.Tensor
) -> torch.Tensor:
    """`draft_ids` may be those of several copies of the case."""
    target = args["target_probs"]
    batch, slots, width = target.shape
    out = output.long()
    row = torch.arange(len(out), device=out.device)[:, None] % max(batch, 1)
    step = torch.arange(slots, device=out.device)
    emitted = out >= 0
    followed = torch.nn.functional.pad(emitted[:, 1:], (0, 1))
    drafted = torch.nn.functional.pad(draft_ids, (0, 1))
    impossible = emitted & (target[row, step, out.clamp(0, width - 1)] == 0)
    spent = no_residual[row, step, out.clamp(0, width - 1)]
    problems = (
        ("invalid", "emits a token out of range", (out < -1) | (out >= width)),
        ("invalid", "emits nothing where a token is due", ~emitted & (followed | (step == 0))),
        ("wrong", "goes on after a token that is not the draft's", followed & (out != drafted)),
        ("wrong", "emits a token that the target never would", impossible),
        ("wrong", "redraws a token that has no residual", emitted & ~followed & spent),
    )
    table = torch.stack([mask for _, _, mask in problems])
    if table.any():
        problem, number, slot = first_index(table)
        kind, cause, _ = problems[problem]
        message = (
            f"with seed {args['seed']} and drafts {draft_ids[number].tolist()}, row "
            f"{number % batch} gives {out[number].tolist()}: at step {slot} it {cause}"
        )
        raise Failure(
            "invalid" if kind == "invalid" else "wrong", cause, message, row=number % batch
        )
    return out


def law(args: Args, contract: ChainContract) -> Law:
    """Rows are [step, B]: the token at each step, then whether each draft passes (1) or not (0)."""
    draft, target = (
        args[name].double().transpose(0, 1) for name in ("draft_probs", "target_probs")
    )
    steps, batch, width = draft.shape
    passes = torch.minimum(draft, target[:-1]).sum(2, keepdim=True).clamp(max=1)
    columns = max(width, 2)
    parts = [target, torch.cat([1 - passes, passes], 2)]
    weights = torch.cat([torch.nn.functional.pad(p, (0, columns - p.shape[2])) for p in parts])
    weights = weights.flatten(0, 1)
    none = weights.new_zeros(len(weights), 1)
    # Sums that miss 1 leave that much mass to fall anywhere. Passing adds up every token's error.
    imbalance = max(float((probs.sum(2) - 1).abs().max()) for probs in (draft, target))
    absolute = noise_error(contract.noise_bits, none) + 2 * imbalance
    absolute[(steps + 1) * batch :] *= width

    def describe(row: int) -> str:
        step, number = divmod(row, batch)
        if step <= steps:
            return f"row {number} at step {step}"
        return f"row {number}'s verdict on draft {step - steps - 1} (token 1 means accepted)"

    return Law(weights, weights * 0, none, none, none + 4 * SUM_ERROR, absolute, describe)


def restage(args: Args, copies: int, call_seed: int) -> Args:
    ids = draw_drafts(args["draft_probs"], copies, call_seed)
    return _distribution.repeated(args, copies) | {"draft_ids": ids, "seed": call_seed}


def as_draws(out: torch.Tensor, batch: int) -> torch.Tensor:
    """[copies, rows of the law] for [copies · B, n + 1] chains, with -1 for no draw."""
    passed = torch.where(out[:, :-1] >= 0, (out[:, 1:] >= 0).long(), -1)
    both = torch.cat([out, passed], 1)
    return both.view(-1, batch, both.shape[1]).transpose(1, 2).flatten(1)


def test_distribution(args: Args, trial: Trial) -> Power | None:
    batch = len(args["draft_probs"])
    if batch == 0 or trial.spent >= trial.effort:
        return None
    no_residual = _no_residual(args)
    sure = SureDrafts(
        args["target_probs"][:, :-1] >= args["draft_probs"],
        # A uniform's last step; and a ratio of rows that were normalised again, or of logarithms.
        2.0 ** (1 - trial.contract.noise_bits) + 4 * SUM_ERROR,
        trial.alpha / 2,
    )

    def draw(copies: int, seed: int) -> torch.Tensor:
        call = restage(args, copies, seed)
        ids = call["draft_ids"]
        out = _check_chains({**args, "seed": seed}, no_residual, ids, trial.call(call)["out"])
        sure.add(ids, out)
        return as_draws(out, batch)

    sampler = _distribution.Sampler(law(args, trial.contract), batch, draw, sure.log_p)
    return _distribution.test(sampler, args, trial)
