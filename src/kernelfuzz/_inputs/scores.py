"""Shrinking rows of scores without losing their order."""

from collections.abc import Iterator

import torch


def by_interest(row: torch.Tensor, cutoff: int) -> Iterator[torch.Tensor]:
    """Orders of the columns that put first the best, the worst, and those around rank `cutoff`."""
    order = row.float().argsort(descending=True, stable=True)
    rank = torch.arange(len(row))
    from_best, from_cutoff = rank, (rank - cutoff + 0.5).abs()
    from_worst = (int(row.isfinite().sum()) - 1 - rank).abs()
    for distance in (
        torch.minimum(torch.minimum(from_best, from_cutoff), 2 * from_worst),
        torch.minimum(from_best, 3 * from_worst),
        torch.minimum(3 * from_best, from_cutoff),
        torch.minimum(3 * from_best, from_worst),
    ):
        yield order[distance.argsort(stable=True)]


def simpler_scores(scores: torch.Tensor) -> Iterator[torch.Tensor]:
    """The same order in small integers, wholly or but for the extremes; then the same gaps."""
    finite = scores.isfinite()
    if not finite.any():
        return
    peak = scores[finite].max()
    for replaced in (scores > -torch.inf, finite, finite & (scores > peak - 80)):
        replaced = replaced & ~scores.isnan()
        simple = scores.clone()
        simple[replaced] = torch.unique(scores[replaced], return_inverse=True)[1].to(scores.dtype)
        yield simple
    yield scores - peak
