"""The description of `moe_experts`."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from numpy.random import Generator

from kernelfuzz._core.callbacks import Callback
from kernelfuzz._core.case import Args, bits
from kernelfuzz._core.errors import Fault
from kernelfuzz._core.layout import NEAR_KINDS
from kernelfuzz._core.operation import Shape
from kernelfuzz._core.ranges import off
from kernelfuzz._core.verdict import Verdict
from kernelfuzz._inputs import expert_weights, routes
from kernelfuzz._inputs.choices import pick
from kernelfuzz._inputs.shapes import GROWN, PROGRAMS, ROWS_BEFORE
from kernelfuzz._inputs.sizes import FEW_ROWS, MANY_ROWS, SOME_ROWS, TINY_WIDTHS, edges
from kernelfuzz._ops.arguments import scalar, tensor
from kernelfuzz._ops.define import operation
from kernelfuzz.oracles import moe_experts as oracle
from kernelfuzz.oracles._experts import local_ids
from kernelfuzz.oracles.formats import FP8
from kernelfuzz.oracles.moe_experts import FP8_OPTIONS, ExpertsContract

_HALVES = [torch.bfloat16, torch.float16]
_TILED = (16, 32, 48, 96, 160, 192, 384, 64, 128, 256, *edges(64, 128, 256))
_WIDTHS = (TINY_WIDTHS, _TILED, _TILED, (*edges(512, 1024), 704, 768, 1408, 1536, 2880, 4096, 7168))
_MOST_ROUTED = 896  # no model has more, and kernels may stop at 1,024
_OF_EACH_EXPERT = ("w1", "w2", *FP8_OPTIONS[:2])


def _in_whole_blocks(contract: ExpertsContract, axis: str, size: int, unit: int) -> int | None:
    allowed = contract.sizes.get(axis, range(unit, 2**20, unit))[: 2**12]
    return min((n for n in allowed if n % unit == 0), key=lambda n: abs(n - size), default=None)


def shapes(rng: Generator, shape: Shape, contract: ExpertsContract) -> Shape:
    if ROWS_BEFORE in shape:  # so that 512 experts, or else 65,535 tokens, have 2^32 elements
        wide = {"D": 4096, "I": 1024} if GROWN in shape else {"D": 2**16 + 1024, "I": 16}
        shape |= {axis: contract.nearest(axis, n) for axis, n in {**wide, "E": 3, "k": 2}.items()}
        shape |= {"expert_map": None, "block": None} if GROWN in shape else {}
    elif "T" not in contract.sizes:
        shape["T"] = max(shape["T"], 1)
    room, tokens = pick(rng, (2**16, 2**18, 2**20, 2**23)), shape["T"]
    for _ in range(0 if ROWS_BEFORE in shape else 8):
        experts, slots, width, inner = (shape[axis] for axis in "EkDI")
        if max(experts * width * inner, tokens * slots * (width + inner)) > room:
            axis = pick(rng, "DDIIEk")
            shape[axis] = contract.nearest(axis, min(shape[axis], pick(rng, (2, 8, 16, 32))))

    block = tuple(pick(rng, contract.blocks)) if shape["block"] and rng.random() < 3 / 4 else None
    if block:
        unit = math.lcm(*block)
        wanted = {axis: max(shape[axis], unit * pick(rng, (1, 1, 2, 3))) for axis in "DI"}
        fitted = {axis: _in_whole_blocks(contract, axis, n, unit) for axis, n in wanted.items()}
        block = block if all(fitted.values()) else None
        shape |= fitted if block else {}
        if block and shape["E"] * shape["D"] * shape["I"] > 4 * room:
            shape["E"] = contract.nearest("E", min(shape["E"], pick(rng, (2, 3, 4))))
    shape |= dict.fromkeys(FP8_OPTIONS, block and True) | {"block": block}
    shape["w1.dtype"] = FP8[0] if block else shape["x.dtype"]

    least = contract.nearest("k", 1)
    routed = shape["E"] = contract.nearest("E", max(shape["E"], least))
    if shape["expert_map"]:
        wanted_in_all = min(routed * pick(rng, (1, 2, 2, 4, 8)), _MOST_ROUTED)
        routed = shape["G"] = contract.nearest("G", max(wanted_in_all, routed))
    if shape["k"] > routed:
        shape["k"] = max(k for k in range(least, routed + 1) if contract.allows("k", k))
    if shape["activation"] or "silu" not in contract.activations:
        shape["activation"] = pick(rng, contract.activations)
    # A grouped GEMM has a program for each tile of each block of tokens, and a step for each of K.
    blocks = min(tokens * shape["k"], shape["E"] + tokens * shape["k"] // 16)
    steps = tokens // 4 + blocks * -(-shape["D"] // 64) * -(-shape["I"] // 64)
    return shape | {PROGRAMS: steps + steps**2 // 64}  # lest one case take a whole run


def cost(shape: Shape) -> int:
    """Each step of the verdict takes several passes over its elements."""
    pairs, width, inner = shape["T"] * shape["k"], shape["D"], shape["I"]
    return int(width * inner * (shape["E"] + pairs / 64) + 2 * pairs * (width + 2 * inner))


def routed_tokens(
    rng: Generator,
    shape: Shape,
    dtype: torch.dtype,
    contract: ExpertsContract,
    device: torch.device,
) -> Args:
    tokens, slots, size = shape["T"], shape["k"], (shape["E"], shape["I"], shape["D"])
    routed = shape["G" if shape["expert_map"] else "E"]
    ids = routes.choices(rng, tokens, slots, routed, pick(rng, (16, 32, 64, 128)))
    args = {
        "ids": torch.from_numpy(routes.with_gaps(rng, ids) if contract.negative_ids else ids),
        "weights": torch.from_numpy(expert_weights.routing_weights(rng, tokens, slots)),
    }
    if shape["expert_map"]:
        args["expert_map"] = torch.from_numpy(routes.expert_map(rng, shape["G"], size[0]))
    if shape["block"]:
        args |= expert_weights.in_fp8(rng, tokens, size, shape["block"], dtype, device)
    else:
        args |= expert_weights.in_16_bits(rng, tokens, size, dtype, device)
    if contract.nan_experts and rng.random() < 1 / 2:
        for name in ("w1", "w2"):
            args[name][~torch.isin(torch.arange(size[0]), local_ids(args))] = torch.nan
    return args


def explain(args: Args, out: torch.Tensor, contract: ExpertsContract, fault: Fault) -> Args:
    """Names the term under which a small error would have passed."""
    for term, value in (("partial_sums", "output"), ("rounding", "any")):
        if fault.error is not None and fault.error < 1 / 8 and getattr(contract, term) != value:
            looser = replace(contract, **{term: value})  # type: ignore[arg-type]
            if not any(off(right, out).any() for right in oracle.ranges(args, looser)):
                return {"message": f'{fault.message}; the term {term}="{value}" would allow this'}
    return {}


def fewer_experts(args: Args, index: torch.Tensor, keep: Callback) -> Iterator[Args]:
    """An expert that is dropped becomes absent, or else another takes its tokens."""
    name = "expert_map" if "expert_map" in args else "ids"
    old, kept = args[name], keep(args, index)
    new = torch.searchsorted(index, old.long().contiguous()).clamp(max=len(index) - 1).int()
    yield {**kept, name: new.where(torch.isin(old, index), -1)}
    if name == "ids":
        yield {**kept, name: new.where(old >= 0, -1)}


def priorities(args: Args, axis: str, row: int, count: int) -> Iterator[torch.Tensor]:
    """The failing token's experts, then those of the others; and the ends of what is summed."""
    if axis == "E" and len(local := local_ids(args)):
        every = torch.arange(count)
        rank = torch.isin(every, local).int() + torch.isin(every, local[min(row, len(local) - 1)])
        yield rank.argsort(descending=True, stable=True)
    elif axis in ("D", "I"):
        yield torch.minimum(torch.arange(count), torch.arange(count).flip(0)).argsort(stable=True)


