"""For each token: S ← eᵍ·S; u = beta·(v - S·k); S ← S + u·kᵀ; out = scale·S·q."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import frexp, inf, nan

import torch
from torch import Tensor

from kernelfuzz._core.case import Args, dtype_name, expect_input
from kernelfuzz._core.errors import SetupError, Skip
from kernelfuzz._core.verdict import Range
from kernelfuzz.oracles._delta_rule import Precision, Tokens, solve
from kernelfuzz.oracles._sequences import (
    DTYPES,
    SequenceContract,
    check_slots,
    named_slots,
    state_range,
)
from kernelfuzz.oracles._steps import stored
from kernelfuzz.oracles.formats import FLOATS, UNDERFLOW

LARGEST = 2.0**15  # of any input
LARGEST_ENTRY = 32  # of a lookup table
L2NORM_EPS = 1e-6
_LONGEST = 8192  # the verdict has matrices of tokens by tokens
_AT_ONCE = 2**23  # elements of those


@dataclass(frozen=True, kw_only=True)
class DeltaContract(SequenceContract):
    state_dtypes: Sequence[torch.dtype] = (torch.float32,)
    channel_gates: bool = False  # g may also be [T, Hv, K], as in KDA

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.state_dtypes or not {*self.state_dtypes} <= {*FLOATS}:
            raise SetupError("state_dtypes should list some of float32, bfloat16 and float16")

    def excludes(self, args: Args) -> str | None:
        if (dtype := args["states"].dtype) not in self.state_dtypes:
            return f"the contract's state_dtypes lack {dtype_name(dtype)}"
        if args["g"].ndim == 3 and not self.channel_gates:
            return "g has a gate for each channel, and the contract has no channel_gates"
        return super().excludes(args)


def check(args: Args) -> None:
    k, states = args["k"], args["states"]
    if 0 in (*states.shape, k.shape[1]) or states.shape[1] % k.shape[1]:
        raise SetupError("states needs a slot and an element, and Hv should be a multiple of H")
    check_slots(args["slots"])
    for name in ("q", "k", "v"):
        expect_input(name, args[name], args[name].abs() <= LARGEST, "should be within ±2¹⁵")
    read = named_slots(states, args["slots"])[:, None, None, None]
    expect_input("states", states, ~read | (states.abs() <= LARGEST), "should be within ±2¹⁵")
    if not args.get("l2norm"):  # a key that was normalised and then rounded is a little longer
        norms = k.float().norm(dim=-1)
        expect_input("the norm of k", norms, norms <= 1 + 2**-7, "should be at most 1")


def written(states: Tensor, starts: Tensor, slots: Tensor) -> Tensor:
    return named_slots(states, slots[starts.diff() > 0])


def is_lookup(args: Args) -> bool:
    """Whether the state is a table of small integers, which each token reads and may overwrite.

    Every intermediate of a recurrent or chunked kernel is then an integer up to 256, or that times
    a power of two. Any format holds those, so no answer but the exact one is right.
    """
    if args.get("l2norm") or frexp(args["scale"])[0] != 0.5 or args["g"].any():
        return False
    one_hot = all((args[name].float().abs().sum(-1) <= 1).all() for name in ("q", "k"))
    table = args["states"][named_slots(args["states"], args["slots"])]
    whole = (args["q"], args["k"], args["v"], args["beta"], table)
    return one_hot and all(((x == x.round()) & (x.abs() <= LARGEST_ENTRY)).all() for x in whole)


def _precision(args: Args, contract: DeltaContract) -> Precision:
    narrow = {args["states"].dtype} - {torch.float32}
    narrow |= {*DTYPES} if contract.intermediates == "any" else set()
    half = torch.float16 in narrow
    return Precision(
        roundoff=max((torch.finfo(dtype).eps / 2 for dtype in narrow), default=0),
        underflow=2**-24 if half else UNDERFLOW,
        overflow=torch.finfo(torch.float16 if half else torch.float32).max,
    )


def _by_value_head(args: Args) -> Tokens:
    """Each is [T·Hv, columns]."""
    q, k, v, g, beta = (args[name].double() for name in Tokens._fields)
    if args.get("l2norm"):
        q, k = (x / (x.square().sum(-1, keepdim=True) + L2NORM_EPS).sqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (args["scale"] * q, k))
    g = g if g.ndim == 3 else g[..., None]
    return Tokens(*(x.flatten(0, 1) for x in (q, k, v, g, beta[..., None])))


def _equal_lengths(args: Args, live: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """For N heads of sequences that have L tokens: their [N, L] rows, and their [N] states."""
    starts, heads = args["starts"].long(), args["v"].shape[1]
    lengths, head = starts.diff()[live], torch.arange(heads, device=live.device)
    first_rows = starts[:-1][live, None] * heads + head
    states = torch.arange(first_rows.numel(), device=live.device).view(-1, heads)
    for length in lengths.unique().tolist():
        if length > _LONGEST:
            raise Skip(f"a sequence of over {_LONGEST} tokens is too long to judge")
        steps = torch.arange(length, device=live.device) * heads
        rows = first_rows[lengths == length].view(-1, 1) + steps
        count = max(_AT_ONCE // (length * length + args["states"][0, 0].numel()), 1)
        own = states[lengths == length].view(-1)
        yield from zip(torch.split(rows, count), torch.split(own, count), strict=True)


def ranges(args: Args, contract: DeltaContract) -> Iterator[Range]:
    v, states, slots = args["v"], args["states"], args["slots"]
    live = (slots > contract.padding_slot) & (args["starts"].diff() > 0)
    tokens, precision = _by_value_head(args), _precision(args, contract)
    out, state = torch.full_like(tokens.v, nan), states[slots[live].long()].double().flatten(0, 1)
    out_error, state_error = torch.full_like(out, inf), torch.zeros_like(state)
    for rows, own in _equal_lengths(args, live):
        found = solve(Tokens(*(x[rows] for x in tokens)), state[own], precision)
        out[rows], out_error[rows], state[own], state_error[own] = found
    if is_lookup(args):
        out_error, state_error = out * 0, state * 0

    out, out_error = out.view(v.shape), out_error.view(v.shape)
    low, high = stored((out - out_error, out + out_error), v.dtype, contract.rounding)
    yield Range("out", low, high, where=out_error.isfinite(), expected=out)
    state, state_error = (x.view(-1, *states.shape[1:]) for x in (state, state_error))
    padding = slots[slots <= contract.padding_slot]
    yield state_range(states, slots[live], state, state_error, padding)
