"""The rules that each single chain of a speculative sampler has to keep."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch.nn.functional import pad

from kernelfuzz._core.case import Args, first_index
from kernelfuzz._core.errors import Failure
from kernelfuzz.oracles.formats import UNDERFLOW

# How far a row's sum may be from 1: about 100 roundoffs, as an fp32 softmax leaves it.
SUM_ERROR = 1e-5
# How far target / draft may be off, if the rows are normalised again or compared as logarithms.
RATIO_ERROR = 10 * SUM_ERROR


def sound_chains(args: Args) -> torch.Tensor:
    """[B]: which chains hold no NaN."""
    draft, target = (args[n].isnan().flatten(1).any(1) for n in ("draft_probs", "target_probs"))
    sound: torch.Tensor = ~(draft | target)
    return sound


@dataclass(frozen=True)
class Chains:
    """A case as it is judged. The methods take a call on any number of copies of it."""

    draft: torch.Tensor  # zero at a padded step, so that its residual is the whole target
    target: torch.Tensor  # both are uniform in a chain with NaN
    sound: torch.Tensor
    noise_bits: int

    @classmethod
    def of(cls, args: Args, noise_bits: int) -> "Chains":
        draft, target, sound = args["draft_probs"], args["target_probs"], sound_chains(args)
        if not sound.all():
            draft, target = (p.where(sound[:, None, None], 1 / p.shape[2]) for p in (draft, target))
        if (padding := args["draft_ids"] < 0).any():
            draft = draft.masked_fill(padding[..., None], 0)
        return cls(draft, target, sound, noise_bits)

    @cached_property
    def no_residual(self) -> torch.Tensor:
        """[B, n + 1, V]: the tokens that the draft already gives clearly more than their due."""
        draft, target = self.draft, self.target[:, :-1]
        # Where rounding can explain the whole residual, a kernel may fall back on the target.
        substantial = (target - draft).relu().sum(2, keepdim=True) > 10 * SUM_ERROR
        return pad(substantial & (draft > target * (1 + 4 * SUM_ERROR)), (0, 0, 0, 1))

    def _at(self, table: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        """The entries of a [B, steps, V] table for [copies · B, steps] tokens."""
        row, step = (torch.arange(size, device=tokens.device) for size in tokens.shape)
        return table[row[:, None] % max(len(table), 1), step, tokens.clamp(0, table.shape[2] - 1)]

    def ratios(self, draft_ids: torch.Tensor) -> torch.Tensor:
        """target / draft for each draft token. It is NaN for padding, and if one is subnormal."""
        draft, target = (self._at(p, draft_ids.long()).double() for p in (self.draft, self.target))
        flushed = (draft < UNDERFLOW) | ((target < UNDERFLOW) & (target > 0))
        return (target / draft).masked_fill(flushed, torch.nan)

    def misjudged(self, call: Args, out: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """[copies · B, n]: the drafts that were rejected, and accepted, against their uniforms.

        A uniform within rounding of the ratio decides nothing. A ratio of 0 has no rounding.
        """
        ratio, u = self.ratios(call["draft_ids"]), call["uniforms"][:, :-1]
        margin = RATIO_ERROR * ratio + 2.0 ** (1 - self.noise_bits)
        reached, accepted = out[:, :-1] >= 0, out[:, 1:] >= 0
        too_high = (u > ratio + margin) | (ratio == 0)
        return reached & ~accepted & (u < ratio - margin), accepted & too_high

    def check(self, call: Args, output: torch.Tensor) -> torch.Tensor:
        """Raises Failure. Returns the chains, with -1 for all tokens of those with NaN."""
        given, batch = output.long(), max(len(self.sound), 1)
        sound = self.sound.repeat(len(given) // batch)[:, None]
        out = given.where(sound, -1)
        emitted = out >= 0
        followed, drafted = pad(emitted[:, 1:], (0, 1)), pad(call["draft_ids"], (0, 1))
        due = followed | (sound & (torch.arange(out.shape[1], device=out.device) == 0))
        invalid = {
            "emits a token out of range": (given < -1) | (given >= self.target.shape[2]),
            "emits nothing where a token is due": ~emitted & due,
        }
        spent = self._at(self.no_residual, out)
        problems = invalid | {
            "goes on after a token that is not the draft's": followed & (out != drafted),
            "emits a token that the target never would": emitted
            & (self._at(self.target, out) == 0),
            "redraws a token that has no residual": emitted & ~followed & spent,
        }
        if "uniforms" in call:
            rejected, accepted = (pad(mask, (0, 1)) for mask in self.misjudged(call, out))
            problems["rejects a draft token that its uniform accepts"] = rejected
            problems["accepts a draft token that its uniform rejects"] = accepted
        table = torch.stack(list(problems.values()))
        if not table.any():
            return out
        problem, number, step = first_index(table)
        cause, ids = list(problems)[problem], call["draft_ids"][number]
        message = (
            f"with seed {call['seed']} and drafts {ids.tolist()}, row {number % batch} gives "
            f"{given[number].tolist()}: at step {step} it {cause}"
        )
        if "uniforms" in call:
            u, facts = call["uniforms"][number], []
            if step < len(ids) and (ratio := self.ratios(call["draft_ids"])[number, step]) >= 0:
                facts.append(f"that step's uniform is {u[step]:.9g} and target / draft {ratio:.9g}")
            if not followed[number, step]:
                facts.append(f"the last uniform is {u[-1]:.9g}")
            message = "; ".join([message, *facts])
        special = {"NaN": not sound[number], "padding": (ids[: step + 1] < 0).any()}
        raise Failure(
            "invalid" if cause in invalid else "wrong",
            cause,
            message,
            row=number % batch,
            traits=[name for name, found in special.items() if found],
        )
