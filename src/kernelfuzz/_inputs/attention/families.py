"""Queries, keys and values on which rounding cannot hide a fault.

In random data a lost key moves the output by its weight, which in a long context is less than
rounding does. So a family's scores give a few keys all the weight, or its values give each channel
to a few keys.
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
# Below the finite numbers that kernels take for -inf: -1e4, -3e4, -5e4, fp16's lowest and -1e5.
_DEPTHS = (100, 200, 1000, 12_000, 32_000, 32_000, 56_000, 72_000, 72_000, 130_000, 1_500_000)
_MANY_KEYS = 1024  # among which noise shows no lost key


@dataclass(frozen=True)
class Canvas:
    """What a family has to fill: q[T,H,D], and k and v [slots,G,D]. A score is just q·k here."""

    rng: Generator
    batch: Batch
    heads: int
    kv_heads: int
    size: int
    channels: int  # of the values
    rounding: float  # what the bound allows each sum of equal weights, as a share of it
    device: torch.device

    @property
    def q_shape(self) -> tuple[int, int, int]:
        return len(self.batch.seen), self.heads, self.size

    @property
    def kv_shape(self) -> tuple[int, int, int]:
        return len(self.batch.used), self.kv_heads, self.size

    @property
    def countable(self) -> int:
        """The keys among which one more or fewer moves a channel by 1.5 times its bound."""
        return max(int(1 / (3 * self.rounding)), 1) * self.channels

    @property
    def shares(self) -> int:
        """The queries or heads that it takes to count all of a request's keys."""
        return -(-self.batch.most_keys // self.countable)

    def tensor(self, values: np.ndarray) -> Tensor:
        narrow = values.astype(np.float32) if values.dtype == np.float64 else values
        return torch.from_numpy(narrow).to(self.device, non_blocking=True)

    def zeros(self, shape: tuple[int, int, int]) -> Tensor:
        return torch.zeros(shape, dtype=torch.float32, device=self.device)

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


def equal(c: Canvas) -> Scores:
    return c.zeros(c.q_shape), c.noise(c.kv_shape)


def shared_out(c: Canvas) -> Scores:
    """Each query and head gives equal weights to as many keys as it can count, and none to the
    others. The keys that count score 0, as that has no rounding error."""
    parts = min(c.shares, c.size)
    if parts < 2:
        return equal(c)
    rounds, (tokens, heads, _) = c.batch.position // c.channels, c.q_shape
    rows = np.arange(tokens * heads).reshape(tokens, heads, 1) + c.rng.integers(parts)
    own = rows % np.minimum(rounds[c.batch.seen[:, :1, None]] + 1, parts)
    q, k = c.zeros(c.q_shape), c.zeros(c.kv_shape)
    q[..., -parts:] = c.tensor(32.0 * (own == np.arange(parts)))
    k[..., -parts:] = c.tensor(-1.0 * (rounds[:, None, None] % parts != np.arange(parts)))
    return q, k


def random(c: Canvas) -> Scores:
    spread = pick(c.rng, (0.5, 1, 1, 2, 4, 30))
    return c.noise(c.q_shape) * (spread / c.size**0.5), c.noise(c.kv_shape)


def one_lane(c: Canvas) -> Scores:
    """Each score is one product, so the bound is close enough to show a scale, cap or slope."""
    lanes = c.rng.choice(c.lanes(pick(c.rng, (1, 4, 16, 64))), (*c.q_shape[:2], 1))
    sizes = c.rng.choice((-1.0, 1.0), lanes.shape) * c.rng.uniform(0.5, 1, lanes.shape)
    sizes *= c.rng.choice((0.25, 1, 1, 2, 4, 16), lanes.shape)
    return c.zeros(c.q_shape).scatter_(2, c.tensor(lanes), c.tensor(sizes)), c.noise(c.kv_shape)


def _aimed(c: Canvas, slots: np.ndarray) -> Scores:
    """Keys are random signs, and each query and head copies the key in one of its `slots`."""
    k = c.noise(c.kv_shape).sign()
    chosen = np.take_along_axis(slots, c.rng.integers(slots.shape[1], size=c.q_shape[:2]), 1)
    kv_head = np.arange(c.heads) // (c.heads // c.kv_heads)
    # exp overflows beyond 88, and a tanh that is made of it beyond 44 times the cap.
    scores = c.rng.choice((16, 32, 32, pick(c.rng, (32, 128, 400, 6000))), (*c.q_shape[:2], 1))
    return k[c.tensor(chosen), c.tensor(kv_head)] * c.tensor(scores / c.size), k


def needle(c: Canvas) -> Scores:
    """One key scores far above the rest, so the output is its value."""
    return _aimed(c, c.batch.seen)


def decoy(c: Canvas) -> Scores:
    """A needle just outside the mask."""
    return _aimed(c, c.batch.hidden)


def _plus(c: Canvas, scores: Scores, of_query: np.ndarray, of_slot: np.ndarray) -> Scores:
    """One lane adds the product of a number for each query and head, and one for each slot."""
    (q, k), lane = scores, int(c.lanes(1)[0])
    q[..., lane], k[..., lane] = c.tensor(of_query), c.tensor(of_slot)[:, None]
    return q, k


def _offset(c: Canvas, offsets: np.ndarray) -> Scores:
    """The keys take much of each offset, so that q fits fp16."""
    scores, chosen = pick(c.rng, (equal, one_lane))(c), c.rng.choice(offsets, c.q_shape[:2])
    return _plus(c, scores, chosen / 256, np.full(len(c.batch.used), 256.0))


def sunken(c: Canvas) -> Scores:
    """All scores lie far below zero, where a finite stand-in for -inf is above them."""
    return _offset(c, -c.rng.choice(_DEPTHS, 3))


def raised(c: Canvas) -> Scores:
    """All scores lie where exp overflows, and where 16 bits would lose their differences."""
    return _offset(c, c.rng.choice((12, 50, 100, 200, 1000, 6000, 72_000), 3))


def faint(c: Canvas) -> Scores:
    """One key of each request scores so far above the rest that their weights may underflow."""
    slots = c.batch.seen[:, pick(c.rng, (1, 1, 0, 2, 4))]
    lower = np.full(len(c.batch.used), -1.0)
    lower[slots[np.unique(c.batch.request[slots], return_index=True)[1]]] = 0
    return _plus(c, equal(c), c.rng.choice((5.0, 7, 8, 10, 12, 14, 17), c.q_shape[:2]), lower)


def ramp(c: Canvas) -> Scores:
    """Scores rise or fall along the context, so each tile and split has another maximum."""
    place = c.batch.position / (int(c.batch.position.max()) + 1)
    place = pick(c.rng, (place, place, np.floor(place * 3) / 3))
    rise = c.rng.choice((4.0, 12, 40, 200, 1000, -4, -40, -200), c.q_shape[:2])
    return _plus(c, equal(c), rise, place - pick(c.rng, (0, 1)))


def noise(c: Canvas) -> Tensor:
    return c.noise(c.kv_shape)


def _one_hot(c: Canvas, channels: np.ndarray, sizes: np.ndarray) -> Tensor:
    """Each KV head and request has a height of its own."""
    heights = 1 + (np.arange(c.kv_heads) + c.kv_heads * c.batch.request[:, None]) % 7
    index = c.tensor(channels % c.channels)[:, None, None].expand(-1, c.kv_heads, 1)
    return c.zeros(c.kv_shape).scatter_(2, index, c.tensor(heights * sizes[:, None])[..., None])


def census(c: Canvas) -> Tensor:
    """Key j's value is one-hot in channel j mod D, so the output counts the keys."""
    return _one_hot(c, c.batch.position, np.ones(len(c.batch.position)))


def marks(c: Canvas) -> Tensor:
    """A census of only some keys, among them those at the edges of masks, tiles and splits."""
    batch, share = c.batch, c.countable / max(c.batch.most_keys, 1)
    tile = max(1 << int(8 / share).bit_length(), 16)
    marked = np.isin(batch.position % tile, (0, tile - 1))
    marked |= c.rng.random(len(marked)) < pick(c.rng, (1 / 32, 1 / 8, 1 / 2)) * share
    marked[batch.seen], marked[batch.hidden], marked[batch.edges] = True, True, True
    order = np.lexsort((batch.position, batch.request))
    channels = np.empty_like(order)
    channels[order] = (marked & batch.used)[order].cumsum() - 1
    return _one_hot(c, channels, marked * 32.0)  # so large that fp16 holds it over 128k


def constant(c: Canvas) -> Tensor:
    """All values are equal, so the output is the sum of the weights."""
    return c.noise((1, *c.kv_shape[1:])).expand(c.kv_shape).clone()


Family = tuple[Callable[[Canvas], Scores], Callable[[Canvas], Tensor]]
_FOR_ANY_LENGTH: tuple[Family, ...] = (
    *((shared_out, census), (equal, marks), (one_lane, marks), (one_lane, marks), (random, marks)),
    *((needle, noise), (needle, noise), (decoy, noise), (equal, constant), (one_lane, constant)),
    *((sunken, marks), (sunken, marks), (raised, marks), (faint, marks), (faint, constant)),
    (ramp, marks),
)


def suited_to(c: Canvas, only_case: bool) -> tuple[Family, ...]:
    """A shape that has only one case gets one of the few that show the most."""
    if c.batch.most_keys < _MANY_KEYS:
        usual = (*_FOR_ANY_LENGTH, (random, noise), (random, noise))
        return ((one_lane, marks), (random, noise)) if only_case else usual
    counts_all = c.shares <= min(c.heads * len(c.batch.seen), c.size)
    best: Family = (shared_out, census) if counts_all else (equal, marks)
    return (best,) if only_case else (*_FOR_ANY_LENGTH, *[best] * 10, (random, noise))
