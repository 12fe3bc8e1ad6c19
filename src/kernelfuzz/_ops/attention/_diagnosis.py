"""Says what a wrong row of attention is the right answer to, such as another mask or KV head.

Each guess is worked out by the oracle, and is named only if the whole row is within its bound.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from kernelfuzz.oracles._attention import Answer, Scoring, attend
from kernelfuzz.oracles._paged import Call

_BEYOND = 64  # positions after a context that a last tile may have taken in
_LIKELIEST = 4  # keys that are tried for their values' sake, beside those at an edge
_MOST_SCORES = 2**19  # for all guesses about keys together
_TOO_WIDE = 1 / 8  # a bound of this share of the row's size would let anything fit


@dataclass(frozen=True)
class Guess:
    words: str  # what the kernel does, such as "ignores softcap"
    keys: range = range(0)  # the positions that it is about
    times: int = 1  # how often it counts each of those
    alike: int = 0  # other keys that the output cannot tell from a single one


@dataclass(frozen=True, eq=False)
class Row:
    """One query and head, with the `got` part of an answer: its "out" or its "lse"."""

    call: Call
    token: int
    head: int
    output: str
    got: Tensor

    @cached_property
    def request(self) -> int:
        return int((self.call.query_starts[1:] <= self.token).sum())

    @cached_property
    def query(self) -> int:
        return self.token - int(self.call.query_starts[self.request])

    @cached_property
    def length(self) -> int:
        return int(self.call.context_lens[self.request])

    @cached_property
    def position(self) -> int:
        return self.length - int(self.call.counts[self.request]) + self.query

    @property
    def kv_head(self) -> int:
        return self.head * self.call.k_cache.shape[2] // self.call.q.shape[1]

    @cached_property
    def slots(self) -> Tensor:
        """Of the context, and of a few positions after it."""
        call, (blocks, block) = self.call, self.call.k_cache.shape[:2]
        end = min(self.length + _BEYOND, call.block_table.shape[1] * block)
        valid = replace(call, block_table=call.block_table.clamp(0, blocks - 1))
        return valid.slots(torch.tensor(self.request), torch.arange(end, device=call.q.device))

    @cached_property
    def counted(self) -> Tensor:
        """How often each position should count: once or never."""
        return self.mask(self.call).double()

    def mask(self, call: Call) -> Tensor:
        keys = torch.arange(len(self.slots), device=call.q.device)
        return call.sees(self.position - keys) & (keys < self.length)

    def operands(self, call: Call, kv_head: int) -> tuple[Tensor, Tensor, Tensor]:
        heads = slice(kv_head, kv_head + 1)
        one = replace(call, k_cache=call.k_cache[:, :, heads], v_cache=call.v_cache[:, :, heads])
        k, v = (part[0].nan_to_num(0, 0, 0) for part in one.gathered(self.slots))
        return call.q[self.token, self.head].double()[None], k, v

    def scoring(self, call: Call, counted: Tensor) -> Scoring:
        """`counted` has a row for each guess."""
        distance = self.position - torch.arange(len(self.slots), device=counted.device)
        head, length = (counted.new_tensor(n).long() for n in (self.head, self.length))
        how = call.scoring(head, distance, counted > 0, length)
        return replace(how, bias=counted.clamp(min=1).log() + (0 if how.bias is None else how.bias))

    def answer(self, call: Call, counted: Tensor, kv_head: int | None = None) -> Answer:
        q, k, v = self.operands(call, self.kv_head if kv_head is None else kv_head)
        return attend(q.expand(len(counted), -1), k, v, self.scoring(call, counted), call.precision)

    @cached_property
    def right(self) -> Answer:
        return self.answer(self.call, self.counted[None])

    def scores(self, counted: Tensor) -> Tensor:
        q, k, _ = self.operands(self.call, self.kv_head)
        return self.scoring(self.call, counted[None]).scores(self.call.scale * q @ k.mT)[0]

    def weights(self, counted: Tensor) -> Tensor:
        """Of each position, if it is counted so often."""
        return self.scores(counted).softmax(-1)[: len(counted)]

    @cached_property
    def unmasked_scores(self) -> Tensor:
        return self.scores(torch.ones_like(self.counted))[: len(self.counted)]

    @cached_property
    def pulls(self) -> Tensor:
        """The way in which more weight on each key would move the output."""
        return self.operands(self.call, self.kv_head)[2] - self.right.out

    def keys_like(self, key: int) -> Tensor:
        """The mask of those whose loss or gain would look much the same."""
        scores = self.unmasked_scores
        alike = ((scores - scores[key]).abs() < 1 / 2) & (self.counted == self.counted[key])
        if self.output == "out":
            alike &= torch.cosine_similarity(self.pulls, self.pulls[key], eps=1e-300) > 0.99
        return alike

    def fits(self, answer: Answer) -> Tensor:
        """For each of the answer's rows."""
        if self.output == "lse":
            return ((self.got - answer.lse).abs() <= answer.lse_error) & (answer.lse_error < 1 / 8)
        size = answer.out.abs().amax(-1).maximum(self.right.out.abs().max())
        sharp = answer.out_error.amax(-1) <= _TOO_WIDE * size + 2.0**-20
        return ((self.got - answer.out).abs() <= answer.out_error).all(-1) & sharp


def guesses(row: Row, by_id: bool) -> list[Guess]:
    """At most two that fit, the likelier first. With `by_id`, the table holds sparse MLA's ids."""
    if not row.length or not row.got.isfinite().all():
        return []
    return list(itertools.islice(_causes(row, by_id), 2)) or list(_scaled(row))


