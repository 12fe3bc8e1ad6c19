"""The description of `paged_mqa_logits`."""

from collections.abc import Iterator

import torch
from numpy.random import Generator

from kernelfuzz._core import roles
from kernelfuzz._core.callbacks import Callback
from kernelfuzz._core.case import Args, bits
from kernelfuzz._core.operation import Shape
from kernelfuzz._inputs import pages
from kernelfuzz._inputs.choices import pick
from kernelfuzz._inputs.quantised import HEAD_SIZES, indexer_operands
from kernelfuzz._inputs.sizes import (
    FEW_ROWS,
    SOME_ROWS,
    TILE_WIDTHS,
    TINY_WIDTHS,
    WIDE_WIDTHS,
    any_up_to,
)
from kernelfuzz._ops.arguments import scalar, tensor
from kernelfuzz._ops.define import operation
from kernelfuzz._ops.indexing import _logits
from kernelfuzz.oracles import paged_mqa_logits as oracle
from kernelfuzz.oracles.formats import FP8


def shapes(rng: Generator, shape: Shape, contract: oracle.PagedContract) -> Shape:
    if chunk := shape["chunk"]:
        odd = pick(rng, (shape["P"], shape["P"], 3 * chunk))
        block = odd if odd <= 256 and contract.allows("P", odd) else shape["P"]
        shape |= {"chunk": None} if chunk % block and block % chunk else {"P": block}
    entries = -(-shape["max_len"] // shape["P"]) + pick(rng, (0, 0, 0, 1, 4))
    return shape | {"W": entries} | ({"preshuffled": None} if shape["P"] % 16 else {})


def paged_keys(
    rng: Generator, shape: Shape, dtype: torch.dtype, contract: oracle.PagedContract
) -> Args:
    batch, next_n, heads, size, block = (shape[axis] for axis in ("B", "n", "H", "D", "P"))
    lengths = pages.context_lengths(rng, batch, shape["max_len"], block)
    table, blocks = pages.block_table(rng, lengths, shape["W"], block, contract.wild_unused_ids)
    used = oracle.used_slots(table, lengths, blocks, block)
    made = indexer_operands(rng, batch * next_n, heads, size, used.flatten(), dtype)
    keys, scales = bits(made["kv"]).view(blocks, block, size), made["kv_scale"].view(blocks, block)
    return {
        "q": made["q"].view(batch, next_n, heads, size),
        "kv_cache": oracle.pack(keys, scales, bool(shape["preshuffled"])),
        "weights": made["weights"],
        "context_lens": lengths,
        "block_table": table,
    }


def unpacked(args: Args) -> dict[str, torch.Tensor]:
    codes, scales = oracle.unpack(args)
    return {"keys": codes.contiguous().view(args["q"].dtype), "scales": scales}


def smaller_head(args: Args, index: torch.Tensor, keep: Callback) -> Iterator[Args]:
    codes, scales = oracle.unpack(args)
    if len(index) % 16 == 0:
        cache = oracle.pack(codes[..., index], scales, args.get("preshuffled", False))
        yield {**keep(args, index), "kv_cache": cache}


operation(
    "paged_mqa_logits",
    summary="the indexer's logits over a paged cache",
    arguments={
        "q": tensor("B", "n", "H", "D", dtypes=FP8),
        # Its axes only add up to a block's bytes, so it makes no sense to stride them.
        "kv_cache": tensor(
            *("blocks", "P", 1, "D+4"),
            dtypes=[torch.uint8],
            layouts=("offset", "padded", "huge_stride", "fenced"),
            decode=unpacked,
        ),
        "weights": tensor("B*n", "H"),
        "context_lens": tensor("B", role=roles.Lengths("max_len")),
        "block_table": tensor(
            "B", "W", role=roles.BlockTable("blocks", lengths="context_lens", block="P")
        ),
        "max_len": scalar(int, least=1),
        "clean_logits": _logits.CLEAN,
        "preshuffled": scalar(bool, [True], keyword=True),
        "chunk": scalar(int, oracle.CHUNKS, keyword=True),
    },
    outputs={"out": tensor("B*n", "max_len")},
    batch="B",
    long_axis="max_len",
    contract=oracle.PagedContract,
    legal=oracle.check,
    verdict=oracle.ranges,
    inputs=[paged_keys],
    shared_inputs=False,
    sizes={
        "B": (FEW_ROWS, FEW_ROWS, SOME_ROWS, (32, 64, 65, 133, 257)),
        "n": [(1, 1, 2, 2, 3, 3, 4)],
        "P": [(1, 2, 4, 8, 16, 16, 32, 64, 64, 64, 128, 256)],
        "max_len": (TINY_WIDTHS, TILE_WIDTHS, any_up_to(2048), WIDE_WIDTHS),
        "blocks": None,
        "W": None,
        **HEAD_SIZES,
    },
    shapes=shapes,
    # The oracle takes each sequence by itself.
    cost=lambda s: s["B"] * (s["max_len"] * (s["n"] * s["H"] + 2 * s["D"]) // 8 + 2**13),
    shrink={"D": smaller_head, "P": None},
    simpler=_logits.one_head,
)
