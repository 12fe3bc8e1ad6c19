"""The description of `cache_write`."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.random import Generator

from kernelfuzz._core import roles
from kernelfuzz._core.case import Args, bits
from kernelfuzz._core.operation import Shape
from kernelfuzz._inputs import writes
from kernelfuzz._inputs.choices import pick
from kernelfuzz._inputs.shapes import ROWS_BEFORE
from kernelfuzz._inputs.sizes import FEW_ROWS, MANY_ROWS, SOME_ROWS
from kernelfuzz._ops.arguments import scalar, tensor
from kernelfuzz._ops.attention._widths import HEAD_SIZES, as_in_a_model, cost, narrowed, widened
from kernelfuzz._ops.attention._write_verdict import VERDICT
from kernelfuzz._ops.define import operation
from kernelfuzz.oracles import cache_write as oracle
from kernelfuzz.oracles.cache_write import E4M3, SCALES, WriteContract

_HALVES = [torch.bfloat16, torch.float16]
_CACHE = ("blocks", "P", "G", "D")
_LAST_BLOCK = "writes the last block"  # a key of a shape
_SCALE = scalar(float, [1, 0.5, 2], keyword=True, least=2**-20, most=2**20)


def shapes(rng: Generator, shape: Shape, contract: WriteContract) -> Shape:
    # An FP8 cache has both scales, which each case draws anew, and any other has neither.
    scaled = shape["k_scale"] and True
    shape |= dict.fromkeys(SCALES, scaled) | {"k_cache.dtype": E4M3 if scaled else shape["k.dtype"]}
    if ROWS_BEFORE in shape:
        wide = widened(shape, contract, {"P": (128, 256), "G": (8, 64), "D": (128, 576)})
        return wide | {"blocks": contract.nearest("blocks", 3), _LAST_BLOCK: True}
    shape = as_in_a_model(rng, shape, contract, "G")
    # Few blocks can lie gigabytes apart, and many have ids beyond 8 and 16 bits.
    spare = pick(rng, (0, 1, 1, 2, 2, 3, 5, 8, 20, 300, 70_000))
    if spare > 2**16:
        shape["P"] = contract.nearest("P", pick(rng, (1, 2, 4)))
    needed = -(-min(shape["T"], writes.MOST_LIVE) // shape["P"])
    blocks = contract.nearest("blocks", max(needed + spare, 1))
    room = pick(rng, (2**19, 2**21, 2**24)) // max(blocks * shape["P"], shape["T"])
    return narrowed(shape, contract, ("G", "D"), room) | {"blocks": blocks}


def tokens_and_slots(
    rng: Generator, shape: Shape, dtype: torch.dtype, contract: WriteContract, device: torch.device
) -> Args:
    tokens, cache = [shape[axis] for axis in ("T", "G", "D")], [shape[axis] for axis in _CACHE]
    to_last = _LAST_BLOCK in shape
    slots = writes.slots(rng, tokens[0], cache[0], cache[1], contract.padding_slot, to_last)
    args: dict[str, Any] = {"slots": torch.from_numpy(slots).to(device)}
    with_nan = contract.nan_padding and rng.random() < 1 / 2
    for name in ("k", "v"):
        scale = _scale(rng) if shape["k_scale"] else None
        values = (
            writes.quantised_values(rng, dtype, scale)
            if scale
            else writes.copied_values(rng, dtype)
        )
        old = writes.old_contents(rng, shape["k_cache.dtype"])
        made = writes.repeated(values, tokens, device)
        if with_nan:
            made[~contract.is_live(args["slots"])] = torch.nan
            old = torch.full_like(old, torch.nan)
        args |= {name: made, f"{name}_cache": writes.repeated(old, cache, device)}
        args |= {f"{name}_scale": scale} if scale else {}
    return args


def _scale(rng: Generator) -> float:
    """fp32 holds it, so a kernel may take it as a number or as a tensor."""
    calibrated = 10 ** rng.uniform(-3, 0)
    choices = (1, 2.0 ** rng.integers(-8, 5), calibrated, calibrated, 10 ** rng.uniform(-5, 2))
    return float(np.float32(pick(rng, choices)))


def priorities(args: Args, axis: str, row: int, count: int) -> Iterator[torch.Tensor]:
    """The failing token's block and position come first, and then those of the other tokens."""
    if axis in _CACHE[:2] and (args["slots"] >= 0).any():
        slots = args["slots"].roll(-row)
        blocks = slots[slots >= 0] // args["k_cache"].shape[1]
        used = blocks if axis == "blocks" else slots[slots >= 0] % count
        rank = (used.bincount(minlength=count) == 0).int()
        rank[used[0]] = -1
        yield rank.argsort(stable=True)


def simpler(args: Args) -> Iterator[Args]:
    caches = {name: args[name] for name in ("k_cache", "v_cache")}
    if "k_scale" in args:
        unscaled = {name: value for name, value in args.items() if name not in SCALES}
        yield unscaled | {name: cache.to(args["k"].dtype) for name, cache in caches.items()}
    # Zeros would hide a slot that is cleared, and ones a token of ones.
    for value in (0, 9):
        yield {**args, **{name: torch.full_like(cache, value) for name, cache in caches.items()}}
    for name in ("k", "v"):
        first = bits(args[name]).flatten()[:1].view(args[name].dtype)
        yield {**args, name: first.expand(args[name].shape).clone()}


operation(
    "cache_write",
    summary="writes each token's key and value to its slot of a paged cache",
    arguments={
        "k": tensor("T", "G", "D", dtypes=_HALVES, buffer="tokens"),
        "v": tensor("T", "G", "D", dtypes="k", buffer="tokens"),
        "k_cache": tensor(*_CACHE, dtypes=[*_HALVES, E4M3], updated=True, cache=True, buffer="kv"),
        "v_cache": tensor(*_CACHE, dtypes="k_cache", updated=True, cache=True, buffer="kv"),
        # `legal` says that they are distinct, since a contract may pad with slot 0.
        "slots": tensor("T", dtypes=[torch.int64], role=roles.Index("blocks*P", skip=-1)),
        "k_scale": _SCALE,
        "v_scale": _SCALE,
    },
    outputs={},
    batch="T",
    long_axis="blocks",
    contract=WriteContract,
    legal=oracle.check,
    verdict=VERDICT,
    inputs=[tokens_and_slots],
    shared_inputs=False,
    sizes={
        "T": (FEW_ROWS, FEW_ROWS, SOME_ROWS, SOME_ROWS, MANY_ROWS),
        "G": ((1, 2, 4, 8), (1, 2, 4, 8), (3, 5, 6, 7, 9, 10, 12), (16, 20, 32, 33, 40, 64, 128)),
        "D": HEAD_SIZES,
        "P": ((1, 2, 4, 8), (16, 16, 32, 64), (16, 128, 256), (3, 5, 6, 12, 24, 48, 80, 544)),
        "blocks": None,
    },
    shapes=shapes,
    # The caches are only copied and compared.
    cost=lambda s: cost(s, "G") + s["blocks"] * s["P"] * s["G"] * s["D"] // 4,
    priorities=priorities,
    simpler=simpler,
)
