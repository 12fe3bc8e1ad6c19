"""What the GEMMs' descriptions share."""

import math
from collections.abc import Callable, Iterator

import torch
from numpy.random import Generator

from kernelfuzz._core.callbacks import Callback
from kernelfuzz._core.case import Args
from kernelfuzz._core.operation import Shape
from kernelfuzz._inputs.choices import pick
from kernelfuzz._inputs.shapes import PROGRAMS, ROWS_BEFORE
from kernelfuzz._inputs.sizes import FEW_ROWS, MANY_ROWS, TINY_WIDTHS, any_up_to, edges
from kernelfuzz._ops.arguments import scalar, tensor
from kernelfuzz.oracles._gemm import MOST_SPLITS, OUT_DTYPES, GemmContract

SCALARS = {
    "out_dtype": scalar(torch.dtype, OUT_DTYPES),
    "preshuffled": scalar(bool, [True], keyword=True),
    "split_k": scalar(int, (1, 2, 2, 3, 4, 5, 8, 16), keyword=True, least=1, most=MOST_SPLITS),
}
OUTPUTS = {"out": tensor("M", "N", dtypes="out_dtype")}
_NARROW = (TINY_WIDTHS, (*edges(64, 128, 256), 48, 96, 160, 384))
SIZES = {
    "M": (FEW_ROWS, FEW_ROWS, (*edges(8, 16, 32), 12, 24, 48), MANY_ROWS, any_up_to(2048)),
    "N": (*_NARROW, *_NARROW, (*edges(1024), 1536, 4096, 8192), any_up_to(2048)),
}
_TILED = (*edges(64, 128, 256, 512), 48, 96, 144, 160, 272, 384, 400, 640)
DEPTHS = (
    *(TINY_WIDTHS, _TILED, _TILED),
    (*edges(1024, 2048, 4096), 1040, 1536, 2880, 3584, 5120, 7168, 8208, 12800, 16384),
    (*range(1001, 16384, 509), *any_up_to(1000)[::8]),
)
_HUGE_BATCH_DEPTH = 512  # at most, or the weights of so many columns may be too large for a case

Reorder = Callable[[Args, bool], Args]


def shapes(units: tuple[int, int], rng: Generator, shape: Shape, contract: GemmContract) -> Shape:
    """`units` are what preshuffling asks of N and K."""
    rows, columns, depth = max(shape["M"], 1), shape["N"], shape["K"]
    if contract.shapes:
        # In a diff, the shapes may be one target's and the sizes the other's.
        allowed = [one for one in contract.shapes if all(map(contract.allows, "MNK", one))]
        rows, columns, depth = pick(rng, allowed or contract.shapes)
    else:
        if ROWS_BEFORE in shape and "K" not in contract.sizes:
            depth = min(depth, _HUGE_BATCH_DEPTH)
        # Where two sizes are equal, one stride passes for another.
        if depth <= 1024 and (square := pick(rng, ("", "", "", "", "N", "N", "MN"))):
            columns = contract.nearest("N", depth)
            rows = contract.nearest("M", depth) if square == "MN" else rows
        if shape.get("preshuffled") and "N" not in contract.sizes:
            columns += -columns % units[0]
        if shape.get("preshuffled") and "K" not in contract.sizes:
            depth += -depth % units[1]
    shape |= {"M": rows, "N": columns, "K": depth, "out_dtype": pick(rng, contract.out_dtypes)}
    return shape | ({"preshuffled": None} if columns % units[0] or depth % units[1] else {})


def in_tiles(rng: Generator, shape: Shape, contract: GemmContract) -> Shape:
    """`shapes` for plain weights, with the interpreter's time counted in tiles rather than rows."""
    shape = shapes((1, 1), rng, shape, contract)
    steps = math.prod(-(-shape[axis] // 64) for axis in "MNK")
    return shape | {PROGRAMS: shape["M"] // 16 + steps // 4}


def cost(shape: Shape) -> int:
    """A term of a float64 product costs about a 256th of an element that is generated or judged."""
    rows, columns, depth = shape["M"], shape["N"], shape["K"]
    return int((rows + columns) * depth // 2 + rows * columns * (1 + depth / 256))


def in_either_order(reorder: Reorder, units: tuple[int, int]) -> dict[str, Callback | None]:
    """Preshuffled weights lose positions in their plain order. `units` count rows and bytes."""

    def shorter(args: Args, index: torch.Tensor, keep: Callback) -> Iterator[Args]:
        shuffled = args.get("preshuffled")
        yield (plain := keep(reorder(args, False) if shuffled else args, index))
        if shuffled and not any(n % unit for n, unit in zip(plain["b"].shape, units, strict=True)):
            yield reorder(plain, True)

    return {"N": shorter, "K": shorter}


def ends_of_k(axis: str, count: int) -> Iterator[torch.Tensor]:
    """That is where tiles and splits are ragged."""
    if axis == "K":
        yield torch.minimum(torch.arange(count), torch.arange(count).flip(0)).argsort(stable=True)


def simpler(args: Args, reorder: Reorder, one: int, unit_scale: int) -> Iterator[Args]:
    """`one` is the byte of an operand of ones."""
    if args.get("preshuffled"):
        yield reorder(args, False)
    for name in ("a", "b"):
        ones = torch.full_like(args[name], one, dtype=torch.uint8).view(args[name].dtype)
        yield {**args, name: ones}
        yield {**args, f"{name}_scale": torch.full_like(args[f"{name}_scale"], unit_scale)}
