"""Sequences that lie end to end, each with its state in a slot of a pool."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from kernelfuzz._core.case import Args
from kernelfuzz._core.contract import overlap, term
from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.verdict import Range
from kernelfuzz.oracles._steps import StepsContract

DTYPES = (torch.bfloat16, torch.float16)


@dataclass(frozen=True, kw_only=True)
class SequenceContract(StepsContract):
    null_slot: int | None = None  # 0 or True: padding has slot 0, which may then hold anything
    lengths: Sequence[int] = term((), overlap("lengths"))
    empty_sequences: bool = False

    def __post_init__(self) -> None:
        if self.null_slot not in (None, 0, True):
            raise SetupError(f"null_slot is {self.null_slot}, but only slot 0 can be that")
        if self.lengths and not any(length > 0 for length in self.lengths[:64]):
            raise SetupError("lengths needs a length above 0")

    @property
    def padding_slot(self) -> int:
        return -1 if self.null_slot is None or self.null_slot is False else 0

    def excludes(self, args: Args) -> str | None:
        slots, lengths = args["slots"], args["starts"].diff().unique().tolist()
        if self.padding_slot == 0 and (slots < 0).any():
            return "a slot is -1, but the contract pads with its null_slot"
        if self.padding_slot != 0 and (slots == 0).sum() > 1:
            return "several sequences have slot 0, and the contract has no null_slot"
        if not self.empty_sequences and 0 in (lengths or [0]):
            return "a sequence is empty, and the contract has no empty_sequences"
        if self.lengths and any(length and length not in self.lengths for length in lengths):
            return "the contract narrows the lengths of sequences"
        return None


def check_slots(slots: torch.Tensor) -> None:
    live = slots[slots > 0]  # slot 0 may stand for padding
    if len(torch.unique(live)) < len(live):
        raise SetupError("slots holds a slot twice")


def named_slots(states: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
    """[S], the mask of these."""
    named = torch.zeros(len(states), dtype=torch.bool, device=states.device)
    return named.index_fill_(0, slots[slots >= 0].long(), True)


def state_range(
    before: torch.Tensor,
    slots: torch.Tensor,
    after: torch.Tensor,
    radius: torch.Tensor | None,
    left_open: torch.Tensor,
) -> Range:
    """`slots` hold `after`, within `radius`. The others are as before, or else `left_open`."""
    due = before.double().index_copy(0, slots.long(), after.double())
    where = ~named_slots(before, left_open).view(-1, *[1] * (before.ndim - 1))
    if radius is None:
        return Range("states", due, where=where)
    radius = torch.zeros_like(due).index_copy(0, slots.long(), radius)
    return Range(
        "states", due - radius, due + radius, where=where & radius.isfinite(), expected=due
    )
