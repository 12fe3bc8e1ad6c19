"""out[m, n] = Σ_h w[m, h] · relu(q[m, h] · kv[n]) · scale[n], with a bound for each element."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from kernelfuzz._core.case import Args, expect_input
from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.verdict import Range
from kernelfuzz.oracles import formats
from kernelfuzz.oracles._dots import TENSOR_CORE_BITS, check_ranges, dots
from kernelfuzz.oracles._ranking import row_chunks
from kernelfuzz.oracles.formats import FP8, ROUNDOFF
from kernelfuzz.oracles.window_top_k import WindowContract, window_mask


@dataclass(frozen=True, kw_only=True)
class LogitsContract(WindowContract):
    dtypes: Sequence[torch.dtype] = FP8[:1]
    accumulator_bits: int = TENSOR_CORE_BITS  # 23 for fp32
    cleans: bool = False  # -inf outside the window, whatever `clean_logits` says


def logits_and_bound(
    q: torch.Tensor,
    keys: torch.Tensor,
    scale: torch.Tensor,
    weights: torch.Tensor,
    dtype: torch.dtype,
    accumulator_bits: int,
) -> tuple[torch.Tensor, torch.Tensor]:
    """q [R, H, D], keys [N, D], scale [N] and weights [R, H], all float64, give two [R, N].

    For S sets of keys, q and weights start with [S, R], and keys and scale with [S, 1].
    """

    def over_heads(factors: torch.Tensor, terms: torch.Tensor) -> torch.Tensor:
        return (factors[..., None, :] @ terms)[..., 0, :]

    heads, head_size = q.shape[-2:]
    sums = dots(q, keys, dtype, accumulator_bits)
    logits = over_heads(weights, sums.values.relu()) * scale
    dot_error = sums.error + sums.decoding * sums.magnitude
    dot_error *= sums.values + dot_error > 0  # relu hides the rest

    # fp32 rounds once for each term of either sum and each product, wherever the scale is applied.
    total = over_heads(weights.abs(), sums.magnitude)
    rounding = (head_size + heads + 4) * ROUNDOFF * total
    row_unit = (formats.lowest_bit(weights) * sums.left_unit[..., 0]).amin(-1, keepdim=True)
    whole = (sums.error == 0).all(-2) & (total <= row_unit * sums.right_unit[..., 0, :] / ROUNDOFF)
    whole &= formats.lowest_bit(scale) >= scale
    bound = (over_heads(weights.abs(), dot_error) + torch.where(whole, 0, rounding)) * scale
    return logits, bound


def operands(args: Args) -> tuple[torch.Tensor, torch.Tensor]:
    if args["q"].dtype == torch.uint8:
        q, kv = (formats.from_mxfp4(args[name], args[f"{name}_exponents"]) for name in ("q", "kv"))
        return q, kv
    return formats.from_fp8(args["q"]), formats.from_fp8(args["kv"])


def answers(
    args: Args, accumulator_bits: int
) -> Iterator[tuple[slice, torch.Tensor, torch.Tensor]]:
    """Some rows at a time, with their logits and bounds."""
    (q, keys), scale = operands(args), args["kv_scale"].double()
    for rows in row_chunks(len(q), 2 * q.shape[1] * len(keys)):
        weights = args["weights"][rows].double()
        pair = logits_and_bound(q[rows], keys, scale, weights, args["q"].dtype, accumulator_bits)
        yield rows, *pair


def used_keys(ks: torch.Tensor, ke: torch.Tensor, width: int) -> torch.Tensor:
    """Which keys lie in some row's window."""
    opening, closing = (edge.bincount(minlength=width + 1) for edge in (ks, torch.maximum(ks, ke)))
    return (opening - closing).cumsum(0)[:-1] > 0


def check(args: Args) -> None:
    q, kv = args["q"], args["kv"]
    if 0 in q.shape[1:]:
        raise SetupError("q needs at least one head with one element")
    given = [name for name in ("q_exponents", "kv_exponents") if name in args]
    if len(given) != (2 if q.dtype == torch.uint8 else 0):
        raise SetupError("q_exponents and kv_exponents go with uint8 (MXFP4), and only with that")
    if given and args["q_exponents"].shape[2] * formats.MX_GROUP != 2 * q.shape[2]:
        raise SetupError("MXFP4 needs one exponent for every 16 bytes")
    unused = ~used_keys(args["ks"], args["ke"], len(kv))
    q, keys = operands(args)
    check_ranges("q", q)
    check_ranges("kv", keys, unused[:, None])
    check_factors(args["weights"], args["kv_scale"], unused)


def check_factors(weights: torch.Tensor, scales: torch.Tensor, unused: torch.Tensor) -> None:
    check_ranges("weights", weights)
    check_ranges("the key scale", scales, unused)
    # Libraries apply it on either side of the relu.
    expect_input("the key scale", scales, (scales >= 0) | unused, "cannot be negative")


def ranges(args: Args, contract: LogitsContract) -> Iterator[Range]:
    for rows, logits, bound in answers(args, contract.accumulator_bits):
        window = window_mask(args["ks"][rows], args["ke"][rows], len(args["kv"]))
        clean = contract.cleans or args.get("clean_logits", False)
        yield from windowed(logits, bound, window, clean, rows)


def windowed(
    logits: torch.Tensor,
    bound: torch.Tensor,
    window: torch.Tensor,
    clean: bool,
    rows: slice | None = None,
) -> Iterator[Range]:
    inside = {"cause": "gives a wrong logit", "invalid": "gives NaN or infinity inside the window"}
    low, high = logits - bound, logits + bound
    yield Range("out", low, high, where=window, rows=rows, expected=logits, **inside)
    if clean:
        cause = "does not clean outside the window"
        yield Range("out", logits.new_tensor(-math.inf), where=~window, rows=rows, cause=cause)