def simpler(args: Args) -> Iterator[Args]:
    if "block" in args:
        plain = {name: value for name, value in args.items() if name not in FP8_OPTIONS}
        yield plain | {name: args[name].to(args["x"].dtype) for name in ("w1", "w2")}
    if "expert_map" in args:
        unmapped = {name: value for name, value in args.items() if name != "expert_map"}
        yield unmapped | {"ids": local_ids(args).int()}
        ids, expert_map = args["ids"], args["expert_map"]
        needed = (expert_map >= 0) | torch.isin(torch.arange(len(expert_map)), ids)
        renamed = (needed.cumsum(0) - 1)[ids.long()].int().where(ids >= 0, -1)
        yield {**args, "ids": renamed, "expert_map": expert_map[needed]}
    for name in (name for name in _OF_EACH_EXPERT if name in args):
        alike = bits(args[name])[:1].expand(args[name].shape).clone().view(args[name].dtype)
        yield {**args, name: alike}


operation(
    "moe_experts",
    summary="the weighted sum of each token's experts, which are gated MLPs",
    arguments={
        "x": tensor("T", "D", dtypes=_HALVES, overwritten=True),
        # Like a cache's blocks, the experts often lie gigabytes apart.
        "w1": tensor("E", "2*I", "D", dtypes=[*_HALVES, FP8[0]], cache=True),
        "w2": tensor("E", "D", "I", dtypes="w1", cache=True),
        "weights": tensor("T", "k", layouts=NEAR_KINDS),
        "ids": tensor("T", "k", dtypes=[torch.int32], layouts=NEAR_KINDS),
        "activation": scalar(str, oracle.ACTIVATIONS, keyword=True),
        "expert_map": tensor("G", dtypes=[torch.int32], keyword=True),
        "weight_on_input": scalar(bool, [True], keyword=True),
        "w1_scale": tensor("E", "2*I/bn", "D/bk", keyword=True, layouts=NEAR_KINDS),
        "w2_scale": tensor("E", "D/bn", "I/bk", keyword=True, layouts=NEAR_KINDS),
        "block": scalar(tuple, [(128, 128)], keyword=True),
    },
    outputs={"out": tensor("T", "D", dtypes="x")},
    batch="T",
    long_axis="T",
    also_long=("E", "ids"),
    contract=ExpertsContract,
    legal=oracle.check,
    verdict=Verdict(oracle.ranges, explain=explain),
    inputs=[routed_tokens],
    shared_inputs=False,
    sizes={
        "T": (FEW_ROWS, FEW_ROWS, SOME_ROWS, SOME_ROWS, MANY_ROWS),
        "D": _WIDTHS,
        "I": _WIDTHS,
        "E": ((1, 2, 3, 4), (4, 5, 6, 8), (8, 16, 32, 33, 60, 64), (65, 128, 160, 256, 257, 512)),
        "k": ((1, 2), (2, 3, 4), (4, 5, 6, 8), (8, 9, 10, 16)),
        **dict.fromkeys(("G", "bn", "bk")),
    },
    shapes=shapes,
    cost=cost,
    shrink={"E": fewer_experts, **dict.fromkeys(("G", "bn", "bk"))},
    priorities=priorities,
    simpler=simpler,
)
