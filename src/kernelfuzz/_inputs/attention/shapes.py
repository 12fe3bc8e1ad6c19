"""The sizes and options of attention, which depend on each other.

Each size is mostly small and now and then large, so that most cases are quick and a large one has
one or two large sizes.
"""

import numpy as np
from numpy.random import Generator

from kernelfuzz._core.contract import Contract
from kernelfuzz._core.operation import Shape
from kernelfuzz._inputs.attention.batches import LONG_CONTEXT, LONGEST, QUERIES, SPARE_BLOCKS
from kernelfuzz._inputs.choices import pick
from kernelfuzz._inputs.shapes import EFFORT, ROWS_BEFORE
from kernelfuzz._inputs.sizes import TILE_WIDTHS, WIDE_WIDTHS, any_up_to, edges

_FEW = (1, 1, 2, 2, 3, 3, 4, 5)
# Kernels search the requests in tiles, and choose their splits by the size of the batch.
REQUESTS = (*[_FEW] * 5, (0, 6, *edges(8, 16, 32), 12, 64, 65, 133, 257))
BLOCKS = ((16,), (16, 32, 64), (1, 1, 2, 4, 8), (16, 64, 128, 256), (3, 5, 7, 12, 24, 48, 80, 544))
HEAD_SIZES = (
    (64, 128),
    (16, 32, 64),
    (16, 32, 64),
    (20, 24, 33, 40, 48, 72, 80, 96),
    (100, 112, 120, 128, 160, 192, 256),
)
KV_HEADS = ((1, 2), (1, 2), (2, 2, 3), (1, 2, 3, 4), (1, 2, 4, 5, 6, 8, 8, 16))
LATENT_HEADS = (
    (1, 2, 3, 4),
    (1, 2, 4, 8),
    (5, 6, 8, 12, 16, 17),
    (16, 20, 24, 32, 33, 40, 48, 64, 65, 96, 128),
)
WINDOWS = (1, 2, 3, 4, 5, *edges(8, 16, 32, 64, 128), 100, 256, 512, 513, 1024, 2048, 4096)
SPLITS = (1, 2, 2, 3, 4, 4, 5, 7, 8, 16, 32, 33, 64)

_RATIOS = (
    (1,),
    (1, 2, 2, 4),
    (2, 3, 4),
    (3, 4, 5, 6, 7, 8),
    (12, 16, 16, 17, 24, 32, 48, 64),
    range(1, 65),
)
_SHORT = (2, 3, 5, 8, 12, *edges(16, 32), 40, 50)
_MIDDLING = (*edges(64, 128, 256), 80, 100, 150, 200, 300)
_LONG = (*WIDE_WIDTHS, 32768, 32769, 40000, 65536, 65537, 70000, 100000, 131072)
_CONTEXTS = (*[_SHORT] * 2, *[_MIDDLING] * 3, TILE_WIDTHS, any_up_to(4096), _LONG)
_CHUNKS = (
    (2, 3, 4, 5, 7, 8, 9),
    (*edges(16, 32), 12, 20, 40),
    (*edges(64, 128), 200, 257, 513, 1025, 2049),
)
_MOST_REQUESTS = 1025  # no server has the 65,537 that other operations get as rows
_ROOMY = {"P": 16, "G": 2, "D": 64}
# A CPU would seldom take the longest contexts by chance, so one request has turns of its own.
_SCHEDULED, _FIRST_LONG, _LONG_EVERY = (8_800, 33_400, 66_200, 17_000, 131_072), 34, 53


def _either(rng: Generator, *classes: range | tuple[int, ...]) -> int:
    return pick(rng, pick(rng, classes))


