"""Each position of `ids` whose expert is present lies once in a block of that expert.

The rest of those blocks is padding, and no expert has a block more than it needs. The order of
blocks and of positions is free, and so is all that follows `total`.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from kernelfuzz._core.case import Args
from kernelfuzz._core.errors import Failure, Kind, SetupError
from kernelfuzz._core.verdict import Outputs
from kernelfuzz.oracles._experts import count_local, local_ids

MOST_EXPERTS = MOST_IN_A_BLOCK = 2**14


@dataclass(frozen=True)
class Rule:
    """A property, and the elements of a tensor that break it."""

    name: str
    values: torch.Tensor
    broken: torch.Tensor
    kind: Kind
    cause: str
    why: str  # it follows the name and value of an element
    positions: torch.Tensor | None = None  # of ids, that the elements are about


def check(args: Args) -> None:
    if not args["ids"].shape[1]:
        raise SetupError("k should be at least 1")
    if "expert_map" in args:
        count_local(args["expert_map"])


def _blocks_for(ids: torch.Tensor, block: int, bins: int) -> torch.Tensor:
    return (ids.bincount(minlength=bins) + block - 1) // block


def rules(args: Args, outputs: Outputs) -> Iterator[Rule]:
    """Each takes for granted that those before it hold."""
    block, experts, ids = args["block"], args["experts"], args["ids"].flatten()
    local, padding, total = local_ids(args).flatten(), len(ids), outputs["total"].long()

    # Absent experts are dropped, or have blocks marked -1: together, or each its own.
    needed = _blocks_for(local[local >= 0], block, experts)
    least = int(needed.sum()) * block
    most = least + int(_blocks_for(ids[local < 0] + 1, block, 0).sum()) * block
    due = f"a multiple of {block} from {least} to {most}" if least < most else least
    broken = (total < least) | (total > most) | (total % block != 0)
    yield Rule("total", total, broken, "wrong", "gives a wrong total", f"but should be {due}")

    room = min(len(outputs["order"]), len(outputs["block_experts"]) * block)
    why = f"but order and block_experts have room for {room}"
    yield Rule("total", total, total > room, "invalid", "returns too short a buffer", why)

    order = outputs["order"][: int(total)].long()
    named = outputs["block_experts"][: int(total) // block].long()
    broken, why = (named < -1) | (named >= experts), f"but should be from -1 to {experts - 1}"
    yield Rule("block_experts", named, broken, "invalid", "names no expert", why)

    broken, why = (order < 0) | (order > padding), f"but should be from 0 to T·k = {padding}"
    yield Rule("order", order, broken, "invalid", "lists neither a position nor padding", why)

    own = torch.cat([local, local.new_zeros(1)])[order]
    broken = (order < padding) & (own != named.repeat_interleave(block))
    cause, why = "puts a position in another expert's block", "which is not of its block's expert"
    yield Rule("order", order, broken, "wrong", cause, why, order)

    times = order.bincount(minlength=padding + 1)
    broken = (order < padding) & (times[order] > 1)
    yield Rule("order", order, broken, "wrong", "repeats a position", "which it repeats", order)

    # With every position in place, a spare block would have made the total too large, unless
    # it takes the room of absent experts.
    broken, why = (local >= 0) & (times[:-1] == 0), "but order lacks that position"
    every = torch.arange(padding, device=ids.device)
    yield Rule("ids.flatten()", ids, broken, "wrong", "loses a position", why, every)

    spare = named[named >= 0].bincount(minlength=experts) > needed
    broken, why = (named >= 0) & spare[named], "which has more blocks than it needs"
    yield Rule("block_experts", named, broken, "wrong", "gives an expert a spare block", why)


def first_broken(args: Args, outputs: Outputs) -> Rule | None:
    return next((rule for rule in rules(args, outputs) if rule.broken.any()), None)


def judge(args: Args, outputs: Outputs) -> None:
    if rule := first_broken(args, outputs):
        index, slots = int(rule.broken.nonzero()[0]), args["ids"].shape[1]
        message = f"{rule.name}[{index}] is {int(rule.values[index])}, {rule.why}"
        if rule.positions is None:
            raise Failure(rule.kind, rule.cause, message)
        token, slot = divmod(int(rule.positions[index]), slots)
        raise Failure(rule.kind, rule.cause, message, row=token, at={"T": [token], "k": [slot]})


def canonical(args: Args, outputs: Outputs) -> Outputs:
    """The live positions, in order, and the expert of each one's block."""
    local, order = local_ids(args).flatten(), outputs["order"][: int(outputs["total"])]
    order, places = order.sort()
    live = torch.isin(order, (local >= 0).nonzero().flatten())
    named = outputs["block_experts"]
    named = named[places[live] // args["block"] % max(len(named), 1)] if len(named) else named
    return {"order": order[live], "block_experts": named, "total": live.sum().int()[None]}
