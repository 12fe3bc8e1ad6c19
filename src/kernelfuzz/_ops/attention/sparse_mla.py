"""The description of `sparse_mla`."""

from collections.abc import Iterator

import torch
from numpy.random import Generator

from kernelfuzz._core import roles
from kernelfuzz._core.callbacks import Callback
from kernelfuzz._core.case import Args
from kernelfuzz._core.operation import Shape
from kernelfuzz._inputs.attention import batches, shapes
from kernelfuzz._inputs.attention.operands import operands, per_head
from kernelfuzz._inputs.choices import pick
from kernelfuzz._inputs.shapes import EFFORT, ROWS_BEFORE
from kernelfuzz._inputs.sizes import FEW_ROWS, SOME_ROWS, TINY_WIDTHS, any_up_to, edges
from kernelfuzz._ops.arguments import scalar, tensor
from kernelfuzz._ops.attention import _attention
from kernelfuzz._ops.define import operation
from kernelfuzz.oracles import sparse_mla as oracle
from kernelfuzz.oracles._attention_terms import DTYPES, LATENT, LATENT_KEY

# A long chunk of prefill, in place of the 65,537 rows of other operations.
_TALL = {"T": 4097, "H": 1, "k": 3}


def cost(shape: Shape) -> int:
    rows = shape.get("N", shape["k"])  # it is drawn last
    cached = (shape["T"] * shape["k"] + rows) * shape["D"] // 2
    return shapes.cost(shape["T"] * shape["H"], shape["k"], shape["D"], cached)


def fitted(
    rng: Generator, shape: Shape, contract: oracle.SparseContract, turn: int | None
) -> Shape:
    shapes.fit_options(rng, shape)
    if ROWS_BEFORE in shape or shapes.has_high_ids(turn):
        shapes.thin(rng, shape, contract, ("T", "H", "k"))
        return shape | {"N": contract.nearest("N", 70_000), EFFORT: 0, batches.ONLY_CASE: True}
    if shape["T"] > _TALL["T"]:
        shape |= {axis: contract.nearest(axis, n) for axis, n in _TALL.items()}
    else:
        shapes.thin(rng, shape, contract, ("T", "H", "k"), cost)
    k = shape["k"]
    # Few rows can lie 2³¹ elements apart, and many have ids beyond 16 bits.
    keys = pick(rng, (max(k // 2, 1), k, k + 2, k + 2, 2 * k + 1, 3 * k + 5, 50, 64, 300))
    keys = pick(rng, (4100, 33_000, 66_000, 131_072)) if rng.random() < 1 / 12 else keys
    return shape | shapes.programs(shape) | {"N": contract.nearest("N", keys)}


def chosen_keys(
    rng: Generator, shape: Shape, contract: oracle.SparseContract, device: torch.device
) -> Args:
    batch, ids = batches.sparse(rng, shape, contract)
    q, kv, _ = operands(rng, shape, contract, batch, device, shape["D"])
    return {"q": q, "kv": kv[:, 0], **ids, **per_head(rng, shape, batch)}


def fewer_keys(args: Args, index: torch.Tensor, keep: Callback) -> Iterator[Args]:
    """An id whose key is dropped is skipped."""
    kept = keep(args, index)
    yield {**kept, "ids": kept["ids"].masked_fill(~torch.isin(args["ids"], index), -1)}


operation(
    "sparse_mla",
    summary="multi-head latent attention over the keys that each token's ids name",
    arguments={
        "q": tensor("T", "H", "D", dtypes=DTYPES),
        "kv": tensor("N", "D", dtypes="q", cache=True),
        "ids": tensor("T", "k", role=roles.Index("N", skip=-1)),
        "scale": scalar(float, _attention.SCALES),
        "sinks": _attention.SINKS,
        "return_lse": _attention.RETURN_LSE,
    },
    outputs=_attention.outputs("T", "H", width=LATENT),
    batch="T",
    long_axis="N",
    contract=oracle.SparseContract,
    legal=oracle.check,
    verdict=_attention.verdict(oracle.ranges, oracle.as_paged, by_id=True),
    inputs=[chosen_keys],
    shared_inputs=False,
    sizes={
        "T": (*[FEW_ROWS] * 5, (*SOME_ROWS, 64, 65, 133, 257, 1025)),
        "H": shapes.LATENT_HEADS,
        "D": [(LATENT_KEY, LATENT_KEY, LATENT)],
        "k": (
            *[TINY_WIDTHS] * 2,
            *[(*edges(64, 128, 256), 96, 100, 192)] * 2,
            (512, 640, 1024, 2048, 2048, 2049, 2176, 4096),
            any_up_to(2048),
        ),
        "N": None,
    },
    shapes=fitted,
    cost=cost,
    shrink={"N": fewer_keys, "D": None},
)
