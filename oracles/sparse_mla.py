"""`mla_decode` in which each token sees just the keys that its ids name."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from kernelfuzz._core.case import Args, expect_input
from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.verdict import Range
from kernelfuzz.oracles import _attention_terms, _paged
from kernelfuzz.oracles._attention_terms import LATENT, LATENT_KEY


@dataclass(frozen=True, kw_only=True)
class SparseContract(_attention_terms.AttentionContract):
    def excludes(self, args: Args) -> str | None:
        return self.spares((args["ids"] < 0).all(1).any(), args["kv"])


def as_paged(args: Args) -> _paged.Call:
    """Each token is a request, and its ids are a table of blocks that hold one key each."""
    q, ids, keys = args["q"], args["ids"], args["kv"][:, None, None]
    table = ids.gather(1, (ids < 0).byte().argsort(dim=1, stable=True))
    starts, lengths = torch.arange(len(q) + 1, device=q.device), (ids >= 0).sum(1)
    rest = {name: value for name, value in args.items() if name not in ("q", "kv", "ids")}
    return _paged.Call(q, keys, keys[..., :LATENT], starts, lengths, table, **rest)


def check(args: Args) -> None:
    if args["q"].shape[2] not in (LATENT, LATENT_KEY) or 0 in (
        len(args["kv"]),
        args["ids"].shape[1],
    ):
        raise SetupError(f"D should be {LATENT} or {LATENT_KEY}, and neither N nor k can be 0")
    ids = args["ids"].sort().values
    distinct = (ids[:, 1:] != ids[:, :-1]) | (ids[:, 1:] < 0)
    expect_input("sorted, ids", ids[:, 1:], distinct, "its row has that id already")
    _attention_terms.check(as_paged(args))


def ranges(args: Args, contract: SparseContract) -> Iterator[Range]:
    return _paged.ranges(as_paged(args), args["q"].shape[:-1], contract.empty_rows == "ignored")
