"""The sizes and options of attention, which depend on each other.

Sizes multiply, and a slow device seldom takes a costly case. So where several come out large
together, most cases keep one or two of those and make the others small.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.random import Generator

from kernelfuzz._core.contract import Contract
from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.operation import Shape
from kernelfuzz._inputs.attention.batches import LONGEST, ONLY_CASE, QUERIES, SPARE_BLOCKS
from kernelfuzz._inputs.choices import pick
from kernelfuzz._inputs.shapes import EFFORT, PROGRAMS, ROWS_BEFORE
from kernelfuzz._inputs.sizes import TILE_WIDTHS, WIDE_WIDTHS, any_up_to, edges
from kernelfuzz.oracles._attention_terms import LATENT

RATIO = "ratio"  # a shape's query heads for each KV head, until H is fitted

_FEW = (1, 1, 2, 2, 3, 3, 4, 5)
# Kernels search the requests in tiles, and choose their splits by the size of the batch.
REQUESTS = (*[_FEW] * 5, (0, 6, *edges(8, 16, 32), 12, 64, 65, 133))
BLOCKS = ((16,), (16, 32, 64), (1, 1, 2, 4, 8), (16, 64, 128, 256), (3, 5, 7, 12, 24, 48, 80, 544))
HEAD_SIZES = (
    (64, 128),
    (16, 32, 64),
    (16, 32, 64),
    (20, 24, 33, 40, 48, 72, 80, 96),
    (100, 112, 120, 128, 160, 192, 256, 256),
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
RATIOS = (
    (1,),
    (1, 2, 2, 4),
    (2, 3, 4),
    (3, 4, 5, 6, 7, 8),
    (12, 16, 16, 17, 24, 32, 48, 64),
    range(1, 65),
)
# The most queries of a request: in a decode step, with draft tokens, and in a chunk of prefill.
CHUNKS = (
    *[(1,)] * 2,
    *[(2, 2, 3, 4, 5, 7, 8, 9)] * 2,
    *[(*edges(16, 32), 12, 20, 40)] * 2,
    (*edges(64, 128), 200, 257, 300, 513, 1025, 2049),
)

_SHORT = (2, 3, 5, 8, 12, *edges(16, 32), 40, 50)
_MIDDLING = (*edges(64, 128, 256), 80, 100, 150, 200, 300)
_LONG = (*WIDE_WIDTHS, 32768, 32769, 40000, 65536, 65537, 70000, 100000, 131072)
_CONTEXTS = (*[_SHORT] * 2, *[_MIDDLING] * 2, TILE_WIDTHS, any_up_to(4096), _LONG)
_SMALL = {"D": (16, 32, 64), LONGEST: (17, 33, 50, 70), "k": (3, 17, 70)}  # the others are 1 or 2
_AFFORDABLE = (2**13, 2**16, 2**19, 2**19, 2**21, math.inf, math.inf)
_MANY_REQUESTS = (257, 257, 513, 1025)  # no server has the 65,537 that other operations get as rows
# A busy server decodes more requests than a GPU has SMs, with all of its model's heads. Kernels
# then stop splitting, but chance would seldom leave both sizes large.
_FULL_DECODES, _DECODE_EVERY = (133, 160, 257), 13
# Libraries have a kernel for each share of 128 latent heads, and a run has few such steps.
_SHARES_OF_HEADS = (8, 16, 32, 64, 128)
_ROOMY = {"P": 16, "G": 2, "D": 64}  # smaller blocks would be too many in a cache of gigabytes
# A CPU would seldom take the longest contexts by chance, so they have turns of their own. The first
# comes once a target of plain torch is no longer paced like the interpreter.
_SCHEDULED, _FIRST_TURN, _EVERY = (131_072, 8_800, 66_200, 33_400), 39, 53
_LONGEST_CENSUS = 2**16  # beyond this, heads that could count every key would cost too much
_BLUNTING = ("window", "softcap", "alibi", "sinks", "k_scale")

Cost = Callable[[Shape], int]


def either(rng: Generator, classes: Sequence[Sequence[int]]) -> int:
    return pick(rng, pick(rng, classes))


def thin(
    rng: Generator, shape: Shape, contract: Contract, names: Sequence[str], cost: Cost | None = None
) -> None:
    """Makes these sizes small. With a `cost`, a large one stays, and what else fits a limit."""
    small = {name: contract.nearest(name, pick(rng, _SMALL.get(name, (1, 2)))) for name in names}
    # In this order, each size comes last with a chance in proportion to how large it is.
    order = sorted(names, key=lambda name: (shape[name] + 1) / small[name] / rng.exponential())
    drawn, limit = dict(shape), pick(rng, _AFFORDABLE)
    thinned = rng.permutation(order[:-1]).tolist() if cost else order
    shape |= {name: min(shape[name], small[name]) for name in thinned}
    for name in thinned:
        if cost and cost(shape | {name: drawn[name]}) <= max(limit, 1.25 * cost(shape)):
            shape[name] = drawn[name]


def has_high_ids(turn: int | None) -> bool:
    """A cache with ids beyond 16 bits is as costly as a long context, and also has its turns."""
    return turn is not None and turn % (3 * _EVERY) == _FIRST_TURN - 5


def _one_long_request(
    rng: Generator, shape: Shape, contract: Contract, others: Sequence[str], length: int
) -> None:
    size: int = shape.get("D", LATENT)
    thin(rng, shape, contract, others)
    shape |= {"B": contract.nearest("B", 1), "P": contract.nearest("P", max(shape["P"], 16))}
    shape |= {LONGEST: length, EFFORT: 0, ONLY_CASE: True}
    shape |= {name: None for name in ("window", "softcap", "alibi", "sinks") if name in shape}
    if length < _LONGEST_CENSUS:
        shape |= {"D": contract.nearest("D", max(size, 64))} if "D" in shape else {}
        # A head counts at least 24 keys in each channel.
        heads, name = (
            -(-length // (24 * int(shape.get("D") or size))),
            RATIO if RATIO in shape else "H",
        )
        shape[name] = contract.nearest(name, max(shape[name], heads))


def draw_context(
    rng: Generator,
    shape: Shape,
    contract: Contract,
    turn: int | None,
    others: Sequence[str],
    cost: Cost,
) -> None:
    """And thins the `others`, which are sizes besides B and the context's."""
    shape[LONGEST] = contract.nearest(LONGEST, either(rng, _CONTEXTS))
    shape[SPARE_BLOCKS] = 1  # servers keep block 0 for padding
    if ROWS_BEFORE in shape:
        thin(rng, shape, contract, (LONGEST, *others))
        shape |= {axis: contract.nearest(axis, n) for axis, n in _ROOMY.items() if axis in shape}
        shape |= {"blocks": contract.nearest("blocks", 3), ONLY_CASE: True}
    elif shape["B"] > _MANY_REQUESTS[-1]:
        shape |= {"B": pick(rng, _MANY_REQUESTS), "P": contract.nearest("P", min(shape["P"], 16))}
        shape |= {LONGEST: pick(rng, _SHORT), ONLY_CASE: True}
        thin(rng, shape, contract, others)
    elif turn is not None and turn % _EVERY == _FIRST_TURN:
        length = _SCHEDULED[turn // _EVERY % len(_SCHEDULED)] - int(rng.integers(400))
        _one_long_request(rng, shape, contract, others, length)
    elif has_high_ids(turn):
        thin(rng, shape, contract, ("B", "P", LONGEST, *others))
        shape |= {SPARE_BLOCKS: 2**16, EFFORT: 0, ONLY_CASE: True}
    elif turn is not None and turn % _DECODE_EVERY == _DECODE_EVERY // 2:
        step = {"B": pick(rng, _FULL_DECODES), "n": 1, LONGEST: pick(rng, _SHORT)}
        step["P"] = min(shape["P"], 16)
        if "H" in others:
            step["H"] = _SHARES_OF_HEADS[turn // _DECODE_EVERY % len(_SHARES_OF_HEADS)]
        shape |= {axis: contract.nearest(axis, size) for axis, size in step.items()}
    else:
        # Ids beyond 8 and 16 bits are affordable in small blocks.
        slots = pick(rng, (2**16, 2**16, 2**16, 2**20))
        high = [n for n in (2**8, 2**15, 2**16) if n * shape["P"] <= slots]
        shape[SPARE_BLOCKS] = pick(rng, high if high and rng.random() < 1 / 6 else (0, 1))
        thin(rng, shape, contract, ("B", LONGEST, *others), cost)


def fit_heads(shape: Shape, contract: Contract) -> None:
    """H is the allowed multiple of G that is nearest to the drawn one."""
    wanted = shape.pop(RATIO)
    for groups in (shape["G"], *contract.sizes.get("G", range(1, 129))[:128]):
        if ratios := [n for n in range(1, 129) if contract.allows("H", n * groups)]:
            shape |= {"G": groups, "H": groups * min(ratios, key=lambda n: abs(n - wanted))}
            return
    raise SetupError("the contract's sizes have no H that is a multiple of one of their G")


def query_counts(rng: Generator, requests: int, most: int) -> np.ndarray:
    """The same for all, or any number, or idle requests, decodes, drafts and chunks together."""
    same, fewer = np.full(requests, most), rng.integers(1, most + 1, requests)
    kinds = np.stack([same * 0, same * 0 + 1, rng.integers(1, 6, requests).clip(max=most), fewer])
    mixed = kinds[rng.choice(4, requests, p=(0.3, 0.3, 0.2, 0.2)), np.arange(requests)]
    counts = pick(rng, (same, fewer, mixed, mixed if most > 1 else same))
    counts[:1] = most
    return counts


def fit_pages(rng: Generator, shape: Shape, contract: Contract, counts: list[int]) -> None:
    """The table and the window, once the queries are known."""
    block, longest, most = shape["P"], shape[LONGEST], max(counts, default=0)
    longest += most * (longest <= most)  # so that a chunk can follow cached keys
    # A server's table is as wide as its longest context could be.
    unused = 0 if ONLY_CASE in shape else pick(rng, (0, 0, 0, 0, 1, 1, 4, 2048 // block))
    entries = contract.nearest("W", -(-longest // block) + unused)
    longest = min(longest, entries * block)
    counts = [min(count, longest) for count in counts]
    shape |= {QUERIES: tuple(counts), LONGEST: longest, "W": entries}
    if shape.get("window") and rng.random() < 7 / 8:  # mostly it should hide some keys
        shorter = [window for window in WINDOWS if window < longest] or [1]
        window = either(rng, (shorter, shorter[-8:], [int(rng.integers(1, longest + 1))]))
        shape["window"] = contract.nearest("window", window)


def fit_options(rng: Generator, shape: Shape) -> None:
    """Leaves out those that exclude each other, and often more: a cap or a sink hides what the
    scores were built to show, so a kernel with many options also needs calls with few."""
    given = [name for name in _BLUNTING if shape.get(name)]
    for name in rng.permutation(given)[1:].tolist() if rng.random() < 1 / 2 else ():
        shape[name] = None
    rivals = [name for name in ("sinks", "alibi", "return_lse") if shape.get(name)]
    for name in rng.permutation(rivals)[1:].tolist():
        shape[name] = None
    if shape.get("alibi") and shape.get("causal") is False:
        shape[pick(rng, ("alibi", "causal"))] = None


def cost(rows: int, keys: int, size: int, cached: int) -> int:
    """For so many queries and heads that each see `keys`, and `cached` elements to make."""
    return rows * (keys * (2 + size // 128) + size + 128) + cached // 4


def _extent(shape: Shape) -> tuple[int, int, int]:
    """The tokens, heads and keys, also of a shape that is not fitted yet or is a stored case's."""
    heads = shape["G"] * shape[RATIO] if RATIO in shape else shape["H"]
    if "k" in shape:
        return shape["T"], heads, shape["k"]
    tokens = shape["T"] if "T" in shape else shape["B"] * shape["n"]
    keys = max(shape[LONGEST], shape["n"]) if LONGEST in shape else shape["W"] * shape["P"]
    return tokens, heads, keys


def programs(shape: Shape) -> Shape:
    """The interpreter's time goes by tiles of keys, of which six take as long as a row elsewhere.

    Some kernels loop over them for each head and some for each KV head, so this lies between."""
    tokens, heads, keys = _extent(shape)
    loops = tokens * math.sqrt(heads * shape.get("G", 1))
    return {PROGRAMS: int(loops * (2 + keys / 32 + (shape.get("splits") or 0)) / 6)}


def paged_cost(shape: Shape, size: int, per_slot: int) -> int:
    tokens, heads, keys = _extent(shape)
    # A kernel in plain torch may gather all that the table names, or loop in Python over the
    # requests and their blocks.
    listed = shape["W"] * shape["P"] if "W" in shape else keys + shape["P"]
    keys = max(keys, listed // 4)
    slots = shape["B"] * listed + shape.get(SPARE_BLOCKS, 0) * shape["P"]
    loops = shape["B"] * (1024 + 128 * keys // shape["P"])
    return cost(tokens * heads, keys, size, slots * per_slot) + int(loops)
