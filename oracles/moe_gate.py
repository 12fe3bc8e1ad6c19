"""Softmax or sigmoid, then the k best experts: the routing rule with a single group."""

from collections.abc import Iterator

import torch

from kernelfuzz._core.case import Args
from kernelfuzz._core.verdict import Outputs, Range
from kernelfuzz.oracles import _routing


def judge(args: Args, outputs: Outputs, contract: _routing.RouterContract) -> Iterator[Range]:
    ids = outputs["ids"]
    _routing.judge(args, outputs["weights"], ids, contract)
    if "positions" in outputs:  # [t, j] is j·T + t, whichever experts were chosen
        due = torch.arange(ids.numel(), device=ids.device).view(ids.shape[::-1]).T
        yield Range("positions", due, cause="gives wrong token_expert_indices")
