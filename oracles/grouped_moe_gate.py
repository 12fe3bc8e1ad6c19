"""Sigmoid scores, a correction bias, the best groups, and then the k best experts in those."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from kernelfuzz._core.case import Args
from kernelfuzz._core.errors import SetupError
from kernelfuzz.oracles import _routing


@dataclass(frozen=True, kw_only=True)
class GroupedContract(_routing.RouterContract):
    dtypes: Sequence[torch.dtype] = (torch.float32,)


def check(args: Args) -> None:
    _routing.check(args)
    experts, groups, kept = args["logits"].shape[1], args["groups"], args["top_groups"]
    if groups < 1 or experts % groups or experts < 2 * groups:
        raise SetupError(f"groups is {groups}, but should split E={experts} into 2 or more each")
    if not 1 <= kept <= groups:
        raise SetupError(f"top_groups is {kept}, but should be from 1 to groups={groups}")
    if args["k"] > (room := kept * experts // groups):
        raise SetupError(f"k is {args['k']}, but the groups that stay hold only {room} experts")