def _causes(row: Row, by_id: bool) -> Iterator[Guess]:
    yield from _skipped_ids(row) if by_id else ()
    yield from _ignored(row, ("softcap", "alibi", "sinks", "k_scale", "v_scale"))
    for other in range(row.call.k_cache.shape[2]):
        if other != row.kv_head and row.fits(row.answer(row.call, row.counted[None], other)):
            yield Guess(f"reads KV head {other}, not {row.kv_head}")
    if (sinks := row.call.sinks) is not None:
        twice = replace(row.call, sinks=sinks.double() + math.log(2))
        if row.fits(row.answer(twice, row.counted[None])):
            yield Guess("counts its sink twice")
    yield from (guess for guess in _other_keys(row) if not by_id or guess.times != 1)
    yield from _ignored(row, ("window", "causal"))
    yield from () if by_id else _other_requests(row)


def _fits_table(row: Row, table: Tensor, lengths: Tensor) -> bool:
    other = replace(row, call=replace(row.call, block_table=table, context_lens=lengths))
    return bool(other.fits(other.right))


def _other_requests(row: Row) -> Iterator[Guess]:
    table = row.call.block_table
    for other in sorted({0, max(row.request - 1, 0), row.request + 1} - {row.request, len(table)}):
        if _fits_table(row, table[other].expand_as(table), row.call.context_lens):
            yield Guess(f"reads the blocks of request {other}, not {row.request}")


def _skipped_ids(row: Row) -> Iterator[Guess]:
    table, lengths = row.call.block_table, row.call.context_lens
    for key in {0, len(row.call.k_cache) - 1} if row.length < table.shape[1] else ():
        if _fits_table(row, table.masked_fill(table < 0, key), lengths * 0 + table.shape[1]):
            yield Guess(f"takes the id -1 for key {key}")


def _ignored(row: Row, options: tuple[str, ...]) -> Iterator[Guess]:
    for name in options:
        if (given := getattr(row.call, name)) is not None:
            change: dict[str, bool | None] = {name: not given if name == "causal" else None}
            call = replace(row.call, **change)  # type: ignore[arg-type]
            if row.fits(row.answer(call, row.mask(call).double()[None])):
                words = "is not causal" if call.causal < row.call.causal else f"ignores {name}"
                yield Guess(words)


def _likeliest(row: Row) -> list[int]:
    """The keys whose loss or gain would bring the output nearest to what it is."""
    error, pulls = row.got - row.right.out[0], row.pulls
    weights = (row.unmasked_scores - row.right.lse).clamp(max=600).exp()
    # One more count of a key moves the output by w / (1 + w) of its pull, and one fewer likewise.
    changes = torch.stack([weights, -weights * row.counted])
    steps = changes / (1 + changes)
    misses = (steps**2 * pulls.square().sum(-1) - 2 * steps * (pulls @ error)).nan_to_num(math.inf)
    return misses.amin(0).argsort(stable=True)[:_LIKELIEST].tolist()


def _suspects(row: Row, seen: range) -> list[int]:
    """The likeliest keys, and those at the edges."""
    likeliest = _likeliest(row) if row.output == "out" else []
    edges = [seen[-1], seen.stop, seen.start, seen.start - 1, row.length - 1, row.length]
    for tile in (row.call.k_cache.shape[1], 16, 32, 64, 128, 512):
        first, last = seen.start // tile * tile, seen[-1] // tile * tile
        edges += [last, last + tile - 1, first, first + tile - 1]
    return [
        key for key in dict.fromkeys(edges[:4] + likeliest + edges) if 0 <= key < len(row.slots)
    ]


def _other_keys(row: Row) -> Iterator[Guess]:
    visible = row.counted.nonzero().flatten()
    seen = range(int(visible[0]), int(visible[-1]) + 1)
    suspects, tried = _suspects(row, seen), []
    for key in suspects:
        one = range(key, key + 1)
        tried += [(one, 0), (one, 2)] if key in seen else [(one, 1)]
    for key in suspects:
        if key in seen:
            tried += [(range(key, seen.stop), 0), (range(seen.start, key + 1), 0)]
        else:
            tried += [
                (range(key, seen.start) if key < seen.start else range(seen.stop, key + 1), 1)
            ]
    tried = [one for one in dict.fromkeys(tried) if one != (seen, 0)]
    tried = tried[: max(_MOST_SCORES // len(row.slots), 12)]
    counted = row.counted.repeat(len(tried), 1)
    for changed, (keys, times) in zip(counted, tried, strict=True):
        changed[keys.start : keys.stop] = times
    words = ("misses {}", "sees {} and should not", "counts {} twice")
    named = torch.zeros_like(row.counted, dtype=torch.bool)
    for fits, (keys, times) in zip(row.fits(row.answer(row.call, counted)), tried, strict=True):
        if not fits or named[keys.start : keys.stop].any():
            continue
        if keys[1:]:
            named[keys.start : keys.stop] = True
            yield Guess(words[times], keys, times)
        else:
            named |= (alike := row.keys_like(keys.start))
            others = len(set(row.slots[alike].tolist()) - {int(row.slots[keys.start])})
            yield Guess(words[times], keys, times, others)


def _scaled(row: Row) -> Iterator[Guess]:
    right = row.right
    if row.output == "lse":
        if row.fits(right._replace(lse=right.lse / math.log(2), lse_error=2 * right.lse_error)):
            yield Guess("gives its lse in base 2")
    elif not row.got.any():
        yield Guess("writes zeros")
    elif right.out.count_nonzero() > 1:
        factor = float((row.got * right.out).sum() / right.out.square().sum())
        scaled = right._replace(out=right.out * factor, out_error=right.out_error * abs(factor))
        if row.fits(scaled):
            yield Guess(f"scales its output by {factor:.4g}")
