"""Queries, keys and values on which rounding cannot hide a fault.

In random data a lost key moves the output by its weight, which in a long context is less than
rounding does. So these give a few keys all the weight, or few keys a value in each channel.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from kernelfuzz._inputs.attention.batches import Batch
from kernelfuzz._inputs.choices import pick

_DISTINCT_ROWS = 509  # of noise; more are products of two, which a GPU makes far more quickly
_MARKS_IN_A_CHANNEL = 8  # one more or fewer is several times bf16's bound
# Below the finite numbers that kernels take for -inf: -1e4, -3e4, -5e4, fp16's lowest and -1e5.
_DEPTHS = (100, 200, 1000, 12_000, 32_000, 32_000, 56_000, 72_000, 72_000, 130_000, 1_500_000)


@dataclass(frozen=True)
class Canvas:
    """What a family has to fill: q[T,H,D], and k and v [slots,G,D]. A score is just q·k here."""

    rng: Generator
    batch: Batch
    heads: int
    kv_heads: int
    size: int
    channels: int  # of the values
    device: torch.device

    @property
    def q_shape(self) -> tuple[int, int, int]:
        return len(self.batch.seen), self.heads, self.size

    @property
    def kv_shape(self) -> tuple[int, int, int]:
        return len(self.batch.used), self.kv_heads, self.size

    def tensor(self, values: np.ndarray) -> Tensor:
        narrow = values.astype(np.float32) if values.dtype == np.float64 else values
        return torch.from_numpy(narrow).to(self.device)

    def zeros(self, shape: tuple[int, int, int]) -> Tensor:
        return torch.zeros(shape, device=self.device)

    def noise(self, shape: tuple[int, int, int]) -> Tensor:
        if shape[0] * shape[1] <= 2 * _DISTINCT_ROWS:
            return self.tensor(self.rng.standard_normal(shape, np.float32))
        rows = self.tensor(self.rng.standard_normal((2, _DISTINCT_ROWS, shape[2]), np.float32))
        first, second = self.tensor(self.rng.integers(_DISTINCT_ROWS, size=(2, *shape[:2])))
        return rows[0][first].mul_(rows[1].sign()[second])

    def lanes(self, count: int) -> np.ndarray:
        """Often the last ones, which lie in a partial tile or are MLA's rotary part."""
        size = self.size
        edges = [size - 1, size - 2, 0, size // 2, self.channels - 1, self.channels % size]
        anywhere = self.rng.integers(size, size=count)
        chosen = np.where(self.rng.random(count) < 1 / 2, anywhere, self.rng.choice(edges, count))
        return np.asarray(chosen % size)


Scores = tuple[Tensor, Tensor]
Operands = tuple[Tensor, Tensor, Tensor]


def _equal_scores(c: Canvas) -> Scores:
    return c.zeros(c.q_shape), c.noise(c.kv_shape)


def _random_scores(c: Canvas) -> Scores:
    spread = pick(c.rng, (0.5, 1, 1, 2, 4, 30))
    return c.noise(c.q_shape) * (spread / c.size**0.5), c.noise(c.kv_shape)


def _one_product_scores(c: Canvas) -> Scores:
    """Each query has one lane, so that its scores are known closely."""
    lanes = c.rng.choice(c.lanes(pick(c.rng, (1, 4, 16, 64))), (*c.q_shape[:2], 1))
    sizes = c.rng.choice((-1.0, 1.0), lanes.shape) * c.rng.uniform(0.5, 1, lanes.shape)
    sizes *= pick(c.rng, (1, 1, 2, 4, 16))
    return c.zeros(c.q_shape).scatter_(2, c.tensor(lanes), c.tensor(sizes)), c.noise(c.kv_shape)


def _plus(c: Canvas, scores: Scores, of_query: np.ndarray, of_slot: np.ndarray) -> Scores:
    """One lane adds the product of a number for each query or head, and one for each slot."""
    (q, k), lane = scores, int(c.lanes(1)[0])
    q[..., lane], k[..., lane] = c.tensor(of_query), c.tensor(of_slot)[:, None]
    return q, k


def _aimed(c: Canvas, slots: np.ndarray) -> Scores:
    """Keys are random signs, and each query and head copies the key in one of its `slots`."""
    k = c.noise(c.kv_shape).sign()
    chosen = np.take_along_axis(slots, c.rng.integers(slots.shape[1], size=c.q_shape[:2]), 1)
    kv_head = np.arange(c.heads) // (c.heads // c.kv_heads)
    # exp overflows beyond 88, and a tanh that is made of it beyond 44 times the cap.
    score = pick(c.rng, (16, 32, 32, 32, 128, 400, 6000))
    return k[c.tensor(chosen), c.tensor(kv_head)] * (score / c.size), k


def _one_hot(c: Canvas, channels: np.ndarray, sizes: np.ndarray) -> Tensor:
    """Each KV head and request has a height of its own."""
    heights = 1 + (np.arange(c.kv_heads) + c.kv_heads * c.batch.request[:, None]) % 7
    index = c.tensor(channels % c.channels)[:, None, None].expand(-1, c.kv_heads, 1)
    return c.zeros(c.kv_shape).scatter_(2, index, c.tensor(heights * sizes[:, None])[..., None])


def _census_values(c: Canvas) -> Tensor:
    return _one_hot(c, c.batch.position, np.ones(len(c.batch.position)))


def _marked_values(c: Canvas) -> Tensor:
    batch, room = c.batch, _MARKS_IN_A_CHANNEL * c.channels
    length = int(batch.position.max()) + 1
    tile = max(1 << (4 * length // room).bit_length(), 16)
    marked = np.isin(batch.position % tile, (0, tile - 1))
    marked |= c.rng.random(len(marked)) < pick(c.rng, (0, 1 / 2, 1)) * room / length
    marked[batch.seen], marked[batch.hidden] = True, True
    order = np.lexsort((batch.position, batch.request))
    channels = np.empty_like(order)
    channels[order] = (marked & batch.used)[order].cumsum() - 1
    return _one_hot(c, channels, marked * 32.0)  # so large that fp16 holds it over 128k


def _constant_values(c: Canvas) -> Tensor:
    return c.noise((1, *c.kv_shape[1:])).expand(c.kv_shape).clone()


def _telling_values(c: Canvas) -> Tensor:
    """The output then lists the weights, or sums of a few."""
    return pick(c.rng, (_census_values, _marked_values))(c)


def random(c: Canvas) -> Operands:
    return *_random_scores(c), c.noise(c.kv_shape) + pick(c.rng, (0, 0, 2))


def census(c: Canvas) -> Operands:
    """Equal scores, and key j's value is one-hot in channel j mod D: the output counts the keys."""
    return *_equal_scores(c), _census_values(c)


def marks(c: Canvas) -> Operands:
    """A census of only some keys, among them those at the edges of masks and tiles."""
    return *_equal_scores(c), _marked_values(c)


def weights(c: Canvas) -> Operands:
    """A census under unequal scores, which shows a wrong scale, cap, slope or lane."""
    scores = pick(c.rng, (_one_product_scores, _one_product_scores, _random_scores))
    return *scores(c), _telling_values(c)


def needle(c: Canvas) -> Operands:
    """One key scores far above the rest, so the output is its value."""
    return *_aimed(c, c.batch.seen), c.noise(c.kv_shape)


def decoy(c: Canvas) -> Operands:
    """A needle just outside the mask."""
    return *_aimed(c, c.batch.hidden), c.noise(c.kv_shape)


def _offset(c: Canvas, offset: float) -> Operands:
    scores = pick(c.rng, (_equal_scores, _one_product_scores))(c)
    # The keys take much of it, so that q fits fp16.
    scores = _plus(c, scores, np.full(1, offset / 256), np.full(len(c.batch.used), 256.0))
    return *scores, pick(c.rng, (_telling_values, _constant_values))(c)


def sunken(c: Canvas) -> Operands:
    """All scores lie far below zero, where a finite stand-in for -inf is above them."""
    return _offset(c, -pick(c.rng, _DEPTHS))


def raised(c: Canvas) -> Operands:
    """All scores lie where exp overflows, and where 16 bits would lose their differences."""
    return _offset(c, pick(c.rng, (12, 50, 100, 200, 1000, 6000, 72_000)))


def constant(c: Canvas) -> Operands:
    """All values are equal, so the output is the sum of the weights."""
    return *pick(c.rng, (_equal_scores, _one_product_scores))(c), _constant_values(c)


def faint(c: Canvas) -> Operands:
    """One key of each request scores so far above the rest that their weights may underflow."""
    slots = c.batch.seen[:, pick(c.rng, (1, 1, 0, 2, 4))]
    lower = np.full(len(c.batch.used), -1.0)
    lower[slots[np.unique(c.batch.request[slots], return_index=True)[1]]] = 0
    gaps = c.rng.choice((5.0, 7, 8, 10, 12, 14, 17), c.q_shape[:2])
    values = pick(c.rng, (_telling_values, _constant_values))(c)
    return *_plus(c, _equal_scores(c), gaps, lower), values


def ramp(c: Canvas) -> Operands:
    """Scores rise or fall along the context, so each tile and split has another maximum."""
    place = c.batch.position / max(int(c.batch.position.max()), 1)
    place = pick(c.rng, (place, place, np.floor(place * 3) / 3))
    rise = c.rng.choice((1.0, 1, -1), c.q_shape[:2]) * pick(c.rng, (4, 12, 40, 200, 1000))
    return *_plus(c, _equal_scores(c), rise, place), _telling_values(c)


Family = Callable[[Canvas], Operands]
FAMILIES: tuple[Family, ...] = (
    *(census, marks, weights, weights, weights, needle, needle, decoy),
    *(sunken, sunken, raised, constant, faint, ramp, random, random),
)
