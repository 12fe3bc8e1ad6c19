"""Tests whether two draws from one law coincide as often as independent ones would.

Shared noise makes them equal; noise that is shared but shifted by a column makes them neighbours.
"""

import torch

from kernelfuzz.oracles._frequencies import Evidence, strongest
from kernelfuzz.oracles._law import Law, surprise

_SHIFTS = (0, 1, -1)
_MOST_PAIRS = 2**16  # per comparison; dependence is gross, or else out of reach

Pairs = dict[str, tuple[torch.Tensor, torch.Tensor]]


def _chances(probs: torch.Tensor) -> torch.Tensor:
    """[shift, R]: that one of two independent draws lies so many columns after the other."""
    width = probs.shape[1]
    sums = [(probs[:, abs(shift) :] * probs[:, : width - abs(shift)]).sum(1) for shift in _SHIFTS]
    return torch.stack(sums).clamp(max=1)


class Coincidences:
    def __init__(self, law: Law, rows: int) -> None:
        """For the first `rows` rows of the law. Only pairs of sure tokens are counted."""
        sure = law.given_sure()
        self.sure = torch.nn.functional.pad(law.sure[:rows] > 0, (0, 1))  # -1 is never sure
        bounds = sure.bounds(sure.sure, sure.optional, law.sure > 0)
        self.low, self.high = (_chances(bound[:rows]) for bound in bounds)

    def test(self, cause: str, pairs: Pairs) -> Evidence:
        """Each comparison is two [n, R] tensors of tokens, and uses no draw twice."""
        rows = self.sure.shape[0]
        limit = max(_MOST_PAIRS // rows, 1)
        one, other = (torch.stack([p[side][:limit] for p in pairs.values()]) for side in (0, 1))
        row = torch.arange(rows, device=one.device)
        counted = self.sure[row, one] & self.sure[row, other]
        per_row = counted.sum(1).double()
        draws = per_row.sum(1, keepdim=True)
        hits = [(counted & (one - other == shift)).sum((1, 2)) for shift in _SHIFTS]
        count = torch.stack(hits, 1).double()

        def rate(chances: torch.Tensor) -> torch.Tensor:
            return (per_row[:, None] * chances).sum(2) / draws.clamp(min=1)

        surprises = surprise(count, draws, rate(self.low), rate(self.high))
        if strongest(surprises)[0] >= 0:
            return Evidence(0, "", "")
        # Biased draws also coincide at another rate. What their own frequencies explain is left to
        # the test of frequencies, which names it better.
        usual = rate(_chances(self._frequencies(torch.cat([one[0], other[0]]))))
        log_p, (pair, shift) = strongest(surprises.minimum(surprise(count, draws, usual, usual)))
        expected = rate(self.high)[pair, shift] * draws[pair, 0]
        message = (
            f"{list(pairs)[pair]} drew {'neighbouring tokens' if shift else 'the same token'} "
            f"{count[pair, shift]:,.0f} times in {draws[pair, 0]:,.0f}, "
            f"but {expected:,.1f} were expected"
        )
        return Evidence(log_p, cause, message)

    def _frequencies(self, tokens: torch.Tensor) -> torch.Tensor:
        counts = torch.zeros_like(self.sure, dtype=torch.float64)
        counts.scatter_add_(1, tokens.T % counts.shape[1], torch.ones_like(tokens.T).double())
        counts *= self.sure
        return counts / counts.sum(1, keepdim=True).clamp(min=1)


def copies_apart(tokens: torch.Tensor) -> Pairs:
    """Pairs of copies within calls, for [calls, copies, rows] tokens."""
    calls, copies, rows = tokens.shape
    pairs = {}
    for distance in (2**power for power in range(copies.bit_length() - 1)):
        one, other = tokens.view(calls, -1, 2, distance, rows).unbind(2)
        name = f"equal rows {distance * rows} apart"
        pairs[name] = (one.reshape(-1, rows), other.reshape(-1, rows))
    return pairs
