"""The description of `gated_delta`."""

from collections.abc import Iterator

import numpy as np
from numpy.random import Generator

from kernelfuzz._core.case import Args
from kernelfuzz._core.layout import ALL_LAYOUTS
from kernelfuzz._core.operation import Shape
from kernelfuzz._inputs import delta_rule, sequences
from kernelfuzz._inputs.choices import pick
from kernelfuzz._inputs.shapes import PROGRAMS, ROWS_BEFORE
from kernelfuzz._ops.arguments import scalar, tensor
from kernelfuzz._ops.attention._widths import narrowed
from kernelfuzz._ops.define import operation
from kernelfuzz._ops.recurrent import _sequences
from kernelfuzz.oracles import gated_delta as oracle
from kernelfuzz.oracles._sequences import DTYPES
from kernelfuzz.oracles.formats import FLOATS
from kernelfuzz.oracles.gated_delta import LARGEST, LARGEST_ENTRY, DeltaContract

_CHANNELS = "K?"  # the axis of a gate for each channel
_HEAD_SIZES = ((4, 8, 16, 16), (16, 32, 64), (64, 128, 128, 256), (1, 3, 12, 24, 48, 80, 96, 192))
_MOST_STEPS = 2**12  # tokens times heads, so that a loop over both does not pass for a hang


