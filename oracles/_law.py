"""The distributions that a right sampler may have, and how far counts can be from all of them.

A token is *sure* if every right answer can draw it, and *optional* if only some can (ties at the
boundary, the top-p band). Whatever the choice, probabilities are proportional to the weights. That
bounds the probability of any set of tokens from both sides, also if the choice varies by draw.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch


@dataclass(frozen=True)
class Law:
    """One distribution per row. Tensors are float64, [R, V] or columns."""

    sure: torch.Tensor  # weights, 0 for other tokens
    optional: torch.Tensor
    least: torch.Tensor  # of the optional weight that takes part
    most: torch.Tensor
    # What rounding may do to a probability: a factor of e^relative, and `absolute` for each token.
    relative: torch.Tensor
    absolute: torch.Tensor
    describe: Callable[[int], str]  # a row, in words

    def given_sure(self) -> "Law":
        """The law of the draws that hit a sure token, which no choice affects."""
        sure = self.sure.sum(1, keepdim=True)
        rarity = ((sure + self.most) / sure).nan_to_num(posinf=1e300)
        none = torch.zeros_like(self.least)
        return replace(
            self,
            optional=torch.zeros_like(self.optional),
            least=none,
            most=none,
            relative=2 * self.relative,
            absolute=self.absolute * rarity,
        )

    def bounds(
        self, sure: torch.Tensor, optional: torch.Tensor, size: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """For sets of `size` tokens that hold these weights: the lowest and highest probability."""
        all_sure = self.sure.sum(1, keepdim=True)
        elsewhere = self.optional.sum(1, keepdim=True) - optional
        # A set fares worst if the optional tokens elsewhere go first, and best if its own do.
        worst, best = (part.clamp(self.least, self.most) for part in (elsewhere, optional))
        low = (sure + (worst - elsewhere).clamp(min=0)) / (all_sure + worst)
        high = (sure + torch.minimum(optional, best)) / (all_sure + best)
        # Each token's absolute error is paid for by all the others.
        tokens = (self.sure + self.optional > 0).sum(1, keepdim=True)
        factor = (self.relative + tokens * self.absolute).clamp(max=600).exp()
        slack = size * self.absolute + 1e-12  # the last for our own float64 sums
        low, high = low / factor - slack, high * factor + slack
        return low.nan_to_num(0).clamp(0, 1), high.nan_to_num(1).clamp(0, 1)


def surprise(
    count: torch.Tensor, draws: torch.Tensor, low: torch.Tensor, high: torch.Tensor
) -> torch.Tensor:
    """S such that a count this far outside [low, high] has a probability below 2·e^-S.

    It is Chernoff's bound, draws · KL(observed ‖ nearest legal rate). That holds for any number of
    draws and any rate, and for independent draws whose rates differ but average within the range.
    """
    rate = torch.minimum(torch.maximum(count / draws.clamp(min=1), low), high)
    hits, misses = count, draws - count
    expected_hits, expected_misses = draws * rate, draws * (1 - rate)
    divergence = torch.xlogy(hits, hits / expected_hits).nan_to_num(0, posinf=1e300)
    return divergence + torch.xlogy(misses, misses / expected_misses).nan_to_num(0, posinf=1e300)
