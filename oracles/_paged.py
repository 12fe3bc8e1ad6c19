"""Attention over a paged cache. The other attention operations are special cases of this call."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from kernelfuzz._core.verdict import Range
from kernelfuzz.oracles._attention import Answer, Precision, Scoring, attend
from kernelfuzz.oracles._ranking import row_chunks

_WORKING_COPIES = 4  # so that a chunk of queries holds 2²¹ scores


@dataclass(frozen=True, eq=False)
class Call:
    """The arguments of `paged_attention`. The values may be narrower than the keys."""

    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    query_starts: Tensor
    context_lens: Tensor
    block_table: Tensor
    scale: float
    window: int | None = None
    causal: bool = True
    softcap: float | None = None
    alibi: Tensor | None = None
    sinks: Tensor | None = None
    k_scale: float | None = None
    v_scale: float | None = None
    splits: int | None = None
    return_lse: bool = False

    @cached_property
    def counts(self) -> Tensor:
        """Each request's queries."""
        return self.query_starts.diff().long()

    @cached_property
    def first_keys(self) -> Tensor:
        """For each request, the first position that one of its queries sees, or else its length."""
        lengths = self.context_lens.long()
        first = (lengths - self.counts - self.window + 1) if self.window else lengths * 0
        return torch.where(self.counts > 0, first.clamp(min=0), lengths)

    @property
    def precision(self) -> Precision:
        fp8 = self.k_cache.itemsize == 1
        return Precision(self.q.dtype, fp8, self.k_scale or 1, self.v_scale or 1)

    def sees(self, distance: Tensor) -> Tensor:
        """`distance` is a query's position less a key's."""
        near = distance.abs() < (self.window or math.inf)
        return near & (distance >= 0) if self.causal else near

    def slots(self, requests: Tensor, positions: Tensor) -> Tensor:
        block = self.k_cache.shape[1]
        return self.block_table[requests, positions // block].long() * block + positions % block

    def gathered(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """The real keys and values in these slots, as [..., G, slots, D]."""

        def real(cache: Tensor, factor: float | None) -> Tensor:
            stored = cache[slots // cache.shape[1], slots % cache.shape[1]].transpose(-3, -2)
            wide = stored.to(torch.float64, memory_format=torch.contiguous_format)
            return wide if factor is None else wide.mul_(factor)

        return real(self.k_cache, self.k_scale), real(self.v_cache, self.v_scale)

    def scoring(self, heads: Tensor, distance: Tensor, seen: Tensor, length: Tensor) -> Scoring:
        """For queries of these `heads`, in a context of this `length`."""
        sinks = None if self.sinks is None else self.sinks.double()[heads]
        if self.alibi is None:
            return Scoring(self.scale, seen, self.softcap, sinks=sinks)
        slopes = self.alibi.double()[heads]
        return Scoring(self.scale, seen, self.softcap, -slopes * distance, slopes * length, sinks)


def used_slots(call: Call) -> Tensor:
    """[blocks, P]: the mask of the slots that some query sees."""
    first, counts = call.first_keys, call.context_lens - call.first_keys
    requests = torch.repeat_interleave(counts)
    positions = torch.arange(len(requests), device=first.device)
    positions += (first + counts - counts.cumsum(0))[requests]
    used = torch.zeros(call.k_cache.shape[:2], dtype=torch.bool, device=first.device)
    used.view(-1)[call.slots(requests, positions)] = True
    return used


def _alike(call: Call) -> Iterator[tuple[Tensor, int, int]]:
    """Requests of which none has twice another's queries or keys, as many as fit in memory, with
    the most queries and keys among them. A GPU would spend its time on launches for each."""
    queries, keys = torch.stack([call.counts, call.context_lens - call.first_keys]).tolist()
    classes = defaultdict(list)
    for request in (request for request, length in enumerate(keys) if length):
        classes[queries[request].bit_length(), keys[request].bit_length()].append(request)
    per_key = call.q.shape[1] + math.prod(call.v_cache.shape[2:])
    for (_, bits), members in classes.items():
        for some in (members[part] for part in row_chunks(len(members), per_key << bits)):
            requests = torch.tensor(some)[:, None].to(call.q.device, non_blocking=True)
            yield requests, max(queries[one] for one in some), max(keys[one] for one in some)


def _without_idle_lanes(call: Call) -> Call:
    """A lane in which every query is 0 adds to no score, and most families have many."""
    lanes = (call.q != 0).flatten(0, 1).any(0).nonzero().flatten()
    if 2 * len(lanes) > call.q.shape[2]:
        return call
    return replace(call, q=call.q[..., lanes], k_cache=call.k_cache[..., lanes])


def answer(call: Call) -> Answer:
    """A query that sees no key gets 0, and an lse of -inf. Memory is linear in the keys."""
    (tokens, heads, _), (groups, width) = call.q.shape, call.v_cache.shape[2:]
    call, device, ratio = _without_idle_lanes(call), call.q.device, heads // groups
    out = torch.zeros(2, tokens, heads, width, dtype=torch.float64, device=device)
    lse = torch.zeros(2, tokens, heads, dtype=torch.float64, device=device)
    whole = Answer(out[0], out[1], lse[0].fill_(-math.inf), lse[1])
    for requests, most_queries, most_keys in _alike(call):
        counts, first = call.counts[requests], call.first_keys[requests]
        lengths = call.context_lens[requests]
        # A shorter request repeats its last key, which is masked, and its last query.
        positions = first + torch.arange(most_keys, device=device)
        k, v = call.gathered(call.slots(requests, positions.minimum(lengths - 1)))
        steps = torch.arange(most_queries, device=device).minimum(counts - 1)
        for part in row_chunks(steps.shape[1], _WORKING_COPIES * heads * positions.numel()):
            # From here on the axes are request, KV head, query and head within the group, and key.
            rows = steps[:, part].repeat_interleave(ratio, 1)[:, None]
            token = call.query_starts[requests][..., None] + rows
            head = torch.arange(heads, device=device).view(groups, ratio)
            head = head.repeat(1, rows.shape[-1] // ratio)
            length, key = lengths[..., None, None], positions[:, None, None]
            distance = ((lengths - counts)[..., None] + rows)[..., None] - key
            seen = call.sees(distance) & (key < length)
            how = call.scoring(head[..., None], distance, seen, length)
            found = attend(call.q[token, head].double(), k, v, how, call.precision)
            for into, values in zip(whole, found, strict=True):
                into[token, head] = values
    return whole


def ranges(call: Call, rows: torch.Size, ignores_empty_rows: bool) -> Iterator[Range]:
    """`rows` is the shape of the lse."""
    out, out_error, lse, lse_error = answer(call)
    if ignores_empty_rows:
        out.masked_fill_(lse.isneginf()[..., None], math.nan)
        lse.masked_fill_(lse.isneginf(), math.nan)
    out, out_error = (part.view(*rows, out.shape[-1]) for part in (out, out_error))
    yield Range("out", out - out_error, out + out_error)
    if call.return_lse:
        yield Range("lse", (lse - lse_error).view(rows), (lse + lse_error).view(rows))