def _fit_heads(shape: Shape, contract: DeltaContract, ratio: int, most: int) -> Shape:
    ratio = ratio if ratio <= most else 1
    heads = contract.nearest("H", min(shape["H"], max(most // ratio, 1)))
    value_heads = contract.nearest("Hv", heads * ratio)
    divisors = [n for n in range(1, value_heads + 1) if not value_heads % n]
    allowed = [n for n in divisors if contract.allows("H", n)] or [heads]
    return shape | {"H": min(allowed, key=lambda n: abs(n - heads)), "Hv": value_heads}


def shapes(rng: Generator, shape: Shape, contract: DeltaContract) -> Shape:
    channel_gates = contract.channel_gates and rng.random() < 1 / 2
    most = 2**8 if channel_gates else pick(rng, (2**8, 2**8, 2**11))
    shape = sequences.fit_slots(rng, sequences.fit_lengths(rng, shape, contract, most), contract)
    room = pick(rng, (2**8, 2**9, _MOST_STEPS)) // max(shape["T"], shape["S"])
    shape = _fit_heads(shape, contract, pick(rng, (1, 1, 2, 2, 3, 4)), room)
    if shape["B"] == sequences.TALL:
        shape = _fit_heads(shape | {"H": 16}, contract, 2, 32)
    if ROWS_BEFORE in shape:
        shape |= {axis: contract.nearest(axis, 128) for axis in "KV"}
    else:
        if rng.random() < 1 / 2:  # as in most models
            shape["V"] = contract.nearest("V", shape["K"])
        room = pick(rng, (2**18, 2**22)) // (max(shape["B"], shape["S"]) * shape["Hv"])
        shape = narrowed(shape, contract, ("K", "V"), room)
    return shape | {
        "states.dtype": pick(rng, contract.state_dtypes),
        "scale": shape["K"] ** -0.5 if rng.random() < 1 / 2 else shape["scale"],
        PROGRAMS: (shape["B"] + shape["T"] // 4) * shape["Hv"] * -(-shape["V"] // 32),
        **({_CHANNELS: shape["K"]} if channel_gates else {}),
    }


def cost(shape: Shape) -> int:
    pairs = sum(length * length for length in shape[sequences.LENGTHS]) * shape.get(_CHANNELS, 4)
    tokens = shape["T"] * (shape["K"] + shape["V"])
    states = max(shape["S"], shape["B"]) * shape["V"] * shape["K"]
    return int(shape["Hv"] * (pairs // 8 + tokens + states))


def _sizes(shape: Shape) -> tuple[delta_rule.Size, ...]:
    """Of q and k, v, g, beta and one state."""
    tokens, heads, value_heads, k, v = (shape[axis] for axis in ("T", "H", "Hv", "K", "V"))
    beta = tokens, value_heads
    g = (*beta, k) if _CHANNELS in shape else beta
    return (tokens, heads, k), (*beta, v), g, beta, (value_heads, v, k)


def lookup_table(rng: Generator, shape: Shape, contract: DeltaContract) -> Args:
    """Without l2norm, every answer is exact however long the sequences are."""
    keys, v, g, beta, state = _sizes(shape)
    starts, slots = sequences.batch(rng, shape, contract)
    live, among = slots[slots > contract.padding_slot], delta_rule.columns(rng, shape["K"])
    entries = -LARGEST_ENTRY, LARGEST_ENTRY + 1
    return {
        "q": delta_rule.one_hot(rng, keys, among),
        "k": delta_rule.one_hot(rng, keys, among),
        "v": rng.integers(*entries, v),
        "g": np.zeros(g),
        "beta": rng.random(beta) < pick(rng, (0.1, 0.7, 1)),
        "states": sequences.pool(rng, shape, live, rng.integers(*entries, (len(live), *state))),
        "starts": starts,
        "slots": slots,
        "scale": pick(rng, (1, 0.5, 0.125)),
    }


def decaying_state(rng: Generator, shape: Shape, contract: DeltaContract) -> Args:
    keys, v, g, beta, state = _sizes(shape)
    starts, slots = sequences.batch(rng, shape, contract)
    live, size = slots[slots > contract.padding_slot], pick(rng, (1, 1, 2**-4, 16))
    q, k = delta_rule.queries_and_keys(rng, keys, bool(shape["l2norm"]))
    states = (
        rng.standard_normal((len(live), *state), np.float32) * size * pick(rng, (0, 0.25, 1, 1))
    )
    return {
        "q": q,
        "k": k,
        "v": rng.standard_normal(v) * size,
        "g": delta_rule.gates(rng, g),
        "beta": delta_rule.betas(rng, beta, max(shape[sequences.LENGTHS], default=0)),
        "states": sequences.pool(rng, shape, live, states),
        "starts": starts,
        "slots": slots,
    }


def simpler(args: Args) -> Iterator[Args]:
    if args["g"].ndim == 3:
        yield {**args, "g": args["g"][..., 0].contiguous()}


operation(
    "gated_delta",
    summary="the gated delta rule of linear attention, with a matrix for each head as the state",
    arguments={
        "q": tensor("T", "H", "K", dtypes=DTYPES, buffer="qkv"),
        "k": tensor("T", "H", "K", dtypes="q", buffer="qkv"),
        "v": tensor("T", "Hv", "V", dtypes="q", buffer="qkv"),
        "g": tensor("T", "Hv", _CHANNELS, least=-LARGEST, most=0),
        "beta": tensor("T", "Hv", least=0, most=1),
        "states": tensor(
            *("S", "Hv", "V", "K"),
            dtypes=FLOATS,
            own_dtype=True,
            updated=oracle.written,
            cache=True,
            layouts=[kind for kind in ALL_LAYOUTS if kind != "heads_first"],
        ),
        **_sequences.BATCH,
        "scale": scalar(float, (1, 0.5, 0.3, 2), least=2**-10, most=16),
        "l2norm": scalar(bool, [True, True, True, False], keyword=True),
    },
    outputs={"out": tensor("T", "Hv", "V", dtypes="q")},
    batch="B",
    long_axis="S",
    contract=DeltaContract,
    legal=oracle.check,
    verdict=_sequences.verdict("gated_delta", oracle.ranges),
    inputs=[lookup_table, decaying_state, decaying_state, decaying_state],
    shared_inputs=False,
    sizes={
        "B": sequences.SEQUENCES,
        "H": ((1, 2), (1, 2, 2, 3, 4), (2, 4, 5, 8, 16, 32)),
        "K": _HEAD_SIZES,
        "V": _HEAD_SIZES,
        **dict.fromkeys(("T", "Hv", "S")),
    },
    shapes=shapes,
    cost=cost,
    simpler=simpler,
)
