"""The description of `causal_conv`."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.random import Generator

from kernelfuzz._core.case import Args
from kernelfuzz._core.operation import Shape
from kernelfuzz._inputs import sequences
from kernelfuzz._inputs.choices import choose, pick
from kernelfuzz._inputs.shapes import PROGRAMS, ROWS_BEFORE
from kernelfuzz._inputs.sizes import TILE_WIDTHS, TINY_WIDTHS
from kernelfuzz._ops.arguments import scalar, tensor
from kernelfuzz._ops.attention._widths import narrowed
from kernelfuzz._ops.define import operation
from kernelfuzz._ops.recurrent import _sequences
from kernelfuzz.oracles import causal_conv as oracle
from kernelfuzz.oracles._sequences import DTYPES, SequenceContract

_VALUES = ("integers", "integers", "noise", "noise", "wide", "one tap")
# The powers of two of the tokens and of the output. Only bf16 holds the last three.
_SHIFTS = (*[(0, 0)] * 9, (20, 0), (0, 20), (-28, -28))


def shapes(rng: Generator, shape: Shape, contract: SequenceContract) -> Shape:
    shape = sequences.fit_lengths(rng, shape, contract, pick(rng, (2**8, 2**11)))
    shape = sequences.fit_slots(rng, shape, contract)
    if ROWS_BEFORE in shape:
        return shape | {"C": contract.nearest("C", 2048)}
    room = pick(rng, (2**16, 2**18, 2**21)) // max(shape["T"], shape["S"])
    shape = narrowed(shape, contract, ("C",), room)
    return shape | {PROGRAMS: (shape["B"] + shape["T"] // 8) * -(-shape["C"] // 256)}


def tokens_and_taps(
    rng: Generator, shape: Shape, dtype: torch.dtype, contract: SequenceContract
) -> Args:
    starts, slots = sequences.batch(rng, shape, contract)
    has_state = rng.random(len(slots)) < pick(rng, (0, 0.5, 0.5, 0.75, 1))
    kind, channels, taps = choose(rng, "values", _VALUES), shape["C"], shape["W"]

    def values(largest: int, *size: int) -> np.ndarray:
        if kind in ("integers", "one tap"):  # bf16 holds their sums, and SiLU passes large ones
            return rng.integers(-largest, largest + 1, size)
        spread = 2.0 ** rng.integers(-6, 6, size) if kind == "wide" else 1
        return rng.standard_normal(size) * spread

    weight = values(3, channels, taps)
    if kind == "one tap":
        weight = np.arange(taps) == rng.integers(taps, size=(channels, 1))
    read = slots[has_state & (slots > contract.padding_slot)]
    unit, out_unit = (2.0**n for n in (pick(rng, _SHIFTS) if dtype == torch.bfloat16 else (0, 0)))
    return {
        "x": values(8, shape["T"], channels) * unit,
        "weight": weight * (out_unit / unit),
        "bias": values(32, channels) * out_unit,
        "states": sequences.pool(rng, shape, read, values(8, len(read), channels, taps - 1) * unit),
        "starts": starts,
        "slots": slots,
        "has_state": has_state,
    }


def fewer_taps(args: Args, index: torch.Tensor) -> Iterator[Args]:
    last = slice(-len(index), None)
    if len(index) > 1:
        states = args["states"][..., 1 - len(index) :].contiguous()
        yield {**args, "weight": args["weight"][:, last].contiguous(), "states": states}


operation(
    "causal_conv",
    summary="a short causal convolution of each channel, with its last inputs as the state",
    arguments={
        "x": tensor("T", "C", dtypes=DTYPES, overwritten=True),
        "weight": tensor("C", "W", dtypes="x"),
        "bias": tensor("C", dtypes="x", optional=True),
        "states": tensor("S", "C", "W-1", dtypes="x", updated=oracle.written, cache=True),
        **_sequences.BATCH,
        "has_state": tensor("B", dtypes=[torch.bool]),
        "silu": scalar(bool, [False, False, True], keyword=True),
    },
    outputs={"out": tensor("T", "C", dtypes="x")},
    batch="B",
    long_axis="S",
    contract=SequenceContract,
    legal=oracle.check,
    verdict=_sequences.verdict("causal_conv", oracle.ranges),
    inputs=[tokens_and_taps],
    shared_inputs=False,
    sizes={
        "B": sequences.SEQUENCES,
        "C": (
            TINY_WIDTHS,
            TINY_WIDTHS,
            TILE_WIDTHS,
            (64, 256, 2048, 2064, 4096, 5376, 8192, 12288),
        ),
        "W": ((4,), (2, 3, 4), (2, 3, 4, 5, 5, 6, 7, 8)),
        **dict.fromkeys(("T", "S")),
    },
    shapes=shapes,
    cost=lambda s: (s["T"] + s["S"] // 4 + 1) * s["C"] * s["W"],
    shrink={"W": fewer_taps},
)
