"""Smaller calls of paged attention, where dropping positions of one axis would not be legal."""

from collections.abc import Iterator

import torch

from kernelfuzz._core.callbacks import Callback
from kernelfuzz._core.case import Args, bits

_CACHES = ("k_cache", "v_cache", "cache")
_LONG_CONTEXT = 256


def _block(args: Args) -> int:
    return int(next(args[name] for name in _CACHES if name in args).shape[1])


def _selected(args: Args, names: tuple[str, ...], dim: int, index: torch.Tensor) -> Args:
    given = (name for name in names if name in args)
    return {n: bits(args[n]).index_select(dim, index).view(args[n].dtype) for n in given}


def _with_heads(args: Args, groups: torch.Tensor, heads: torch.Tensor) -> Args:
    per_head = _selected(args, ("alibi", "sinks"), 0, heads)
    return {**args, "q": args["q"][:, heads], **per_head, **_selected(args, _CACHES, 2, groups)}


def _heads_by_group(args: Args) -> torch.Tensor:
    return torch.arange(args["q"].shape[1]).view(args["k_cache"].shape[2], -1)


def fewer_kv_heads(args: Args, index: torch.Tensor) -> Iterator[Args]:
    yield _with_heads(args, index, _heads_by_group(args)[index].flatten())


def fewer_heads(args: Args, index: torch.Tensor) -> Iterator[Args]:
    """Each KV head that is left has to keep as many query heads as the others."""
    heads = _heads_by_group(args)
    groups, counts = torch.unique(index // heads.shape[1], return_counts=True)
    if (counts == counts[0]).all():
        yield _with_heads(args, groups, index)
    places, each = torch.unique(index % heads.shape[1]), len(index) // len(heads)
    for kept in (places[:each], places[-each:]) if each else ():
        yield _with_heads(args, torch.arange(len(heads)), heads[:, kept].flatten())


def fewer_queries(args: Args, index: torch.Tensor, keep: Callback) -> Iterator[Args]:
    """The last query that is left keeps its position, if the context then ends with it."""
    kept = keep(args, index)
    ends = args["query_starts"][1:] if "query_starts" in args else args["q"].shape[1]
    last = (
        index[(kept["query_starts"][1:] - 1).clamp(min=0)] if "query_starts" in args else index[-1]
    )
    lengths = args["context_lens"]
    shorter = (lengths - (ends - 1 - last)).clamp(lengths * 0, lengths).to(lengths.dtype)
    yield {**kept, "context_lens": shorter}
    yield kept


def _repaged(args: Args, block: int, dropped: int = 0) -> Args:
    """The same contexts in blocks of another size, each without so many of its first keys.

    The blocks come in order. What followed a context still does, and then the dropped keys."""
    table, lengths = args["block_table"], args["context_lens"]
    blocks, old = next(args[name] for name in _CACHES if name in args).shape[:2]
    lengths = (lengths - dropped).clamp(min=0)
    entries = max(-(-int(lengths.max()) // block), 1)
    positions = (torch.arange(entries * block) + dropped) % (table.shape[1] * old)
    slots = table[:, positions // old].clamp(0, blocks - 1) * old + positions % old
    live = torch.arange(entries) * block < lengths.clamp(min=1)[:, None]
    slots = slots.view(len(table), entries, block)[live]
    caches = {
        name: bits(args[name]).flatten(0, 1)[slots].view(args[name].dtype)
        for name in _CACHES
        if name in args
    }
    table = (live.flatten().cumsum(0) - 1).view_as(live).to(table.dtype)
    return {**args, **caches, "context_lens": lengths, "block_table": table}


def _has_keys(args: Args) -> bool:
    return bool(args["context_lens"].any())


def smaller_blocks(args: Args, index: torch.Tensor, keep: Callback) -> Iterator[Args]:
    if _has_keys(args):
        yield _repaged(args, len(index))
    yield keep(args, index)


def fewer_blocks(args: Args, index: torch.Tensor, keep: Callback) -> Iterator[Args]:
    """No server gives a request one block twice, but a long context is far smaller that way."""
    kept = keep(args, index)
    table, lengths = kept["block_table"], kept["context_lens"]
    entries = torch.arange(table.shape[1])
    live = entries * _block(args) < lengths[:, None]
    ids = torch.where(live, table, -1 - entries).sort().values
    if (ids.diff() != 0).all() or lengths.max() > _LONG_CONTEXT:
        yield kept


def _fewer_values(args: Args) -> Iterator[Args]:
    """A fault that needs a long context keeps its keys, but only one of them needs a value.

    In a short one, a lost key without a value would still show in the sum of the weights."""
    name = "v_cache" if "v_cache" in args else "cache"
    values = bits(args[name]).flatten(0, 1)
    slots = values.flatten(1).any(1).nonzero().flatten()
    for half in slots.chunk(2) if len(slots) > 1 else ():
        yield {
            **args,
            name: values.index_fill(0, half, 0).view(args[name].dtype).view_as(args[name]),
        }


def simpler(args: Args) -> Iterator[Args]:
    """With caches of q's dtype, with blocks in order, without the first keys, or with zeros."""
    if "k_scale" in args:
        rest = {name: value for name, value in args.items() if name not in ("k_scale", "v_scale")}
        real = {f"{n}_cache": args[f"{n}_cache"].float() * args[f"{n}_scale"] for n in "kv"}
        yield rest | {name: cache.to(args["q"].dtype) for name, cache in real.items()}
    if _has_keys(args):
        longest = int(args["context_lens"].max())
        for dropped in dict.fromkeys((0, longest - 1, longest // 2, longest // 4, 1)):
            yield _repaged(args, _block(args), dropped)
        yield from _fewer_values(args) if longest > _LONG_CONTEXT else ()
