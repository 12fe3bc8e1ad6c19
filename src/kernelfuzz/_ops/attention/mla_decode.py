"""The description of `mla_decode`."""

import numpy as np
import torch
from numpy.random import Generator

from kernelfuzz._core.case import Args
from kernelfuzz._core.operation import Shape
from kernelfuzz._inputs.attention import batches, shapes
from kernelfuzz._inputs.attention.operands import operands
from kernelfuzz._ops.arguments import scalar, tensor
from kernelfuzz._ops.attention import _attention, _shrinking
from kernelfuzz._ops.define import operation
from kernelfuzz.oracles import mla_decode as oracle
from kernelfuzz.oracles._attention_terms import DTYPES, LATENT, LATENT_KEY


def cost(shape: Shape) -> int:
    return shapes.paged_cost(shape, LATENT_KEY, LATENT_KEY)


def fitted(rng: Generator, shape: Shape, contract: oracle.MlaContract, turn: int | None) -> Shape:
    shapes.draw_context(rng, shape, contract, turn, ("n", "H"), cost)
    shapes.fit_pages(rng, shape, contract, [shape["n"]] * shape["B"])
    return shape | shapes.programs(shape) | {"n": min(shape["n"], shape["W"] * shape["P"])}


def requests(
    rng: Generator, shape: Shape, contract: oracle.MlaContract, device: torch.device
) -> Args:
    batch, context = batches.paged(rng, shape, contract, np.full(shape["B"], shape["n"]))
    q, cache, _ = operands(rng, shape, contract, batch, device, LATENT_KEY)
    return {
        "q": torch.unflatten(q, 0, (shape["B"], shape["n"])),
        "cache": cache.view(-1, shape["P"], LATENT_KEY),
        **context,
    }


operation(
    "mla_decode",
    summary="multi-head latent attention over a paged cache, for a few queries of each request",
    arguments={
        "q": tensor("B", "n", "H", LATENT_KEY, dtypes=DTYPES),
        "cache": tensor("blocks", "P", LATENT_KEY, dtypes="q", cache=True),
        **_attention.CONTEXT,
        "scale": scalar(float, _attention.SCALES),
        **_attention.MASK,
        "splits": _attention.SPLIT_HINT,
        "return_lse": _attention.RETURN_LSE,
    },
    outputs=_attention.outputs("B", "n", "H", width=LATENT),
    batch="B",
    long_axis="blocks",
    contract=oracle.MlaContract,
    legal=oracle.check,
    verdict=_attention.verdict(oracle.ranges, oracle.as_paged),
    inputs=[requests],
    shared_inputs=False,
    sizes={
        "B": shapes.REQUESTS,
        "n": [(1, 1, 1, 1, 2, 2, 2, 3, 3, 4, 5, 8)],
        "H": shapes.LATENT_HEADS,
        "P": shapes.BLOCKS,
        "blocks": None,
        "W": None,
    },
    shapes=fitted,
    cost=cost,
    shrink={
        "n": _shrinking.fewer_queries,
        "P": _shrinking.smaller_blocks,
        "blocks": _shrinking.fewer_blocks,
    },
    simpler=_shrinking.simpler,
)
