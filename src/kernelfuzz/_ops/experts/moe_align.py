"""The description of `moe_align`."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.random import Generator

from kernelfuzz._core import roles
from kernelfuzz._core.case import Args
from kernelfuzz._core.layout import NEAR_KINDS
from kernelfuzz._core.operation import Shape
from kernelfuzz._core.picture import Picture, error_map
from kernelfuzz._core.values import literal
from kernelfuzz._core.verdict import Outputs, Verdict
from kernelfuzz._inputs import routes
from kernelfuzz._inputs.choices import pick
from kernelfuzz._inputs.shapes import PROGRAMS
from kernelfuzz._inputs.sizes import FEW_ROWS, MANY_ROWS, SOME_ROWS, edges
from kernelfuzz._ops.arguments import scalar, tensor
from kernelfuzz._ops.define import operation
from kernelfuzz.oracles import moe_align as oracle
from kernelfuzz.oracles._experts import RoutedContract, local_ids

_INT32 = [torch.int32]
_ASSERTIONS = """\
local = torch.tensor({local}, dtype=torch.int64)  # of each position; -1 if its expert is absent
order, block_experts, total = (part.cpu().long() for part in out)
total, padding = int(total), len(local)
assert total % block == 0 and 0 <= total <= min(len(order), len(block_experts) * block)
order, named = order[:total], block_experts[: total // block].repeat_interleave(block)
assert ((0 <= order) & (order <= padding)).all(), "neither a position nor padding"
listed = order[order < padding]
assert (local[listed] == named[order < padding]).all(), "a position is in another expert's block"
times = listed.bincount(minlength=padding)
assert (times <= 1).all() and (times[local >= 0] == 1).all(), "a position is repeated or lost"
for expert in named.unique().tolist():
    groups = (ids.cpu().flatten() if expert == -1 else local)[local == expert]
    needed = ((groups.unique(return_counts=True)[1] + block - 1) // block).sum()
    assert (named == expert).sum() <= needed * block, f"expert {{expert}} has a spare block"
"""


# By turn, sizes that the interpreter would seldom take by chance. They come late, since a kernel
# that counts one position at a time is slow on them.
_SCHEDULED = {
    40: {"experts": 257, "T": 129, "k": 2},
    60: {"experts": 2, "T": 1025, "k": 2},
    80: {"experts": 1025, "T": 129, "k": 8},
}


def shapes(rng: Generator, shape: Shape, contract: RoutedContract, turn: int | None) -> Shape:
    if turn is not None and (sizes := _SCHEDULED.get(turn % 100)):
        return (
            shape | {axis: contract.nearest(axis, n) for axis, n in sizes.items()} | {PROGRAMS: 0}
        )
    if rng.random() < 1 / 4:  # libraries size their buffers and pick their kernels by this
        tokens = shape["experts"] // shape["k"] + pick(rng, (-1, 0, 0, 1))
        shape["T"] = contract.nearest("T", max(tokens, 1))
    elif "T" not in contract.sizes:
        shape["T"] = max(shape["T"], 1)
    return shape | {PROGRAMS: (shape["T"] * shape["k"] + shape["experts"]) // 8}


def routed(rng: Generator, shape: Shape, contract: RoutedContract) -> Args:
    tokens, slots, experts, block = (shape[name] for name in ("T", "k", "experts", "block"))
    if slots > experts or rng.random() < 1 / 3:  # a token may then name an expert twice
        ids = routes.choices(rng, tokens * slots, 1, experts, block).reshape(tokens, slots)
    else:
        ids = routes.choices(rng, tokens, slots, experts, block)
    args: dict[str, np.ndarray] = {
        "ids": routes.with_gaps(rng, ids) if contract.negative_ids else ids
    }
    if shape["expert_map"]:
        local = max(experts // pick(rng, (1, 2, 2, 4, 8)), 1)
        args["expert_map"] = routes.expert_map(rng, experts, local)
    return args


def simpler(args: Args) -> Iterator[Args]:
    """Without the experts that no token chooses, and with lower ids."""
    ids = args["ids"]
    if len(used := ids[ids >= 0].unique()):
        renamed = torch.searchsorted(used, ids.contiguous()).int().where(ids >= 0, -1)
        fewer = {**args, "ids": renamed, "experts": len(used)}
        if "expert_map" in args:
            present = args["expert_map"][used.long()] >= 0
            fewer["expert_map"] = (present.cumsum(0) - 1).int().where(present, -1)
        yield from (fewer, {**args, "ids": renamed})


def picture(args: Args, outputs: Outputs) -> Picture | None:
    """`order` has a row for each block."""
    if (rule := oracle.first_broken(args, outputs)) is None:
        return None
    width = args["block"] if rule.name == "order" else len(rule.values)
    values, broken = (part.view(-1, width) for part in (rule.values.double(), rule.broken))
    unknown, everywhere = values.masked_fill(broken, torch.nan), torch.ones_like(broken)
    return error_map(values, unknown, torch.zeros_like(values), everywhere, broken, rule.name)


operation(
    "moe_align",
    summary="groups a router's choices by expert, and pads each group to whole blocks",
    arguments={
        "ids": tensor("T", "k", role=roles.Index("experts", skip=-1), layouts=NEAR_KINDS),
        "block": scalar(int, least=1, most=oracle.MOST_IN_A_BLOCK),
        "experts": scalar(int, least=1, most=oracle.MOST_EXPERTS),
        "expert_map": tensor("experts", dtypes=_INT32, keyword=True),
    },
    outputs={
        "order": tensor("places", dtypes=_INT32),
        "block_experts": tensor("blocks", dtypes=_INT32),
        "total": tensor(1, dtypes=_INT32),
    },
    contract=RoutedContract,
    legal=oracle.check,
    verdict=Verdict(
        oracle.judge,
        canonical=oracle.canonical,
        script=lambda args: _ASSERTIONS.format(local=literal(local_ids(args).flatten())),
        picture=picture,
        leeway="the order of blocks and of the positions in them",
    ),
    inputs=[routed],
    shared_inputs=False,
    sizes={
        "T": (FEW_ROWS, SOME_ROWS, SOME_ROWS, MANY_ROWS, (*MANY_ROWS, *[8192, 16385, 65537] * 3)),
        "k": ((1, 2), (2, 4, 8), (3, 5, 6, 7, 8, 9, 10, 16)),
        "block": (4, 8, 16, 32, 64, 128, 256),
        "experts": (
            *((1, 2, 3, 4, 6, 8, 16), (*edges(32, 64), 8, 60)),
            (*edges(128, 256), 160, 288, 384, 512, 513, 1023, 1024, 1025),
        ),
    },
    shapes=shapes,
    cost=lambda shape: 4 * shape["T"] * shape["k"] + shape["experts"] * shape["block"] // 4,
    shrink={"experts": None},
    simpler=simpler,
)