def draw_context(
    rng: Generator, shape: Shape, contract: Contract, turn: int | None, *others: str
) -> bool:
    """Returns whether so much is large that the rest should be small, as `others` now are."""
    shape[LONGEST], small = _either(rng, *_CONTEXTS), ("B", *others)
    if ROWS_BEFORE in shape:  # a cache of gigabytes, which would need too many tiny blocks
        wide = {axis: contract.nearest(axis, n) for axis, n in _ROOMY.items() if axis in shape}
        shape |= {**wide, LONGEST: pick(rng, _MIDDLING), "blocks": contract.nearest("blocks", 3)}
        return True
    if shape["B"] > _MOST_REQUESTS:
        shape["B"], shape[LONGEST], small = _MOST_REQUESTS, pick(rng, _SHORT), others
        shape["P"] = contract.nearest("P", min(shape["P"], 16))
    elif turn is not None and turn % _LONG_EVERY == _FIRST_LONG:
        length = _SCHEDULED[turn // _LONG_EVERY % len(_SCHEDULED)] - int(rng.integers(400))
        shape |= {LONGEST: length, EFFORT: 0, "window": None, "B": contract.nearest("B", 1)}
        shape["P"], small = contract.nearest("P", max(shape["P"], 16)), others
    elif shape[LONGEST] <= LONG_CONTEXT or rng.random() < 1 / 3:
        return False
    for axis in small:
        shape[axis] = contract.nearest(axis, pick(rng, (16, 32, 64) if axis == "D" else (1, 1, 2)))
    return True


def draw_heads(rng: Generator, shape: Shape, contract: Contract, lean: bool) -> None:
    """H is the allowed multiple of G that is nearest to a drawn one."""
    wanted = _either(rng, *_RATIOS[: 2 if lean else None])
    for groups in (shape["G"], *contract.sizes.get("G", range(1, 129))[:128]):
        if ratios := [n for n in range(1, 129) if contract.allows("H", n * groups)]:
            shape |= {"G": groups, "H": groups * min(ratios, key=lambda n: abs(n - wanted))}
            return


def query_counts(rng: Generator, requests: int, lean: bool) -> np.ndarray:
    """A decode step, one that verifies draft tokens, prefill, or all of them in one batch."""
    drafts = rng.integers(1, 6, requests)
    chunk = _either(rng, *_CHUNKS[: 1 if lean else 2 if requests > 8 else None])
    chunks = np.where(rng.random(requests) < 1 / 2, chunk, rng.integers(1, chunk + 1, requests))
    kinds = np.stack([drafts * 0, drafts * 0 + 1, drafts, chunks])
    mixed = kinds[rng.choice(4, requests, p=(0.2, 0.3, 0.2, 0.3)), np.arange(requests)]
    uniform = drafts * 0 + pick(rng, (2, 2, 3, 4, 8))
    return pick(rng, (*[kinds[1]] * 3, uniform, drafts, chunks, chunks, *[mixed] * 3))


def fit_pages(rng: Generator, shape: Shape, contract: Contract, counts: list[int]) -> None:
    """The table and the window, once the queries are known."""
    block, longest = shape["P"], max(shape[LONGEST], *counts, 1)
    # A server's table is as wide as its longest context could be.
    unused = pick(rng, (0, 0, 0, 0, 1, 1, 4, 2048 // block))
    entries = contract.nearest("W", -(-longest // block) + unused)
    longest = min(longest, entries * block)
    # Servers keep block 0 for padding. Ids beyond 8 and 16 bits are affordable in small blocks.
    high = [n for n in (2**8, 2**15, 2**16) if n * block <= 2**16]
    spare = pick(rng, high) if high and rng.random() < 1 / 8 else pick(rng, (0, 1))
    spare = 1 if ROWS_BEFORE in shape else spare  # the filler is made of the first block
    counts = [min(count, longest) for count in counts]
    shape |= {QUERIES: tuple(counts), LONGEST: longest, "W": entries, SPARE_BLOCKS: spare}
    if shape.get("window") and rng.random() < 7 / 8:  # mostly it should hide some keys
        shorter = [window for window in WINDOWS if window < longest] or [1]
        window = pick(rng, pick(rng, (shorter, shorter[-8:], [int(rng.integers(1, longest + 1))])))
        shape["window"] = contract.nearest("window", window)


def fit_options(rng: Generator, shape: Shape) -> None:
    """Leaves out those that exclude each other."""
    rivals = [name for name in ("sinks", "alibi", "return_lse") if shape.get(name)]
    for name in rng.permutation(rivals)[1:].tolist():
        shape[name] = None
    if shape.get("alibi") and shape.get("causal") is False:
        shape[pick(rng, ("alibi", "causal"))] = None


def cost(rows: int, keys: int, size: int, cached: int) -> int:
    """For so many queries and heads that each see `keys`, with `cached` elements to make and read.

    A score counts for more than it costs the oracle, as Triton's interpreter takes few at a time.
    """
    return rows * (4 * keys + size + 128) + cached // 4


def paged_cost(shape: Shape, size: int, per_slot: int) -> int:
    keys = shape[LONGEST]
    slots = shape["B"] * (keys + shape["P"]) + shape[SPARE_BLOCKS] * shape["P"]
    # A kernel in plain torch may loop in Python over the requests, and over their blocks.
    loops = shape["B"] * (1024 + 128 * keys // shape["P"])
    return cost(sum(shape[QUERIES]) * shape["H"], keys, size, slots * per_slot) + loops
