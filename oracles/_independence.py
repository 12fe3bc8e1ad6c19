"""Tests whether two draws from one law coincide as often as independent ones would.

Shared noise makes them equal; noise that is shared but shifted by a column makes them neighbours.
"""

import torch

from kernelfuzz.oracles._frequencies import Evidence, strongest
from kernelfuzz.oracles._law import Law, surprise

_SHIFTS = (0, 1, -1)
_MOST_PAIRS = 2**16  # per comparison; dependence is gross, or else out of reach


class Coincidences:
    def __init__(self, law: Law, rows: int) -> None:
        """For the first `rows` rows of the law."""
        sure = law.given_sure()
        self.sure = torch.nn.functional.pad(law.sure[:rows] > 0, (0, 1))  # -1 is never sure
        bounds = [bound[:rows] for bound in sure.bounds(sure.sure, sure.optional, law.sure > 0)]
        # [shift, R]: the chance that one draw lies that many columns after the other.
        self.low, self.high = (
            torch.stack(
                [(b[:, abs(s) :] * b[:, : b.shape[1] - abs(s)]).sum(1) for s in _SHIFTS]
            ).clamp(max=1)
            for b in bounds
        )

    def test(self, cause: str, pairs: dict[str, tuple[torch.Tensor, torch.Tensor]]) -> Evidence:
        """Each comparison is two [n, R] tensors of tokens, and uses no draw twice."""
        rows = self.sure.shape[0]
        limit = max(_MOST_PAIRS // rows, 1)
        one, other = (
            torch.stack([pair[side][:limit] for pair in pairs.values()]) for side in (0, 1)
        )
        row = torch.arange(rows, device=one.device)
        counted = self.sure[row, one] & self.sure[row, other]
        per_row = counted.sum(1).double()
        draws = per_row.sum(1, keepdim=True)
        count = torch.stack(
            [(counted & (one - other == s)).sum((1, 2)) for s in _SHIFTS], 1
        ).double()
        low, high = (
            (per_row[:, None] * b).sum(2) / draws.clamp(min=1) for b in (self.low, self.high)
        )
        log_p, (pair, shift) = strongest(surprise(count, draws, low, high))
        if log_p >= 0:
            return Evidence(0, "", "")
        expected = (low + high)[pair, shift] / 2 * draws[pair, 0]
        message = (
            f"{list(pairs)[pair]} drew {'neighbouring tokens' if shift else 'the same token'} "
            f"{count[pair, shift]:,.0f} times in {draws[pair, 0]:,.0f}, "
            f"but {expected:,.1f} were expected"
        )
        return Evidence(log_p, cause, message)


def copies_apart(tokens: torch.Tensor) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    """Pairs of copies within calls, for [calls, copies, rows] tokens."""
    calls, copies, rows = tokens.shape
    pairs = {}
    for distance in (2**power for power in range(copies.bit_length() - 1)):
        one, other = tokens.view(calls, -1, 2, distance, rows).unbind(2)
        name = f"equal rows {distance * rows} apart"
        pairs[name] = (one.reshape(-1, rows), other.reshape(-1, rows))
    return pairs
