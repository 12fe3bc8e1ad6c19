"""Top-k, then top-p: the set of right answers, for masking and for sampling.

Every right answer keeps a prefix of the row in descending order, so the set is a range of counts.
With the weights w = exp(logit - max) in that order, and n tokens left by top-k, top-p keeps the
first m for which

    w[1] + ... + w[m] ≥ p · (w[1] + ... + w[n])

Ties widen n and m, and the rounding of fp32 sums moves p within a band.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch

from kernelfuzz._core.case import Args, expect_input
from kernelfuzz._core.contract import Contract
from kernelfuzz.oracles._ranking import descending
from kernelfuzz.oracles.formats import ROUNDOFF, UNDERFLOW

# Of the tokens tied at the boundary: any number from just enough to all; all; just enough; or just
# enough with the lowest indices.
Ties = Literal["any", "all", "fewest", "first"]


@dataclass(frozen=True, kw_only=True)
class FilterContract(Contract):
    dtypes: Sequence[torch.dtype] = (torch.float32,)
    top_k_ties: Ties = "any"
    top_p_ties: Ties = "any"
    # n roundings add up to about √n roundoffs. This is 3√n of them for 262144 tokens.
    mass_band: float = 1e-4
    # Logits a few ulps apart can have one fp32 probability, and tie for a kernel that ranks those.
    ranks: Literal["logits", "probabilities"] = "logits"
    # "joint" takes p of the whole row's mass, not of what top-k left.
    filter_order: Literal["top_k_first", "joint"] = "top_k_first"
    nan_rows: bool = False  # a row with NaN may give anything, but must not harm the others

    def excludes(self, args: Args) -> str | None:
        return None if self.nan_rows else excludes_nan(args["logits"])


@dataclass(frozen=True)
class Survivors:
    """How many tokens of each row may survive. All but `ranked` are columns."""

    ranked: torch.Tensor
    fewest: torch.Tensor
    most: torch.Tensor


def mass_band(contract: FilterContract, logits: torch.Tensor) -> float:
    if logits.device.type != "cpu":
        return contract.mass_band
    # A CPU adds a row up in as few as 8 lanes, and a lane that holds the peak can lose a roundoff
    # at every step. torch.softmax comes within 20% of this bound on peaked rows.
    return max(contract.mass_band, logits.shape[1] / 8 * ROUNDOFF)


def blur(contract: FilterContract, value: torch.Tensor, peak: torch.Tensor) -> torch.Tensor:
    """How far from `value` a logit may lie and still tie with it."""
    if contract.ranks == "logits":
        return torch.zeros_like(value)
    # Subtracting the peak, scaling by log2(e), exp and the division each round, for both logits.
    return (8 * ROUNDOFF * (1 + peak - value)).nan_to_num(posinf=0)


def survivors(
    logits: torch.Tensor,
    k: torch.Tensor | None,
    p: torch.Tensor | None,
    contract: FilterContract,
    slack: torch.Tensor | float = 0.0,
) -> Survivors:
    """`slack` widens ties, for logits that were themselves computed."""
    ranked = descending(logits)
    peak = ranked[:, :1]
    finite = (ranked > -math.inf).sum(1, keepdim=True)

    def with_ties(count: torch.Tensor, blurred: bool = True) -> torch.Tensor:
        last = ranked.gather(1, count - 1)
        tied = blur(contract, last, peak) + slack if blurred else 0
        return (ranked >= last - tied).sum(1, keepdim=True)

    fewest = most = finite
    if k is not None:
        fewest = most = torch.minimum(k[:, None], finite)
        if contract.top_k_ties in ("any", "all"):
            most = with_ties(fewest)
        if contract.top_k_ties == "all":
            fewest = with_ties(fewest, blurred=False)
    if p is None:
        return Survivors(ranked, fewest, most)

    weights = (ranked - peak).exp_()
    mass = weights.cumsum(1)
    joint = contract.filter_order == "joint"
    least_total, most_total = (mass.gather(1, (finite if joint else n) - 1) for n in (fewest, most))
    share, band = p[:, None].double(), mass_band(contract, logits) + 2 * slack
    low = (mass < (share - band) * least_total).sum(1, keepdim=True) + 1
    high = (mass <= (share + band) * most_total).sum(1, keepdim=True) + 1
    low = torch.where(share < 1, low, (weights >= UNDERFLOW * most_total).sum(1, keepdim=True))
    low, high = torch.minimum(low, fewest), torch.minimum(high, most)
    if contract.top_p_ties in ("any", "all"):
        high = torch.minimum(with_ties(high), most)
    if contract.top_p_ties == "all":
        low = torch.minimum(with_ties(low, blurred=False), fewest)
    return Survivors(ranked, low, high)


def check_logits(logits: torch.Tensor) -> None:
    expect_input("logits", logits, ~logits.isposinf(), "logits cannot be +inf")
    best = logits.float().amax(1) if logits.shape[1] else torch.full((len(logits),), -math.inf)
    expect_input("the largest of logits", best, ~best.isneginf(), "a row needs a finite value")


def check(args: Args) -> None:
    logits, k = args["logits"], args["k"]
    check_logits(logits)
    if k is not None:
        width = logits.shape[1]
        expect_input("k", k, (k >= 1) & (k <= width), f"should be from 1 to V={width}")


def excludes_nan(logits: torch.Tensor) -> str | None:
    has_nan = logits.numel() and logits.amax().isnan()  # in one pass
    return "the contract does not take NaN rows" if has_nan else None


def healthy(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Which rows hold no NaN, and the logits with zeros in place of the others."""
    sound = ~logits.isnan().any(1, keepdim=True)
    return sound, torch.where(sound, logits, 0)


def rows_of(args: Args, rows: slice | torch.Tensor) -> tuple[Any, Any, Any]:
    logits, k, p = (None if args[n] is None else args[n][rows] for n in ("logits", "k", "p"))
    return logits, k, p


def settings_in_words(args: Args, row: int) -> str:
    logits, k, p = rows_of(args, slice(row, row + 1))
    active = [f"k={int(k)}"] if k is not None and k < logits.shape[1] else []
    active += [f"p={np.float32(p.item())!s}"] if p is not None and p < 1 else []
    return " and ".join(active) or "no filter"


def filter_traits(args: Args, row: int) -> set[str]:
    logits, k, p = rows_of(args, slice(row, row + 1))
    share = 1.0 if p is None else float(p)
    present = {
        "top-k": k is not None and k < logits.shape[1],
        "top-p": share < 1,
        "p near 0": share < 1e-3,
        "p near 1": p is not None and share > 0.9995,
    }
    return {name for name, found in present.items() if found}
