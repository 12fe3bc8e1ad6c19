"""The verdict on any router: which experts it may choose, and what they must then weigh.

An expert's rank is its score plus its bias. Experts form contiguous groups, ranked by the sum of
their two best. The best `top_groups` stay, and the k best experts in those are chosen. Their
weights are their scores, without the bias.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import torch

from kernelfuzz._core.case import Args, first_index
from kernelfuzz._core.contract import Contract
from kernelfuzz._core.errors import Failure, Kind, SetupError
from kernelfuzz.oracles import _scoring
from kernelfuzz.oracles._ranking import row_chunks, traits
from kernelfuzz.oracles._scoring import Range
from kernelfuzz.oracles.filters import check_logits, excludes_nan, healthy

SCORINGS = ("softmax", "sigmoid")
_BEATEN = "leaves out a better expert than it chooses"
_WRONG_WEIGHT = "gives a wrong weight"
_WRONG_GROUPS = "chooses from the wrong groups"


@dataclass(frozen=True, kw_only=True)
class RouterContract(Contract):
    ties: Literal["any", "first"] = "any"  # among experts with the same logit and bias
    order: Literal["any", "by_score"] = "any"
    nan_rows: bool = False  # a row with NaN gets any distinct experts, and any weights
    renormalize_eps: float = _scoring.RENORMALIZE_EPS  # the most that it adds to the divisor
    sigmoid_error: float = _scoring.SIGMOID_ERROR  # absolute; 0 for 1 / (1 + exp(-x))

    def __post_init__(self) -> None:
        for name in ("renormalize_eps", "sigmoid_error"):
            if not 0 <= (value := getattr(self, name)) < 1:
                raise SetupError(f"contract term {name}={value} should be at least 0 and below 1")

    def excludes(self, args: Args) -> str | None:
        return None if self.nan_rows else excludes_nan(args["logits"])

    def is_batch_invariant(self, args: Args) -> bool:
        return self.batch_invariant and not args.get("token_expert_indices")


@dataclass(frozen=True)
class Routing:
    """Some rows of a call, in the terms of the general rule."""

    first_row: int
    sound: torch.Tensor  # a column: the rows without NaN
    logits: torch.Tensor
    bias: torch.Tensor
    scores: Range
    ranks: Range
    groups: int
    top_groups: int


def check(args: Args) -> None:
    check_logits(args["logits"])
    experts = args["logits"].shape[1]
    if not 1 <= args["k"] <= experts:
        raise SetupError(f"k is {args['k']}, but should be from 1 to E={experts}")


def scoring(args: Args) -> str:
    return "sigmoid" if "groups" in args else str(args.get("scoring", "softmax"))


def routings(args: Args, contract: RouterContract) -> Iterator[Routing]:
    tokens, experts = args["logits"].shape
    bias = args.get("bias", args["logits"].new_zeros(experts)).double()
    for rows in row_chunks(tokens, 4 * experts):
        sound, logits = healthy(args["logits"][rows].double())
        if scoring(args) == "softmax":
            ranks = _scoring.softmax(logits)
            scores = ranks.rounded(experts)  # the sum rounds once for each, alike for the whole row
        else:
            scores = ranks = _scoring.sigmoid(logits, contract.sigmoid_error)
        if "bias" in args:
            ranks = Range(scores.low + bias, scores.high + bias).rounded()
        groups = args.get("groups", 1), args.get("top_groups", 1)
        yield Routing(rows.start, sound, logits, bias, scores, ranks, *groups)


def group_ranks(routing: Routing) -> Range:
    low, high = (
        bound.view(len(bound), routing.groups, -1).topk(2).values.sum(2)
        for bound in (routing.ranks.low, routing.ranks.high)
    )
    return Range(low, high).rounded()


def _groups_explain(routing: Routing, used: torch.Tensor, barred: torch.Tensor) -> torch.Tensor:
    """Whether the best groups can include all that are `used` and none that is `barred`."""
    ranks = group_ranks(routing)
    spare = routing.top_groups - used.sum(1, keepdim=True)
    rivals = ranks.low.masked_fill(used, -math.inf).sort(descending=True).values
    # The lowest line between kept and dropped groups that leaves room for the used ones.
    line = torch.maximum(
        rivals.gather(1, spare.clamp(0, routing.groups - 1)),
        ranks.low.masked_fill(~barred, -math.inf).amax(1, keepdim=True),
    )
    may_stay = ranks.high >= line
    enough = (may_stay & ~barred).sum(1, keepdim=True) >= routing.top_groups
    return (spare >= 0) & (may_stay | ~used).all(1, keepdim=True) & enough


def _late_ties(routing: Routing, chosen: torch.Tensor, waiting: torch.Tensor) -> torch.Tensor:
    """The chosen experts that have a waiting twin with a lower id."""
    order = routing.bias.argsort(stable=True)
    order = order[routing.logits[:, order].argsort(stable=True)]  # twins now lie together, by id
    logits, bias = routing.logits.gather(1, order), routing.bias[order]
    new = (logits != logits.roll(1, 1)) | (bias != bias.roll(1, 1))
    family = new.cumsum(1)
    last_waiting = torch.where(waiting.gather(1, order), family, -1).cummax(1).values
    return chosen & torch.empty_like(chosen).scatter_(1, order, last_waiting == family)


def due_weights(args: Args, routing: Routing, ids: torch.Tensor, contract: RouterContract) -> Range:
    chosen, scale = routing.scores.gather(ids), args.get("scale", 1)
    return _scoring.weights(chosen, args["renormalize"], scale, contract.renormalize_eps)


def judge(args: Args, weights: torch.Tensor, ids: torch.Tensor, contract: RouterContract) -> None:
    for routing in routings(args, contract):
        rows = slice(routing.first_row, routing.first_row + len(routing.logits))
        _judge_rows(args, routing, weights[rows], ids[rows].long(), contract)


def _judge_rows(
    args: Args, routing: Routing, weights: torch.Tensor, ids: torch.Tensor, contract: RouterContract
) -> None:
    sound, experts = routing.sound, routing.logits.shape[1]
    safe = ids.clamp(0, experts - 1)
    times = torch.zeros_like(routing.logits, dtype=torch.int64)
    chosen = times.scatter_add_(1, safe, torch.ones_like(safe)) > 0
    used = chosen.view(len(ids), routing.groups, -1).any(2)
    waiting = ~chosen & used.repeat_interleave(experts // routing.groups, 1)
    rivals = routing.ranks.low.masked_fill(~waiting, -math.inf)
    ranks = routing.ranks.gather(safe)
    due = due_weights(args, routing, safe, contract)

    problems: dict[tuple[Kind, str], torch.Tensor] = {
        ("invalid", "gives an expert that does not exist"): ids != safe,
        ("invalid", "gives an expert twice"): times.gather(1, safe) > 1,
        ("invalid", "gives a weight that is NaN or infinite"): sound & ~weights.isfinite(),
        ("wrong", _BEATEN): sound & (ranks.high < rivals.amax(1, keepdim=True)),
    }
    if routing.groups > 1:
        better = ~chosen & (routing.ranks.low > ranks.high.amin(1, keepdim=True))
        barred = better.view(len(ids), routing.groups, -1).any(2)
        unexplained = sound & ~_groups_explain(routing, used, barred)
        problems["wrong", _WRONG_GROUPS] = unexplained.expand_as(ids)
    problems["wrong", _WRONG_WEIGHT] = sound & ((weights < due.low) | (weights > due.high))
    if contract.ties == "first":
        late = _late_ties(routing, chosen, waiting).gather(1, safe)
        problems["wrong", "breaks a tie against the lower id"] = sound & late
    if contract.order == "by_score":
        rising = ranks.low > ranks.high.cummin(1).values
        problems["wrong", "gives its experts out of order"] = sound & rising
    table = torch.stack(list(problems.values()))
    if not table.any():
        return

    problem, row, slot = first_index(table)
    (kind, cause), number = list(problems)[problem], routing.first_row + row
    message = f"row {number} gives expert {int(ids[row, slot])} in slot {slot}"
    if cause == _BEATEN:
        rival = int(rivals[row].argmax())
        message += (
            f", which ranks at most {float(ranks.high[row, slot]):.9g}, and leaves out expert "
            f"{rival}, which ranks at least {float(rivals[row, rival]):.9g}"
        )
    elif cause == _WRONG_GROUPS:
        best = group_ranks(routing).high[row].topk(routing.top_groups).indices.sort().values
        message = (
            f"row {number} chooses from groups {used[row].nonzero()[:, 0].tolist()}, but should "
            f"choose the best experts of {best.tolist()}"
        )
    elif "weight" in cause:
        message += (
            f" the weight {float(weights[row, slot]):.9g}, but it should be from "
            f"{float(due.low[row, slot]):.9g} to {float(due.high[row, slot]):.9g}"
        )
    else:
        message = f"row {number} {cause}: slot {slot} holds {int(ids[row, slot])}, of E={experts}"
    special = traits(routing.logits[row], float(routing.logits[row, safe[row]].min()))
    special |= set() if sound[row] else {"NaN"}
    at = {"E": [int(safe[row, slot]), int(rivals[row].argmax())], "k": [slot]}
    raise Failure(kind, cause, message, row=number, traits=special & {"ties", "-inf", "NaN"}, at=at)
