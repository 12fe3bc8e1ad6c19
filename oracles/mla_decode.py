"""`paged_attention` with one KV head, whose values are the first 512 elements of its keys."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from kernelfuzz._core.case import Args
from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.verdict import Range
from kernelfuzz.oracles import _attention_terms, _paged
from kernelfuzz.oracles._attention_terms import LATENT


@dataclass(frozen=True, kw_only=True)
class MlaContract(_attention_terms.PagedContract):
    def excludes(self, args: Args) -> str | None:
        cache, empty = args["cache"], (args["context_lens"] == 0).any()
        return self.spares_table(args, len(cache)) or self.spares(empty, cache)


def as_paged(args: Args) -> _paged.Call:
    q, keys = args["q"], args["cache"][:, :, None]
    starts = torch.arange(len(q) + 1, device=q.device) * q.shape[1]
    rest = {name: value for name, value in args.items() if name not in ("q", "cache")}
    return _paged.Call(q.flatten(0, 1), keys, keys[..., :LATENT], starts, **rest)


def check(args: Args) -> None:
    if not args["q"].shape[1]:
        raise SetupError("n cannot be 0")
    _attention_terms.check(as_paged(args))


def ranges(args: Args, contract: MlaContract) -> Iterator[Range]:
    return _paged.ranges(as_paged(args), args["q"].shape[:-1], contract.empty_rows == "ignored")
