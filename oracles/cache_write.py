"""cache[slot // P, slot % P] = token, or token / scale in FP8. No other byte changes."""

from dataclasses import dataclass

import torch

from kernelfuzz._core.case import Args, bits, expect_input
from kernelfuzz._core.contract import Contract
from kernelfuzz._core.errors import SetupError
from kernelfuzz.oracles._attention_terms import check_scales
from kernelfuzz.oracles.formats import ROUNDOFF

E4M3 = torch.float8_e4m3fn
E4M3_MAX = 448
SCALES = ("k_scale", "v_scale")


@dataclass(frozen=True, kw_only=True)
class WriteContract(Contract):
    reserved_slot: int | None = None  # 0 or True: padding has slot 0, and no slot is negative
    nan_padding: bool = False  # padding tokens and the caches may hold NaN

    def __post_init__(self) -> None:
        if self.reserved_slot not in (None, -1, 0, True):
            raise SetupError(f"reserved_slot is {self.reserved_slot}, but only slot 0 can be that")
        check_scales(self)

    @property
    def padding_slot(self) -> int:
        return -1 if self.reserved_slot is False or self.reserved_slot in (None, -1) else 0

    def is_live(self, slots: torch.Tensor) -> torch.Tensor:
        return slots > self.padding_slot

    def excludes(self, args: Args) -> str | None:
        slots = args["slots"]
        if self.padding_slot == 0 and (slots < 0).any():
            return "a slot is -1, but the contract pads with its reserved_slot"
        if self.padding_slot != 0 and (slots == 0).sum() > 1:
            return "several tokens have slot 0, and the contract has no reserved_slot"
        for name in ("k", "v"):
            finite = args[name].isfinite().flatten(1).all(1)
            if not finite[self.is_live(slots)].all():
                return "a token in slot 0 holds NaN, and the contract has no reserved_slot"
            if not (self.nan_padding or (finite.all() and not _has_nan(args[f"{name}_cache"]))):
                return "padding holds NaN, and the contract has no nan_padding"
        return None


def _has_nan(cache: torch.Tensor) -> bool:
    return bool((bits(cache) & 0x7F == 0x7F if cache.dtype == E4M3 else cache.isnan()).any())


def check(args: Args) -> None:
    k, cache, slots = args["k"], args["k_cache"], args["slots"]
    if 0 in cache.shape:
        raise SetupError("a cache needs at least one block, position, head and element")
    if cache.dtype not in (k.dtype, E4M3):
        raise SetupError("the caches should have the dtype of k, or else float8_e4m3fn")
    if any((name in args) != (cache.dtype == E4M3) for name in SCALES):
        raise SetupError("k_scale and v_scale go with FP8 caches, and only with those")
    live = slots > 0  # slot 0 may stand for padding
    if len(slots[live].unique()) < live.sum():
        raise SetupError("slots holds a slot twice")
    for name in ("k", "v"):
        expect_input(
            name, args[name], args[name].isfinite() | ~live[:, None, None], "should be finite"
        )


def quotient_error(dtype: torch.dtype) -> float:
    """Relative to token / scale, before that is rounded to FP8.

    A GPU's quick division, or a product with the reciprocal, costs at most eight roundings of fp32
    with that of the scale. Keeping the quotient in the tokens' dtype, as torch's `k / scale` does,
    costs one rounding of that dtype.
    """
    return 8 * ROUNDOFF + torch.finfo(dtype).eps / 2


def stored(tokens: torch.Tensor, scale: float | None) -> tuple[torch.Tensor, torch.Tensor]:
    """The lowest and the highest value that a cache may hold for each element.

    Rounding is monotonic, so these are the rounded ends of the quotient's own range. They differ
    only near a midpoint, where FP8 may thus go either way.
    """
    if scale is None:
        return tokens, tokens
    quotient = tokens.double() / scale
    error = quotient_error(tokens.dtype) * quotient.abs()
    return _saturated(quotient - error), _saturated(quotient + error)


def _saturated(values: torch.Tensor) -> torch.Tensor:
    return values.clamp(-E4M3_MAX, E4M3_MAX).to(E4M3)


def holds(held: torch.Tensor, low: torch.Tensor, high: torch.Tensor) -> torch.Tensor:
    """A copy has to keep every bit, while FP8 is compared by value."""
    if held.dtype != E4M3:
        return bits(held) == bits(low)
    return (held.float() >= low.float()) & (held.float() <= high.float())


@dataclass(frozen=True)
class Written:
    """What a call did to one cache, whose slots lie along one axis here."""

    name: str  # "k" or "v"
    before: torch.Tensor  # [blocks·P, G, D]
    after: torch.Tensor
    tokens: torch.Tensor  # [L], the numbers of those that are not padding
    slots: torch.Tensor  # [L], theirs
    low: torch.Tensor  # [L, G, D]
    high: torch.Tensor
    wrong: torch.Tensor  # [L, G, D], the elements that are not as they should be
    stray: torch.Tensor  # [blocks·P], the slots that changed although no token goes there


def written(name: str, args: Args, after: torch.Tensor, contract: WriteContract) -> Written:
    before, after = args[f"{name}_cache"].flatten(0, 1), after.flatten(0, 1)
    tokens = contract.is_live(args["slots"]).nonzero().flatten()
    slots = args["slots"][tokens]
    low, high = stored(args[name][tokens], args.get(f"{name}_scale"))
    wrong = ~holds(bits(after)[slots].view(after.dtype), low, high)
    changed = (bits(after) != bits(before)).flatten(1).any(1)
    stray = changed.index_fill(0, slots, False)
    return Written(name, before, after, tokens, slots, low, high, wrong, stray)
