"""The description of `grouped_moe_gate`."""

from collections.abc import Iterator

import torch
from numpy.random import Generator

from kernelfuzz._core.callbacks import Callback
from kernelfuzz._core.case import Args
from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.operation import Shape
from kernelfuzz._inputs.choices import pick
from kernelfuzz._inputs.experts import experts
from kernelfuzz._ops.arguments import scalar, tensor
from kernelfuzz._ops.define import operation
from kernelfuzz._ops.routing import _routing
from kernelfuzz.oracles import grouped_moe_gate as oracle
from kernelfuzz.oracles._routing import judge

_EXPERTS = (
    (2, 4, 6, 8, 12, 16, 16, 24, 32),
    (64, 128, 256, 256, 512, 1024),
    (40, 60, 72, 96, 160, 192, 264, 288, 384, 896),
)
_GROUPS = (1, 2, 2, 3, 4, 4, 5, 6, 8, 8, 8, 16, 32)


def shapes(rng: Generator, shape: Shape, contract: oracle.GroupedContract) -> Shape:
    """Each size is one that the contract allows and that fits the others, if there is one."""

    def fitting(name: str, usual: tuple[int, ...], legal: set[int]) -> int:
        allowed = sorted(n for n in legal if contract.allows(name, n))
        if not allowed and not legal:
            raise SetupError("grouped_moe_gate needs at least 2 experts")
        return pick(rng, [n for n in usual if n in allowed] or allowed or [min(legal)])

    count = shape["E"]
    groups = fitting("groups", _GROUPS, {n for n in range(1, count // 2 + 1) if count % n == 0})
    kept = fitting("top_groups", (1, 2, 2, 3, 4, 4, groups // 2, groups), set(range(1, groups + 1)))
    k = fitting("k", _routing.TOP_K, set(range(1, kept * count // groups + 1)))
    return shape | {"k": k, "groups": groups, "top_groups": kept}


def fewer_experts(args: Args, index: torch.Tensor, keep: Callback) -> Iterator[Args]:
    """To fewer groups or smaller ones, or to the best experts of every group."""
    groups, before, count = args["groups"], args["logits"].shape[1], len(index)
    choices = [(index, n) for n in dict.fromkeys((count * groups // before, groups, 2, 1))]
    if count % groups == 0 and count < before and len(args["logits"]):
        ranks = (args["logits"][0].float().sigmoid() + args["bias"]).view(groups, -1)
        best = ranks.topk(count // groups).indices.sort().values
        starts = torch.arange(0, before, ranks.shape[1])[:, None]
        choices.append(((best + starts).flatten(), groups))
    for chosen, left in choices:
        if left and count % left == 0:
            kept = keep(args, chosen)
            for top in dict.fromkeys((min(args["top_groups"], left), max(left // 2, 1))):
                k = min(args["k"], top * count // left)
                yield {**kept, "groups": left, "top_groups": top, "k": k}


operation(
    "grouped_moe_gate",
    summary="sigmoid and bias, the best groups, then their k best experts",
    arguments={
        "logits": _routing.LOGITS,
        "bias": tensor("E", least=-1e30, most=1e30),
        "k": int,
        "groups": int,
        "top_groups": int,
        "renormalize": _routing.RENORMALIZE,
        "scale": scalar(float, _routing.SCALES, least=1e-6, most=1e6),
    },
    outputs=_routing.OUTPUTS,
    batch="T",
    contract=oracle.GroupedContract,
    legal=oracle.check,
    verdict=_routing.verdict(judge),
    inputs=[experts],
    shared_inputs=False,
    sizes={"T": _routing.TOKENS, "E": _EXPERTS},
    shapes=shapes,
    shrink={"E": fewer_experts},
    priorities=_routing.priorities,
    simpler=_routing.simpler,
)
