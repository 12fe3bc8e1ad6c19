"""The record of `paged_mqa_logits`."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from hypothesis import strategies as st

from kernelfuzz._core.case import Args
from kernelfuzz._core.operation import Argument, Operation, Shape, along, dtypes, take
from kernelfuzz._inputs.corners import vast
from kernelfuzz._inputs.quantised import HEAD_SIZES, OPERANDS, Operands
from kernelfuzz._inputs.rows import SEEDS, assignment, pick
from kernelfuzz._inputs.sizes import (
    FEW_ROWS,
    SOME_ROWS,
    TILE_WIDTHS,
    TINY_WIDTHS,
    WIDE_WIDTHS,
    any_up_to,
    option,
    size,
)
from kernelfuzz._inputs.windows import whole_tiles
from kernelfuzz._ops.indexing import mqa_logits
from kernelfuzz.oracles import paged_mqa_logits as oracle
from kernelfuzz.oracles.formats import FP8

ARGUMENTS = (
    Argument(name="q", axes=("B", "n", "H", "D"), types=FP8, vast=True),
    # Its axes only add up to a block's bytes, so it makes no sense to stride them.
    Argument(
        name="kv_cache",
        axes=("blocks", "P", "1", "D+4"),
        types=(torch.uint8,),
        layouts=("offset", "padded", "far", "fenced"),
    ),
    Argument(name="weights", axes=("B·n", "H"), types=(torch.float32,)),
    Argument(name="context_lens", axes=("B",), types=(torch.int32,)),
    Argument(name="block_table", axes=("B", "W"), types=(torch.int32,)),
    Argument(name="max_len", types=(int,)),
    mqa_logits.CLEAN,
    Argument(name="preshuffled", types=(bool,), keyword=True),
    Argument(name="chunk", types=(int,), keyword=True),
)
_BLOCK_SIZES = (1, 2, 4, 8, 16, 16, 32, 64, 64, 64, 128, 256)
_CONTEXTS = ("any", "any", "full", "full", "a block ±1", "tiles", "tiles", "1", "0")
# Warm-up and graph capture run whole batches of dummy requests.
_DUMMY_BATCHES = (["0"], ["0"], ["1"], ["0", "1"])
_TABLES = ("in order", "nearly in order", "shuffled", "shared", "shared prefix", "high ids")
_MOST_TOKENS = 2**17  # in a cache; sequences that need more share blocks


@dataclass(frozen=True)
class Recipe:
    shape: Shape
    operands: Operands
    contexts: list[str]
    table: str
    wild: bool  # unused entries of the table are no block's id
    seed: int

    def _lengths(self, rng: np.random.Generator) -> torch.Tensor:
        block, max_len = self.shape["P"], self.shape["max_len"]
        lengths = []
        for rule in assignment(len(self.contexts), self.shape["B"], self.seed).tolist():
            edge = block * pick(rng, (1, 2, max_len // block)) + pick(rng, (-1, 0, 1))
            any_length = int(max_len ** (rng.random() ** 0.3))
            choices = {"any": any_length, "full": max_len, "a block ±1": edge, "1": 1, "0": 0}
            choices["tiles"] = whole_tiles(rng, max_len)
            lengths.append(min(max(choices[self.contexts[rule]], 0), max_len))
        return torch.tensor(lengths, dtype=torch.int32)

    def _table(self, rng: np.random.Generator, lengths: torch.Tensor) -> tuple[torch.Tensor, int]:
        """With the number of blocks. One of them is in no sequence."""
        block = self.shape["P"]
        entries = -(-self.shape["max_len"] // block) + self.shape["spare entries"]
        live = np.arange(entries) * block < lengths.numpy()[:, None]
        needed, most = int(live.sum()), _MOST_TOKENS // block
        distinct = max(min(needed // 2 if self.table == "shared" else needed, most), 1)
        lowest = min(pick(rng, (2**8, 2**15, 2**16)), most) if self.table == "high ids" else 0
        ids = lowest + (np.arange if "in order" in self.table else rng.permutation)(distinct + 1)
        if self.table == "nearly in order":
            moved = np.flatnonzero(rng.random(distinct) < pick(rng, (3 / distinct, 0.3)))
            ids[moved] = ids[np.roll(moved, 1)]
        table = np.full(live.shape, pick(rng, (-1, 2**31 - 1)) if self.wild else ids[-1])
        table[live] = ids[np.arange(needed) % distinct]
        if self.table == "shared prefix" and live.any():
            longest = live.sum(1).argmax()
            prefix = np.arange(entries) <= live[longest].sum() // pick(rng, (2, 8, entries + 1))
            table = np.where(live & prefix & live[longest], table[longest], table)
        return torch.from_numpy(table).int(), lowest + distinct + 1

    def expand(self, device: torch.device) -> Args:
        shape, operands, rng = self.shape, self.operands, np.random.default_rng(self.seed)
        batch, next_n, heads, head_size, block = (shape[axis] for axis in ("B", "n", "H", "D", "P"))
        lengths = self._lengths(rng)
        table, blocks = self._table(rng, lengths)
        used = oracle.used_slots(table, lengths, blocks, block)
        keys, scales = operands.keys(used.flatten(), head_size, shape["dtype"])
        q = operands.queries(batch * next_n, heads, head_size, shape["dtype"])
        args = {
            "q": q.view(batch, next_n, heads, head_size).view(shape["dtype"]),
            "kv_cache": oracle.pack(
                keys.view(blocks, block, head_size),
                scales.view(blocks, block),
                "preshuffled" in shape,
            ),
            "weights": operands.head_weights(batch * next_n, heads),
            "context_lens": lengths,
            "block_table": table,
        }
        scalars = {a.name: shape[a.name] for a in ARGUMENTS if not a.axes and a.name in shape}
        return {name: tensor.to(device) for name, tensor in args.items()} | scalars

    def families(self) -> Iterator[str]:
        yield from (*self.operands.families(), f"table: {self.table}")
        yield from (f"context: {rule}" for rule in self.contexts[: self.shape["B"]])


@st.composite
def shapes(draw: st.DrawFn, contract: oracle.PagedContract) -> Shape:
    shape: dict[str, Any] = {
        "B": draw(size(contract, "B", FEW_ROWS, FEW_ROWS, SOME_ROWS, (32, 64, 65, 133, 257))),
        "n": draw(size(contract, "n", (1, 1, 2, 2, 3, 3, 4))),
        **{axis: draw(size(contract, axis, usual)) for axis, usual in HEAD_SIZES.items()},
        "P": draw(size(contract, "P", _BLOCK_SIZES)),
        "max_len": draw(
            size(contract, "max_len", TINY_WIDTHS, TILE_WIDTHS, any_up_to(2048), WIDE_WIDTHS)
        ),
        "spare entries": draw(st.sampled_from((0, 0, 0, 1, 4))),  # in each row of the table
        "dtype": draw(st.sampled_from(dtypes(OPERATION, contract))),
    }
    if draw(option(contract, "chunk")):
        chunk = draw(size(contract, "chunk", oracle.CHUNKS))
        odd = draw(st.sampled_from((shape["P"], shape["P"], 3 * chunk)))
        block = odd if odd <= 256 and contract.allows("P", odd) else shape["P"]
        shape |= {"chunk": chunk, "P": block} if not (chunk % block and block % chunk) else {}
    if draw(option(contract, "preshuffled")) and shape["P"] % 16 == 0:
        shape["preshuffled"] = True
    if "clean_logits" in contract.options:
        shape["clean_logits"] = draw(st.booleans())
    return shape


def recipes(shape: Shape, contract: oracle.PagedContract) -> st.SearchStrategy[Recipe]:
    mixed = st.lists(st.sampled_from(_CONTEXTS), min_size=1, max_size=4)
    contexts = st.sampled_from([mixed] * 3 + [st.sampled_from(_DUMMY_BATCHES)]).flatmap(lambda s: s)
    wild = st.booleans() if contract.wild_unused_ids else st.just(False)
    return st.builds(
        Recipe, st.just(shape), OPERANDS, contexts, st.sampled_from(_TABLES), wild, SEEDS
    )


def _cut_queries(args: Args, axis: str, index: torch.Tensor) -> Iterator[Args]:
    weights = args["weights"].unflatten(0, args["q"].shape[:2])
    weights = weights.index_select(("B", "n").index(axis), index.to(weights.device)).flatten(0, 1)
    yield {**take(ARGUMENTS, args, axis, index), "weights": weights}


def _cut_table(args: Args, index: torch.Tensor) -> Iterator[Args]:
    """Each context loses the positions of the entries that go."""
    block = args["kv_cache"].shape[1]

    def shortened(lengths: torch.Tensor) -> torch.Tensor:
        return torch.clamp(lengths[:, None] - index * block, 0, block).sum(1).int()

    max_len = int(shortened(torch.tensor([args["max_len"]])))
    cut = take(ARGUMENTS, args, "W", index)
    yield {**cut, "context_lens": shortened(args["context_lens"]), "max_len": max_len}


def _cut_head(args: Args, index: torch.Tensor) -> Iterator[Args]:
    codes, scales = oracle.unpack(args)
    if len(index) % 16 == 0:
        cache = oracle.pack(codes[..., index], scales, args.get("preshuffled", False))
        yield {**take(ARGUMENTS, args, "D", index), "kv_cache": cache}


def _cut_blocks(args: Args, index: torch.Tensor) -> Iterator[Args]:
    """Entries follow their blocks, or else move to the next one that is left."""
    table = torch.searchsorted(index, args["block_table"].long()).clamp(max=len(index) - 1)
    yield {**take(ARGUMENTS, args, "blocks", index), "block_table": table.int()}


def standouts(args: Args, axis: str, fault: object) -> Iterator[torch.Tensor]:
    if axis == "blocks":
        live = args["block_table"][oracle.live_entries(args)].long()
        yield live.bincount(minlength=len(args["kv_cache"])).argsort(descending=True, stable=True)


def simpler(args: Args) -> Iterator[Args]:
    yield from mqa_logits.simpler_queries(args)
    lengths = args["context_lens"]
    for shorter in (
        lengths.clamp(max=args["q"].shape[1]),
        lengths // 2,
        (lengths - 1).clamp(min=0),
    ):
        yield {**args, "context_lens": shorter}
    if len(lengths):
        yield {**args, "max_len": int(lengths.max())}


def assertions(args: Args, contract: oracle.PagedContract) -> str:
    parts = list(oracle.answers(args, contract.accumulator_bits))
    return mqa_logits.logits_assertions(parts, contract.cleans or args.get("clean_logits", False))


OPERATION: Operation = Operation(
    name="paged_mqa_logits",
    summary="the indexer's logits over a paged cache",
    arguments=ARGUMENTS,
    contract=oracle.PagedContract,
    dtypes=FP8[:1],
    usual_sizes=HEAD_SIZES,
    shapes=shapes,
    recipes=recipes,
    corners=lambda contract: vast(shapes(contract), contract, "B", "max_len"),
    # The oracle takes each sequence by itself.
    work=lambda s: s["B"] * (s["max_len"] * (s["n"] * s["H"] + 2 * s["D"]) // 8 + 2**13),
    check=oracle.check,
    excludes=oracle.excludes,
    judge=oracle.judge,
    canonical=lambda args, output, contract: torch.where(oracle.visible(args), output, 0),
    cuts={
        "B": lambda args, index: _cut_queries(args, "B", index),
        "W": _cut_table,
        "blocks": _cut_blocks,
        "n": lambda args, index: _cut_queries(args, "n", index),
        "H": along(ARGUMENTS, "H"),
        "D": _cut_head,
    },
    standouts=standouts,
    simpler=simpler,
    assertions=assertions,
    picture=partial(mqa_logits.logits_picture, oracle.answers),
)
