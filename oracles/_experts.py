"""What `moe_align` and `moe_experts` share: which local expert each choice of a router names."""

from dataclasses import dataclass

import torch

from kernelfuzz._core.case import Args, expect_input
from kernelfuzz._core.contract import Contract
from kernelfuzz._core.errors import SetupError


@dataclass(frozen=True, kw_only=True)
class RoutedContract(Contract):
    negative_ids: bool = False  # -1 in ids stands for no expert

    def excludes(self, args: Args) -> str | None:
        if not self.negative_ids and (args["ids"] < 0).any():
            return "ids holds -1, and the contract has no negative_ids"
        return None


def local_ids(args: Args) -> torch.Tensor:
    """[T, k] int64, with -1 where the expert is absent."""
    ids: torch.Tensor = args["ids"].long()
    expert_map: torch.Tensor | None = args.get("expert_map")
    return ids if expert_map is None else expert_map.long()[ids].masked_fill(ids < 0, -1)


def count_local(expert_map: torch.Tensor) -> int:
    """Refuses a map that does not number its local experts from 0, once each."""
    expect_input("expert_map", expert_map, expert_map >= -1, "should be a local id, or -1")
    local = expert_map[expert_map >= 0].sort().values.tolist()
    if not local or local != list(range(len(local))):
        raise SetupError("expert_map should number one or more local experts from 0, once each")
    return len(local)
