"""The lengths of sequences that carry a state, and the slots that hold it."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.random import Generator

from kernelfuzz._core.operation import Classes, Shape
from kernelfuzz._inputs.choices import choose, pick
from kernelfuzz._inputs.shapes import ROWS_BEFORE
from kernelfuzz._inputs.sizes import FEW_ROWS, any_up_to, edges
from kernelfuzz.oracles._sequences import SequenceContract

LENGTHS, FAR = "lengths", "far"  # keys of a shape
SEQUENCES = (FEW_ROWS, FEW_ROWS, FEW_ROWS, (7, 8, 9, 16, 17, 32, 33), (2, 3, 64, 65, 133, 257))
# No server has more sequences, and with 32 heads they pass a grid's limit. All but the last few of
# such a batch are padding, as a loop over them would pass for a hang.
TALL, _LIVE_IF_TALL = 2049, 33
_SHORT = (2, 2, 3, 3, 4, 5, 6, *edges(8))
_TILES = (*edges(16, 32, 64, 64), 20, 50, 70, 100)
_LONG = (*edges(128), 128, 128, 130, 150, 192, 192, 200, *edges(256), 300, 513, 1025)
_MIXES: Sequence[Classes] = (
    *([(1,)], [_SHORT], [(1,), _SHORT, _SHORT]),
    *([_TILES], [_TILES, _TILES, _SHORT], [(1,), _TILES], [_LONG], [(1,), _TILES, _LONG]),
)
# A CUDA block takes hundreds of tokens at a time, and a sequence may end anywhere among them.
_WIDE_TILE = 2048
_WIDE_MIXES: Sequence[Classes] = ([edges(512, 1024, _WIDE_TILE)], [any_up_to(_WIDE_TILE)])
_SLOTS = ("shuffled", "shuffled", "shuffled", "in order", "the last ones")
_PADDING = ("none", "none", "none", "at the end", "anywhere", "first")


def fit_lengths(rng: Generator, shape: Shape, contract: SequenceContract, most: int) -> Shape:
    """Decodes, prefills or a mix of those, with about `most` tokens at most."""
    count = min(shape["B"], TALL)
    mixes = [*_MIXES, *_WIDE_MIXES] if most >= _WIDE_TILE else _MIXES
    few = [pick(rng, kind) for kind in pick(rng, mixes)] + [0] * (rng.random() < 1 / 3)
    lengths = np.resize(few[::-1] if count > 1 else max(few), count)
    lengths = lengths.clip(0 if contract.empty_sequences else 1, most)
    lengths[(lengths.cumsum() > most) | (count == TALL)] = 1
    if allowed := [n for n in contract.lengths[:64] if n > 0]:
        others = {n: pick(rng, allowed) for n in {*lengths.tolist()} if n not in contract.lengths}
        lengths = np.array([n and others.get(n, n) for n in lengths.tolist()], int)
    if count and (tokens := contract.nearest("T", int(lengths.sum()))) != lengths.sum():
        lengths = np.diff(np.linspace(0, tokens, count + 1).astype(int))
    return shape | {LENGTHS: tuple(lengths.tolist()), "B": count, "T": int(lengths.sum())}


def _most_live(shape: Shape) -> int:
    return _LIVE_IF_TALL if shape["B"] == TALL else int(shape["B"])


def fit_slots(rng: Generator, shape: Shape, contract: SequenceContract) -> Shape:
    """Few slots can lie gigabytes apart, and many have ids beyond 8 and 16 bits."""
    if ROWS_BEFORE in shape:
        return shape | {"S": contract.nearest("S", 3), FAR: True}
    spare = pick(rng, (0, 0, 1, 1, 1, 2, 2, 3, 5, 20, 300, 70_000))
    needed = _most_live(shape) + (contract.padding_slot == 0)
    return shape | {"S": contract.nearest("S", max(needed + spare, 1))}


def batch(
    rng: Generator, shape: Shape, contract: SequenceContract
) -> tuple[np.ndarray, np.ndarray]:
    """`starts` and `slots`. The order of the lengths changes while the shape stays the same."""
    count, far = shape["B"], FAR in shape
    lengths = rng.permutation(np.array(shape[LENGTHS], int))
    free = np.arange(contract.padding_slot + 1, shape["S"])
    order = "the last ones" if far else choose(rng, "slots", _SLOTS)
    free = {"shuffled": rng.permutation(free), "in order": free, "the last ones": free[::-1]}[order]
    place = np.arange(count)
    padded = {
        "none": place < 0,
        "at the end": place > rng.integers(max(count, 1)),
        "anywhere": rng.random(count) < 1 / 3,
        "first": place == 0,
    }["none" if far else choose(rng, "padding", _PADDING)]
    live = place[~padded][::-1][: min(_most_live(shape), len(free))][::-1]
    slots = np.full(count, contract.padding_slot)
    slots[live] = free[: len(live)]
    return np.concatenate([[0], lengths.cumsum()]), slots


def pool(rng: Generator, shape: Shape, slots: np.ndarray, states: np.ndarray) -> torch.Tensor:
    """`slots` hold `states`. NaN in the others shows a stray read, and a number a stray write."""
    unused = pick(rng, (torch.nan, 77.0))
    whole = torch.full((shape["S"], *states.shape[1:]), unused, dtype=torch.float32)
    whole[torch.from_numpy(slots)] = torch.from_numpy(states).float()
    return whole
