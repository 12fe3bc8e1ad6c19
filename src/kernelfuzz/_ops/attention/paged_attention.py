"""The description of `paged_attention`."""

import numpy as np
import torch
from numpy.random import Generator

from kernelfuzz._core import roles
from kernelfuzz._core.case import Args
from kernelfuzz._core.operation import Shape
from kernelfuzz._inputs.attention import batches, shapes
from kernelfuzz._inputs.attention.operands import operands, per_head
from kernelfuzz._inputs.choices import pick
from kernelfuzz._ops.arguments import scalar, tensor
from kernelfuzz._ops.attention import _attention, _shrinking
from kernelfuzz._ops.define import operation
from kernelfuzz.oracles import paged_attention as oracle
from kernelfuzz.oracles._attention_terms import DTYPES, FP8_CACHE

_CACHE_AXES = ("blocks", "P", "G", "D")
# fp32 holds each of these, as it does a model's.
_CACHE_SCALES = (1.0, 0.5, 2.0, 3.0, 0.375, float(np.float32(0.013)), float(np.float32(0.21)))


def _allowed_counts(
    rng: Generator, counts: np.ndarray, contract: oracle.PagedAttentionContract
) -> list[int]:
    if allowed := contract.query_lens:
        counts = np.array([n if n in allowed else pick(rng, allowed[:8]) for n in counts.tolist()])
    if len(counts) and (tokens := contract.nearest("T", int(counts.sum()))) != counts.sum():
        counts = np.diff([0, *counts.cumsum().clip(max=tokens)[:-1], tokens])
    return [int(count) for count in counts]


def cost(shape: Shape) -> int:
    return shapes.paged_cost(shape, shape["D"], 2 * shape["G"] * shape["D"])


def fitted(
    rng: Generator, shape: Shape, contract: oracle.PagedAttentionContract, turn: int | None
) -> Shape:
    if not shape["B"] and not contract.allows("T", 0):
        shape["B"] = contract.nearest("B", 1)
    shape[shapes.RATIO] = shapes.either(rng, shapes.RATIOS)
    shape["n"] = shapes.either(rng, shapes.CHUNKS)
    shapes.draw_context(rng, shape, contract, turn, ("n", shapes.RATIO, "G", "D"), cost)
    shapes.fit_heads(shape, contract)
    counts = _allowed_counts(rng, shapes.query_counts(rng, shape["B"], shape["n"]), contract)
    shapes.fit_pages(rng, shape, contract, counts)
    shapes.fit_options(rng, shape)
    fp8 = shape["k_scale"] is not None
    shape |= {"n": max(counts, default=0), "T": sum(shape[batches.QUERIES])}
    return shape | {
        **shapes.programs(shape),
        "scale": shape["D"] ** -0.5 if rng.random() < 1 / 2 else shape["scale"],
        "k_cache.dtype": FP8_CACHE if fp8 else shape["q.dtype"],
        "k_scale": shape["k_scale"] if fp8 else None,
        "v_scale": pick(rng, _CACHE_SCALES) if fp8 else None,
    }


def requests(
    rng: Generator, shape: Shape, contract: oracle.PagedAttentionContract, device: torch.device
) -> Args:
    # In another order each time, for a kernel that keeps its plan while the shapes stay the same.
    counts = rng.permutation(np.array(shape[batches.QUERIES], int))
    batch, context = batches.paged(rng, shape, contract, counts)
    q, k, v = operands(rng, shape, contract, batch, device)
    return {
        "q": q,
        "k_cache": torch.unflatten(k, 0, (-1, shape["P"])),
        "v_cache": torch.unflatten(v, 0, (-1, shape["P"])),
        "query_starts": np.cumsum([0, *counts]),
        **context,
        **per_head(rng, shape, batch),
    }


operation(
    "paged_attention",
    summary="attention over a paged KV cache, for prefill and decode in one batch",
    arguments={
        "q": tensor("T", "H", "D", dtypes=DTYPES),
        "k_cache": tensor(
            *_CACHE_AXES, dtypes=(*DTYPES, FP8_CACHE), own_dtype=True, buffer="kv", cache=True
        ),
        "v_cache": tensor(*_CACHE_AXES, dtypes="k_cache", buffer="kv", cache=True),
        "query_starts": tensor("B+1", role=roles.Offsets("T")),
        **_attention.CONTEXT,
        "scale": scalar(float, _attention.SCALES),
        **_attention.MASK,
        "softcap": scalar(float, (1.0, 2.5, 5.0, 20.0, 30.0, 50.0), keyword=True),
        "alibi": tensor("H", keyword=True, least=0, most=1),
        "sinks": _attention.SINKS,
        "k_scale": scalar(float, _CACHE_SCALES, keyword=True),
        "v_scale": scalar(float, _CACHE_SCALES, keyword=True),
        "splits": _attention.SPLIT_HINT,
        "return_lse": _attention.RETURN_LSE,
    },
    outputs=_attention.outputs("T", "H", width="D"),
    batch="B",
    long_axis="blocks",
    contract=oracle.PagedAttentionContract,
    legal=oracle.check,
    verdict=_attention.verdict(oracle.ranges, oracle.as_paged),
    inputs=[requests],
    shared_inputs=False,
    sizes={
        "B": shapes.REQUESTS,
        "G": shapes.KV_HEADS,
        "D": shapes.HEAD_SIZES,
        "P": shapes.BLOCKS,
        **dict.fromkeys(("T", "H", "blocks", "W")),
    },
    shapes=fitted,
    cost=cost,
    shrink={
        "T": _shrinking.fewer_queries,
        "H": _shrinking.fewer_heads,
        "G": _shrinking.fewer_kv_heads,
        "P": _shrinking.smaller_blocks,
        "blocks": _shrinking.fewer_blocks,
    },
    simpler=_shrinking.simpler,
)
