"""Counts the rejections of draft tokens that the target likes at least as much as the draft does.

Only rounding excuses one, so a few say more than the rate of acceptance does. The likelihood ratio
of any higher rate to the excusable one is a supermartingale. By Ville's inequality it ever passes
1 / alpha with a probability of at most alpha, so the count may be tested after every call.
"""

import math
from dataclasses import dataclass

import torch

from kernelfuzz._core.errors import Failure

_RATES = (3e-4, 3e-3, 3e-2, 0.3)  # each is tested at an equal part of alpha


@dataclass
class SureDrafts:
    sure: torch.Tensor  # [B, n, V]
    excusable: float  # a rate
    alpha: float
    tried: int = 0
    rejected: int = 0

    def add(self, draft_ids: torch.Tensor, out: torch.Tensor) -> None:
        """[copies · B, n] drafts and their [copies · B, n + 1] chains."""
        ids = draft_ids.view(-1, *self.sure.shape[:2]).permute(1, 2, 0).long()
        sure = self.sure.gather(2, ids).permute(2, 0, 1).flatten(0, 1) & (out[:, :-1] >= 0)
        tried, rejected = torch.stack([sure.sum(), (sure & (out[:, 1:] < 0)).sum()]).tolist()
        self.tried, self.rejected = self.tried + tried, self.rejected + rejected
        if self.log_p() < math.log(self.alpha):
            message = (
                f"{self.rejected:,} of {self.tried:,} draft tokens were rejected although the "
                "target gives them at least the draft's probability"
            )
            raise Failure("distribution", "rejects drafts that have to pass", message)

    def log_p(self) -> float:
        ratios = (self._log_ratio(rate) for rate in _RATES if rate > self.excusable)
        return math.log(len(_RATES)) - max(ratios, default=0)

    def _log_ratio(self, rate: float) -> float:
        hit, miss = math.log(rate / self.excusable), math.log((1 - rate) / (1 - self.excusable))
        return self.rejected * hit + (self.tried - self.rejected) * miss
