"""Tests whether tokens are drawn as often as their law says."""

import functools
import math
from dataclasses import dataclass, replace

import torch

from kernelfuzz._core.case import first_index
from kernelfuzz.oracles._law import Law, surprise


@dataclass(frozen=True)
class Evidence:
    """The most surprising of a family of tests."""

    log_p: float  # of seeing as much from a right sampler, the number of tests allowed for
    cause: str
    message: str
    row: int | None = None


def strongest(surprises: torch.Tensor) -> tuple[float, tuple[int, ...]]:
    """The family's log p-value by the union bound, and which test gave it."""
    top = surprises.max()
    return math.log(2 * surprises.numel()) - float(top), first_index(surprises == top)


@functools.lru_cache(maxsize=8)
def _intervals(width: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Single ranks, pairs, fours and so on, and the tails from each power of two.

    Each length gets an equal part of the level, so the few long intervals are tested more sharply
    than the many short ones. The third tensor is the log of each one's part over an even share.
    """
    lengths = [2**power for power in range(width.bit_length())]
    starts = [torch.arange(0, width, length) for length in lengths] + [torch.tensor(lengths)]
    stops = [start + length for start, length in zip(starts, [*lengths, width], strict=True)]
    start, stop = torch.cat(starts), torch.cat(stops).clamp(max=width)
    parts = torch.cat([torch.full((len(s),), len(start) / len(starts) / len(s)) for s in starts])
    return start.to(device), stop.to(device), parts.double().log().to(device)


class Tally:
    """Counts by rank. A drift with probability shows in some interval of ranks; a scattered one
    shows in the set of tokens that were ahead before the present look."""

    def __init__(self, law: Law) -> None:
        weights = law.sure + law.optional
        width = max(int((weights > 0).sum(1).max()), 1)
        self.order = weights.argsort(dim=1, descending=True, stable=True)[:, :width]
        ranks = torch.arange(width, device=weights.device).expand_as(self.order)
        # Tokens of no weight share an extra rank, and -1 (nothing drawn) has a further one.
        self.rank = torch.full((len(weights), weights.shape[1] + 1), width, device=weights.device)
        self.rank.scatter_(1, self.order, ranks)[:, -1] = width + 1
        self.law = replace(
            law, sure=law.sure.gather(1, self.order), optional=law.optional.gather(1, self.order)
        )
        self.laws = [self.law, self.law.given_sure()] if law.optional.any() else [self.law]
        self.counts = torch.zeros_like(self.law.sure)
        self.start, self.stop, self.favour = _intervals(width, weights.device)
        size = self.stop - self.start
        self.bounds = [
            one.bounds(self._sums(one.sure), self._sums(one.optional), size) for one in self.laws
        ]

    def _sums(self, values: torch.Tensor) -> torch.Tensor:
        # From the light end, so that a thin tail is not lost beside the head.
        tails = torch.nn.functional.pad(values.flip(1).cumsum(1).flip(1), (0, 1))
        return tails[:, self.start] - tails[:, self.stop]

    def look(self, tokens: torch.Tensor) -> list[Evidence]:
        """Add [draws, R] tokens, and test."""
        rows, width = self.counts.shape
        ranks = self.rank.gather(1, tokens.T % self.rank.shape[1])
        cells = ranks + torch.arange(rows, device=ranks.device)[:, None] * (width + 2)
        fresh = cells.flatten().bincount(minlength=rows * (width + 2)).view(rows, -1)
        fresh = fresh[:, :width].double()
        found = [self._test_leaders(fresh)]
        self.counts += fresh
        return found + [
            self._test_intervals(*pair) for pair in zip(self.laws, self.bounds, strict=True)
        ]

    def _test_intervals(self, law: Law, bounds: tuple[torch.Tensor, torch.Tensor]) -> Evidence:
        counts = self.counts if law is self.law else self.counts * (law.sure > 0)
        sums, draws = self._sums(counts), counts.sum(1, keepdim=True)
        log_p, (row, test) = strongest(surprise(sums, draws, *bounds) + self.favour)
        if log_p >= 0:
            return Evidence(0, "", "")
        start, stop = int(self.start[test]), int(self.stop[test])
        subject = f"the tokens ranked {start + 1} to {stop} were"
        if stop - start == 1:
            subject = f"token {int(self.order[row, start])} was"
        low, high = (float(bound[row, test]) for bound in bounds)
        return self._tell(log_p, row, subject, float(sums[row, test]), float(draws[row]), low, high)

    def _test_leaders(self, fresh: torch.Tensor) -> Evidence:
        law = self.laws[-1]
        sure = law.sure > 0
        before = (self.counts * sure).sum(1, keepdim=True)
        leaders = sure & (self.counts * law.sure.sum(1, keepdim=True) > before * law.sure)
        weight, size, count, draws = (
            part.sum(1, keepdim=True)
            for part in (law.sure * leaders, leaders, fresh * leaders, fresh * sure)
        )
        low, high = law.bounds(weight, torch.zeros_like(weight), size)
        log_p, (row, _) = strongest(surprise(count, draws, low, high))
        if log_p >= 0:
            return Evidence(0, "", "")
        subject = f"the {int(size[row])} tokens that led earlier were then"
        return self._tell(log_p, row, subject, *(float(x[row]) for x in (count, draws, low, high)))

    def _tell(
        self,
        log_p: float,
        row: int,
        subject: str,
        count: float,
        draws: float,
        low: float,
        high: float,
    ) -> Evidence:
        rate = low if count < low * draws else high
        message = (
            f"in {self.law.describe(row)}, {subject} drawn {count:,.0f} times in {draws:,.0f}, "
            f"but {'at least' if rate == low else 'at most'} {rate * draws:,.1f} were expected "
            f"(a bias of {count / draws - rate:+.2g}){self._extremes(row)}"
        )
        return Evidence(log_p, "draws with the wrong frequencies", message, row)

    def _extremes(self, row: int) -> str:
        counts, width = self.counts[row], self.counts.shape[1]
        low, high = (bound[row, :width] * counts.sum() for bound in self.bounds[0])
        text = ""
        for label, expected, sign in (("over", high, 1), ("under", low, -1)):
            score = sign * (counts - expected) / (expected + 1).sqrt()
            named = [
                f"token {int(self.order[row, r])} ({counts[r]:,.0f} for {expected[r]:,.1f})"
                for r in score.topk(min(3, width)).indices.tolist()
                if score[r] > 0
            ]
            text += f"; {label}-drawn: {', '.join(named)}" if named else ""
        return text

    def detectable_bias(self, log_alpha: float) -> float:
        """A shift of this much into an interval of ranks is caught 9 times in 10, in the best row.

        By Hoeffding's inequality, a shift d gives a surprise of at least 2·n·d², and chance takes
        more than √(ln 10 / 2n) off it once in 10 times.
        """
        sure = self.laws[-1].sure > 0
        draws = (self.counts * sure).sum(1)
        threshold = math.log(2 * self.bounds[0][0].numel()) - float(self.favour.min()) - log_alpha
        chance = (math.sqrt(threshold / 2) + math.sqrt(math.log(10) / 2)) / draws.sqrt()
        low, high = self.bounds[-1]
        bias = (chance + (high - low).amax(1)).masked_fill(sure.sum(1) < 2, 1)
        return min(float(bias.min()), 1)
