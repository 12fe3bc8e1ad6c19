"""out[t] = Σ_j weights[t, j] · w2[e] · (activation(gate) · up), with (gate, up) = w1[e] · x[t].

Here e is the local expert of ids[t, j]. Each step carries a value and the radius within which any
right kernel has it. A rounding that finds its value in the format already costs next to nothing, so
the range is a single number or two for inputs that are built to be exact.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch

from kernelfuzz._core.bounds.ball import Ball
from kernelfuzz._core.case import Args, dtype_name, expect_input
from kernelfuzz._core.contract import overlap, term
from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.verdict import Range
from kernelfuzz.oracles import _expert_steps as steps
from kernelfuzz.oracles import _gemm, _steps
from kernelfuzz.oracles._dots import TENSOR_CORE_BITS
from kernelfuzz.oracles._experts import RoutedContract, count_local, local_ids
from kernelfuzz.oracles._ranking import row_chunks
from kernelfuzz.oracles.formats import FP8, ROUNDOFF

Activation = Literal["silu", "gelu", "gelu_tanh"]
ACTIVATIONS: tuple[Activation, ...] = ("silu", "gelu", "gelu_tanh")
FP8_OPTIONS = ("w1_scale", "w2_scale", "block")


@dataclass(frozen=True, kw_only=True)
class ExpertsContract(RoutedContract, _steps.StepsContract):
    activations: Sequence[Activation] = term(ACTIVATIONS, overlap("activations"))
    blocks: Sequence[Sequence[int]] = term(((128, 128),), partial(_gemm.common_tuples, "blocks"))
    partial_sums: Literal["fp32", "output"] = "fp32"  # "output" adds the experts in the dtype of x
    accumulator_bits: int = TENSOR_CORE_BITS  # for FP8; 23 for fp32
    tanh_bits: int | None = None  # its activation uses a tanh that is good to 2^-bits
    nan_experts: bool = False  # an expert that no token chooses may hold NaN

    def __post_init__(self) -> None:
        _gemm.check_blocks(self.blocks, "each of the contract term blocks")
        if not self.activations:
            raise SetupError("contract term activations should list at least one")
        if 0 < len({*FP8_OPTIONS} & {*self.options}) < len(FP8_OPTIONS):
            raise SetupError(f"the options {', '.join(FP8_OPTIONS)} go together")

    def excludes(self, args: Args) -> str | None:
        if (activation := args.get("activation", "silu")) not in self.activations:
            return f"the contract does not list the activation {activation}"
        if "block" in args and tuple(args["block"]) not in map(tuple, self.blocks):
            return f"the contract does not list the block {args['block']}"
        if not self.nan_experts and any(args[name].isnan().any() for name in ("w1", "w2")):
            return "an expert holds NaN, and the contract has no nan_experts"
        return super().excludes(args)


def check(args: Args) -> None:
    ids, experts = args["ids"], len(args["w1"])
    if 0 in (*args["w1"].shape, ids.shape[1]):
        raise SetupError("E, I, D and k should be at least 1")
    if "expert_map" in args and count_local(args["expert_map"]) != experts:
        raise SetupError(f"expert_map should name each of the {experts} experts of w1")
    routed = len(args.get("expert_map", args["w1"]))
    expect_input("ids", ids, (ids >= -1) & (ids < routed), f"there are {routed} experts")
    ordered = ids.sort(1).values
    if ((ordered.diff(dim=1) == 0) & (ordered[:, 1:] >= 0)).any():
        raise SetupError("ids names an expert twice for one token")
    _check_formats(args)
    unused = ~torch.isin(torch.arange(experts, device=ids.device), local_ids(args))[:, None, None]
    for name in ("x", "weights", "w1", "w2", *FP8_OPTIONS[:2]):
        if name in args:
            values = args[name].float()
            spared = unused & values.isnan() if name in ("w1", "w2") else False
            expect_input(name, values, (values.abs() <= 2.0**24) | spared, "should be within ±2²⁴")


def _check_formats(args: Args) -> None:
    given = [name for name in FP8_OPTIONS if name in args]
    if 0 < len(given) < len(FP8_OPTIONS):
        raise SetupError(f"{', '.join(FP8_OPTIONS)} go together")
    if args["w1"].dtype != (due := FP8[0] if given else args["x"].dtype):
        raise SetupError(f"w1 should be {dtype_name(due)} with{'' if given else 'out'} scales")
    if given:
        _gemm.check_blocks([args["block"]], "block")
        (_, width, inner), (bn, bk) = args["w2"].shape, args["block"]
        if width % math.lcm(bn, bk) or inner % math.lcm(bn, bk):
            raise SetupError(f"D and I should be multiples of both {bn} and {bk}")
        if args["w2_scale"].shape[1:] != (width // bn, inner // bk):
            raise SetupError(f"the scales should be one for each block of {bn} × {bk}")
        for name in FP8_OPTIONS[:2]:
            expect_input(name, args[name], args[name] > 0, "should be positive")


def _expert_outputs(
    args: Args, contract: ExpertsContract, x: Ball, weight: Ball, experts: torch.Tensor
) -> steps.Product:
    """A row for each pair of token and expert, weighted. Kernels differ on the step at which they
    apply the weight, so the steps around it may round with it and without it."""
    in_16_bits = args["x"].dtype if contract.intermediates == "any" else None
    stored = partial(steps.stored, dtype=in_16_bits, rounding=contract.rounding)
    weight, on_input = stored(weight), args.get("weight_on_input", False)

    def product(left: Ball, name: str, weight: Ball | None) -> steps.Product:
        if "block" not in args:
            return steps.product(left, args[name], experts)
        scales = steps.Scales(args[f"{name}_scale"], args["block"], contract.accumulator_bits)
        left = stored(steps.quantised(left, args["block"][1], weight))
        return steps.product(left, args[name], experts, scales)

    if on_input:
        both = product(stored(x, weight=weight), "w1", weight).ball
        both = steps.times(stored(both, weight=weight), weight)
    else:
        both = stored(product(x, "w1", None).ball)
    gate, up = (both.moved(partial(_half, which)) for which in (0, 1))
    share = stored(steps.share_of(gate, args.get("activation", "silu"), contract.tanh_bits))
    hidden = steps.times(stored(steps.times(gate, share)), up)
    if on_input:
        out = product(stored(hidden), "w2", None)
        return steps.Product(stored(out.ball), out.magnitude, out.terms)
    out = product(stored(hidden, weight=weight), "w2", weight)
    weighted = steps.times(stored(out.ball, weight=weight), weight)
    return steps.Product(weighted, out.magnitude * weight.magnitude(), out.terms)


def _half(which: int, values: torch.Tensor) -> torch.Tensor:
    return values.chunk(2, 1)[which]


def _answer(args: Args, contract: ExpertsContract, rows: slice) -> Range:
    x, weights, local = args["x"][rows].double(), args["weights"][rows], local_ids(args)[rows]
    experts, pairs = local.flatten().sort(stable=True)
    experts, pairs = experts[experts >= 0], pairs[experts >= 0]
    tokens, slots = pairs // local.shape[1], local.shape[1]
    weight = Ball(weights.flatten()[pairs, None].double())
    each = _expert_outputs(args, contract, Ball(x[tokens]), weight, experts)

    def summed(values: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(x).index_add_(0, tokens, values.double())

    out, radius = summed(each.ball.value), summed(each.ball.spread)
    magnitude = summed(each.magnitude) + radius
    # A kernel may keep one accumulator for all the terms of all the slots.
    radius += (summed(each.terms) + slots + 4) * 2 * ROUNDOFF * magnitude
    if contract.partial_sums == "output":  # for each tile of I, if it likes
        addends = summed(each.terms.clamp(max=-(-args["w2"].shape[2] // 16)))
        radius += _gemm.summed_in(args["x"].dtype, contract.rounding, addends, magnitude)
    low, high = _steps.stored((out - radius, out + radius), args["x"].dtype, contract.rounding)
    return Range("out", low + 0.0, high + 0.0, rows=rows, expected=out.clamp(low, high) + 0.0)


def ranges(args: Args, contract: ExpertsContract) -> Iterator[Range]:
    (tokens, slots), (_, doubled, width) = args["ids"].shape, args["w1"].shape
    for rows in row_chunks(tokens, 2 * slots * max(doubled, width)):
        yield _answer(args, contract, rows)
