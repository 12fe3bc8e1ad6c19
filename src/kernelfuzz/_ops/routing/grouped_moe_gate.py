"""The record of `grouped_moe_gate`."""

from collections.abc import Iterator

import torch
from hypothesis import strategies as st

from kernelfuzz._core.case import Args
from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.operation import Argument, Operation, Shape, along, dtypes, take
from kernelfuzz._inputs.corners import tall
from kernelfuzz._inputs.sizes import size
from kernelfuzz._ops.routing import _routing
from kernelfuzz.oracles import grouped_moe_gate as oracle
from kernelfuzz.oracles._routing import RouterContract
from kernelfuzz.oracles.filters import excludes

ARGUMENTS = (
    _routing.LOGITS,
    Argument(name="bias", axes=("E",), types=(torch.float32,)),
    _routing.K,
    Argument(name="groups", types=(int,)),
    Argument(name="top_groups", types=(int,)),
    _routing.RENORMALIZE,
    Argument(name="scale", types=(float,)),
)
_EXPERTS = (
    (2, 4, 6, 8, 12, 16, 16, 24, 32),
    (64, 128, 256, 256, 512, 1024),
    (40, 60, 72, 96, 160, 192, 264, 288, 384, 896),
)
_GROUPS = (1, 2, 2, 3, 4, 4, 5, 6, 8, 8, 8, 16, 32)


@st.composite
def shapes(draw: st.DrawFn, contract: RouterContract) -> Shape:
    """Each size is one that the contract allows and that fits the others, if there is one."""

    def fitting(name: str, usual: tuple[int, ...], legal: set[int]) -> int:
        allowed = sorted(n for n in legal if contract.allows(name, n))
        if not allowed and not legal:
            raise SetupError("grouped_moe_gate needs at least 2 experts")
        return draw(st.sampled_from([n for n in usual if n in allowed] or allowed or [min(legal)]))

    experts = draw(size(contract, "E", *_EXPERTS))
    groups = fitting("groups", _GROUPS, {n for n in range(1, experts // 2 + 1) if experts % n == 0})
    kept = fitting("top_groups", (1, 2, 2, 3, 4, 4, groups // 2, groups), set(range(1, groups + 1)))
    return {
        "T": draw(size(contract, "T", *_routing.TOKENS)),
        "E": experts,
        "k": fitting("k", _routing.TOP_K, set(range(1, kept * experts // groups + 1))),
        "groups": groups,
        "top_groups": kept,
        "dtype": draw(st.sampled_from(dtypes(OPERATION, contract))),
        "renormalize": draw(st.booleans()),
        "scale": draw(st.sampled_from(_routing.SCALES)),
        "biased": True,
    }


def cut_experts(args: Args, index: torch.Tensor) -> Iterator[Args]:
    """To fewer groups or smaller ones, or to the best experts of every group."""
    groups, experts, count = args["groups"], args["logits"].shape[1], len(index)
    choices = [(index, n) for n in dict.fromkeys((count * groups // experts, groups, 2, 1))]
    if count % groups == 0 and count < experts and len(args["logits"]):
        ranks = (args["logits"][0].float().sigmoid() + args["bias"]).view(groups, -1)
        best = ranks.topk(count // groups).indices.sort().values
        choices.append(
            ((best + torch.arange(0, experts, ranks.shape[1])[:, None]).flatten(), groups)
        )
    for kept_experts, left in choices:
        if left and count % left == 0:
            cut = take(ARGUMENTS, args, "E", kept_experts)
            for top in dict.fromkeys((min(args["top_groups"], left), max(left // 2, 1))):
                k = min(args["k"], top * count // left)
                yield {**cut, "groups": left, "top_groups": top, "k": k}


OPERATION: Operation = Operation(
    name="grouped_moe_gate",
    summary="sigmoid and bias, the best groups, then their k best experts",
    arguments=ARGUMENTS,
    contract=RouterContract,
    shapes=shapes,
    recipes=_routing.recipes,
    corners=lambda contract: tall(shapes(contract), contract, "T"),
    work=_routing.work,
    check=oracle.check,
    excludes=excludes,
    judge=oracle.judge,
    canonical=_routing.canonical,
    cuts={"T": along(ARGUMENTS, "T"), "E": cut_experts},
    standouts=_routing.standouts,
    simpler=_routing.simpler,
    assertions=lambda args, contract: _routing.assertions(args, contract, "sigmoid"),
    picture=lambda args, outputs, contract, fault: _routing.picture(
        args, outputs[0], "sigmoid", fault
    ),
    leeway=_routing.LEEWAY,
    difference=_routing.difference,
)
