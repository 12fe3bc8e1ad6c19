"""softmax(scale·q·k)·v over a paged cache, where a request's n queries are its last n positions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kernelfuzz._core.case import Args
from kernelfuzz._core.contract import overlap, term
from kernelfuzz._core.verdict import Range
from kernelfuzz.oracles import _attention_terms, _paged


@dataclass(frozen=True, kw_only=True)
class PagedAttentionContract(_attention_terms.PagedContract):
    # How many queries a request may have; () means any number.
    query_lens: Sequence[int] = term((), overlap("query_lens"))

    def __post_init__(self) -> None:
        _attention_terms.check_scales(self)

    def excludes(self, args: Args) -> str | None:
        counts = args["query_starts"].diff()
        if self.query_lens and any(n not in self.query_lens for n in counts.tolist()):
            return "the contract narrows query_lens"
        empty = ((counts > 0) & (args["context_lens"] == 0)).any()
        caches = args["k_cache"], args["v_cache"]
        return self.spares_table(args, len(caches[0])) or self.spares(empty, *caches)


def as_paged(args: Args) -> _paged.Call:
    return _paged.Call(**args)


def check(args: Args) -> None:
    _attention_terms.check(as_paged(args))


def ranges(args: Args, contract: PagedAttentionContract) -> Iterator[Range]:
    return _paged.ranges(as_paged(args), args["q"].shape[:-1], contract.empty_rows == "ignored")
