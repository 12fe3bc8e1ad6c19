"""The description of `moe_gate`."""

from collections.abc import Iterator

import torch
from numpy.random import Generator

from kernelfuzz._core.callbacks import Callback
from kernelfuzz._core.case import Args
from kernelfuzz._core.operation import Shape
from kernelfuzz._inputs.experts import experts
from kernelfuzz._inputs.sizes import edges, size
from kernelfuzz._ops.arguments import scalar, tensor
from kernelfuzz._ops.define import operation
from kernelfuzz._ops.routing import _routing
from kernelfuzz.oracles import moe_gate as oracle
from kernelfuzz.oracles._routing import SCORINGS, RouterContract, check
from kernelfuzz.oracles.formats import INDICES

_EXPERTS = (
    (1, 2, 3, 4, 5, 6, *edges(8, 16)),
    (8, 16, 32, 64, 128, 256, 512, 1024),
    (60, 72, 96, 160, 192, 288, 320, 384, 448, 576, 896, 1000),
    (*edges(32, 64, 128, 256, 512), 1023),
)


def shapes(rng: Generator, shape: Shape, contract: RouterContract) -> Shape:
    count = shape["E"]
    nearly_all = [(max(count - 1, 1), count)] * (count <= max(_routing.TOP_K))
    k = size(rng, contract, "k", _routing.TOP_K, _routing.TOP_K, *nearly_all)
    return shape | {"k": min(k, count)}


def fewer_experts(args: Args, index: torch.Tensor, keep: Callback) -> Iterator[Args]:
    kept, lost = keep(args, index), args["logits"].shape[1] - len(index)
    for k in dict.fromkeys((args["k"], args["k"] - lost, len(index) // 2, 1)):
        if 1 <= k <= min(args["k"], len(index)):
            yield {**kept, "k": k}


operation(
    "moe_gate",
    summary="softmax, then each token's k best experts",
    arguments={
        "logits": _routing.LOGITS,
        "k": int,
        "renormalize": _routing.RENORMALIZE,
        "scoring": scalar(str, ("sigmoid", *SCORINGS), keyword=True),
        "bias": tensor("E", least=-1e30, most=1e30, keyword=True),
        "scale": scalar(float, _routing.SCALES, least=1e-6, most=1e6, keyword=True),
        "token_expert_indices": scalar(bool, [True], keyword=True),
    },
    outputs={
        **_routing.OUTPUTS,
        "positions": tensor("T", "k", dtypes=INDICES, when="token_expert_indices"),
    },
    batch="T",
    contract=RouterContract,
    legal=check,
    verdict=_routing.verdict(oracle.judge),
    inputs=[experts],
    shared_inputs=False,
    sizes={"T": _routing.TOKENS, "E": _EXPERTS},
    shapes=shapes,
    shrink={"E": fewer_experts},
    priorities=_routing.priorities,
    simpler=_routing.simpler,
)
