"""The inputs that attention takes, and the terms that its operations share."""

from dataclasses import dataclass
from typing import Literal, get_args

import torch

from kernelfuzz._core.case import Args, bits, expect_input
from kernelfuzz._core.contract import Contract, term
from kernelfuzz._core.errors import SetupError
from kernelfuzz.oracles._paged import Call, used_slots

DTYPES = (torch.bfloat16, torch.float16)
FP8_CACHE = torch.float8_e4m3fn
LATENT, LATENT_KEY = 512, 576  # the elements of MLA's values, and of its keys
# Of an operand, also once it is scaled. Sums of such products are far from fp32's largest value.
LARGEST = {torch.float16: 2.0**15, torch.bfloat16: 2.0**40, FP8_CACHE: 448.0}
# Of scale·Σ|q·k|. A kernel that subtracts its maximum in a fused multiply-add is left with that
# number's rounding error in the exponent, which would overflow not far beyond this.
LARGEST_SCORE = 2.0**22

EmptyRows = Literal["none", "ignored", "zero"]


def check_scales(contract: Contract) -> None:
    """With only one, no case would have an FP8 cache, and the run would pass without saying so."""
    if ("k_scale" in contract.options) != ("v_scale" in contract.options):
        raise SetupError("the options k_scale and v_scale come together, so list both")


def _weaker(one: EmptyRows, other: EmptyRows) -> EmptyRows:
    return min(one, other, key=get_args(EmptyRows).index)


@dataclass(frozen=True, kw_only=True)
class AttentionContract(Contract):
    # A query that sees no key never comes, or may get anything, or gets 0 and an lse of -inf.
    empty_rows: EmptyRows = term("none", _weaker)  # noqa: RUF009 (it is a field)
    # A slot that no query sees may hold anything, and not only large finite values.
    nan_padding: bool = False

    def spares(self, has_empty_rows: torch.Tensor, *caches: torch.Tensor) -> str | None:
        if self.empty_rows == "none" and has_empty_rows:
            return "the contract takes no query that sees no key"
        if not self.nan_padding and not all(map(_is_tame, caches)):
            return "the contract takes no NaN or huge value in unused slots"
        return None


@dataclass(frozen=True, kw_only=True)
class PagedContract(AttentionContract):
    # Table entries past a context may be anything, not only the id of some poisoned block.
    wild_unused_ids: bool = False

    def spares_table(self, args: Args, blocks: int) -> str | None:
        table = args["block_table"]
        if not self.wild_unused_ids and ((table < 0) | (table >= blocks)).any():
            return "the contract takes only valid block ids, also past a context"
        return None


def _is_tame(cache: torch.Tensor) -> bool:
    if cache.dtype == FP8_CACHE:
        return not ((bits(cache) & 0x7F) == 0x7F).any()
    largest = bits(torch.tensor(LARGEST[cache.dtype], dtype=cache.dtype))
    return not cache.numel() or bool((bits(cache) & 0x7FFF).max() <= largest)


def check(call: Call) -> None:
    (heads, size), (block, groups) = call.q.shape[1:], call.k_cache.shape[1:3]
    if 0 in (heads, size, block, groups) or heads % groups:
        raise SetupError("none of H, D, P and G can be 0, and G has to divide H")
    for name in ("scale", "softcap", "k_scale", "v_scale"):
        if (value := getattr(call, name)) is not None and not 2.0**-30 <= value <= 2.0**30:
            raise SetupError(f"{name} is {value}, but should be positive, from 2⁻³⁰ to 2³⁰")
    lengths = call.context_lens
    fits = (lengths >= call.counts) | (lengths == 0)
    expect_input("context_lens", lengths, fits, "it has to hold the request's queries")
    if (call.sinks is not None) + (call.alibi is not None) + call.return_lse > 1:
        raise SetupError("sinks, alibi and return_lse exclude each other")
    if call.alibi is not None and not call.causal:
        raise SetupError("alibi needs causal attention")
    fp8 = call.k_cache.dtype == FP8_CACHE
    if not fp8 and call.k_cache.dtype != call.q.dtype:
        raise SetupError("the caches should have q's dtype, or be e4m3fn")
    if {call.k_scale is not None, call.v_scale is not None} != {fp8}:
        raise SetupError("e4m3fn caches need k_scale and v_scale, and no others take them")
    _check_sizes(call)


def _check_sizes(call: Call) -> None:
    largest, used = LARGEST[call.q.dtype], used_slots(call)
    k_scale, v_scale = call.k_scale or 1, call.v_scale or 1
    q = call.q.float().abs()
    k = call.k_cache[used].float().abs_().mul_(k_scale)
    v = call.v_cache[used].float().abs_().mul_(v_scale)
    scaled = q * max(1, call.scale, call.scale * k_scale)
    for name, sizes in (("q, also when scaled,", scaled), ("a key", k), ("a value", v)):
        if sizes.numel() and not sizes.max() <= largest:
            rule = f"should be at most {largest:g} in size"
            raise SetupError(f"{name} {rule} where it is used, but is {sizes.max():g}")
    if q.numel() and k.numel():
        lanes = k.amax(0).repeat_interleave(q.shape[1] // k.shape[1], 0)
        if call.scale * (q * lanes).sum(-1).max() > LARGEST_SCORE:
            raise SetupError(f"a score could be over {LARGEST_SCORE:g} in size")
