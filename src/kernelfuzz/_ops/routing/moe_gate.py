"""The record of `moe_gate`."""

from collections.abc import Iterator

import torch
from hypothesis import strategies as st

from kernelfuzz._core.case import Args
from kernelfuzz._core.operation import Argument, Operation, Shape, along, dtypes, take
from kernelfuzz._inputs.corners import tall
from kernelfuzz._inputs.sizes import edges, option, size
from kernelfuzz._ops.routing import _routing
from kernelfuzz.oracles import moe_gate as oracle
from kernelfuzz.oracles._routing import SCORINGS, RouterContract
from kernelfuzz.oracles.filters import excludes

ARGUMENTS = (
    *(_routing.LOGITS, _routing.K, _routing.RENORMALIZE),
    Argument(name="scoring", types=(str,), keyword=True),
    Argument(name="bias", axes=("E",), types=(torch.float32,), keyword=True),
    Argument(name="scale", types=(float,), keyword=True),
    Argument(name="token_expert_indices", types=(bool,), keyword=True),
)
_EXPERTS = (
    (1, 2, 3, 4, 5, 6, *edges(8, 16)),
    (8, 16, 32, 64, 128, 256, 512, 1024),
    (60, 72, 96, 160, 192, 288, 320, 384, 448, 576, 896, 1000),
    (*edges(32, 64, 128, 256, 512), 1023),
)


@st.composite
def shapes(draw: st.DrawFn, contract: RouterContract) -> Shape:
    experts = draw(size(contract, "E", *_EXPERTS))
    nearly_all = [(max(experts - 1, 1), experts)] * (experts <= max(_routing.TOP_K))
    k = min(draw(size(contract, "k", _routing.TOP_K, _routing.TOP_K, *nearly_all)), experts)
    shape = {"T": draw(size(contract, "T", *_routing.TOKENS)), "E": experts, "k": k}
    options = {
        "scoring": st.sampled_from(("sigmoid", *SCORINGS)),
        "scale": st.sampled_from(_routing.SCALES),
        "token_expert_indices": st.just(True),
    }
    return {
        **shape,
        "dtype": draw(st.sampled_from(dtypes(OPERATION, contract))),
        "renormalize": draw(st.booleans()),
        "biased": draw(option(contract, "bias")),
        **{name: draw(values) for name, values in options.items() if draw(option(contract, name))},
    }


def cut_experts(args: Args, index: torch.Tensor) -> Iterator[Args]:
    cut, lost = take(ARGUMENTS, args, "E", index), args["logits"].shape[1] - len(index)
    for k in dict.fromkeys((args["k"], args["k"] - lost, len(index) // 2, 1)):
        if 1 <= k <= min(args["k"], len(index)):
            yield {**cut, "k": k}


def assertions(args: Args, contract: RouterContract) -> str:
    code = _routing.assertions(args, contract, oracle.scoring(args))
    if args.get("token_expert_indices"):
        code += "assert out[2].T.flatten().tolist() == list(range(ids.numel())), out[2]\n"
    return code


OPERATION: Operation = Operation(
    name="moe_gate",
    summary="softmax, then each token's k best experts",
    arguments=ARGUMENTS,
    contract=RouterContract,
    dtypes=_routing.DTYPES,
    shapes=shapes,
    recipes=_routing.recipes,
    corners=lambda contract: tall(shapes(contract), contract, "T"),
    work=_routing.work,
    check=oracle.check,
    excludes=excludes,
    judge=oracle.judge,
    canonical=_routing.canonical,
    separable=lambda args: not args.get("token_expert_indices"),
    cuts={"T": along(ARGUMENTS, "T"), "E": cut_experts},
    standouts=_routing.standouts,
    simpler=_routing.simpler,
    assertions=assertions,
    picture=lambda args, outputs, contract, fault: _routing.picture(
        args, outputs[0], oracle.scoring(args), fault
    ),
    leeway=_routing.LEEWAY,
    difference=_routing.difference,
)
