"""What the two GEMMs' records share."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from hypothesis import strategies as st

from kernelfuzz._core.case import Args
from kernelfuzz._core.errors import Fault
from kernelfuzz._core.operation import Argument, Corner, Cut, Shape
from kernelfuzz._core.picture import Picture, error_map
from kernelfuzz._core.values import literal
from kernelfuzz._inputs.corners import vast
from kernelfuzz._inputs.sizes import (
    FEW_ROWS,
    MANY_ROWS,
    TINY_WIDTHS,
    any_up_to,
    edges,
    option,
    size,
)
from kernelfuzz.oracles._gemm import OUT_DTYPES, Answer, GemmContract

OUT_DTYPE = Argument(name="out_dtype", types=OUT_DTYPES)
OPTIONS = (
    Argument(name="preshuffled", types=(bool,), keyword=True),
    Argument(name="split_k", types=(int,), keyword=True),
)
_ROWS = (FEW_ROWS, FEW_ROWS, (*edges(8, 16, 32), 12, 24, 48), MANY_ROWS, any_up_to(2048))
_COLUMNS = (
    TINY_WIDTHS,
    (*edges(64, 128, 256), 48, 96, 160, 384),
    (*edges(1024), 1536, 4096, 8192),
    any_up_to(2048),
)
_SPLITS = (1, 2, 2, 3, 4, 5, 8, 16)
_VAST_DEPTH = 512  # at most, or the weights of so many columns may be too large for a case

Reorder = Callable[[Args, bool], Args]


@st.composite
def shapes(
    draw: st.DrawFn, contract: GemmContract, depths: st.SearchStrategy[int], units: tuple[int, int]
) -> dict[str, Any]:
    """`depths` are values of K in elements. `units` are what preshuffling asks of N and K."""
    shape: dict[str, Any] = {"out_dtype": draw(st.sampled_from(contract.out_dtypes))}
    shuffled = draw(option(contract, "preshuffled"))
    if contract.shapes:
        rows, columns, depth = draw(st.sampled_from(contract.shapes))
    else:
        rows = max(draw(size(contract, "M", *_ROWS)), 1)
        columns, depth = draw(size(contract, "N", *_COLUMNS[:2], *_COLUMNS)), draw(depths)
        # Where two sizes are equal, one stride passes for another.
        if depth <= 1024 and (square := draw(st.sampled_from(("", "", "", "", "N", "N", "MN")))):
            columns = contract.nearest("N", depth)
            rows = contract.nearest("M", depth) if square == "MN" else rows
        if shuffled and "N" not in contract.sizes:
            columns += -columns % units[0]
        if shuffled and _takes_any_depth(contract):
            depth += -depth % units[1]
    if shuffled and columns % units[0] == depth % units[1] == 0:
        shape["preshuffled"] = True
    if draw(option(contract, "split_k")):
        shape["split_k"] = draw(size(contract, "split_k", _SPLITS))
    return {"M": rows, "N": columns, "K": depth, **shape}


def _takes_any_depth(contract: GemmContract) -> bool:
    return not any(axis.startswith("K") for axis in contract.sizes)


def corners(shapes: st.SearchStrategy[Shape], contract: GemmContract) -> Iterable[Corner]:
    """A vast output, as a language model's head has."""
    if _takes_any_depth(contract):
        shapes = shapes.map(lambda shape: {**shape, "K": min(shape["K"], _VAST_DEPTH)})
    return () if contract.shapes else vast(shapes, contract, "M", "N")


def scalars(shape: Any) -> dict[str, Any]:
    return {name: shape[name] for name in ("out_dtype", "split_k") if name in shape}


def work(shape: Any) -> int:
    """A term of a float64 product costs about a 256th of an element that is generated or judged."""
    rows, columns, depth = shape["M"], shape["N"], shape["K"]
    return int((rows + columns) * depth // 2 + rows * columns * (1 + depth / 256))


def in_either_order(cut: Cut, reorder: Reorder, units: tuple[int, int]) -> Cut:
    """A cut of plain weights, made to work on preshuffled ones. `units` count rows and bytes."""

    def either(args: Args, index: torch.Tensor) -> Iterator[Args]:
        if not args.get("preshuffled"):
            yield from cut(args, index)
            return
        for plain in cut(reorder(args, False), index):
            yield plain
            if not any(size % unit for size, unit in zip(plain["b"].shape, units, strict=True)):
                yield reorder(plain, True)

    return either


def standouts(args: Args, axis: str, fault: Fault) -> Iterator[torch.Tensor]:
    """The two ends of K, where tiles and splits are ragged."""
    if axis.startswith("K"):
        count = args["a_scale" if axis == "K/32" else "a"].shape[1]
        yield torch.minimum(torch.arange(count), torch.arange(count).flip(0)).argsort(stable=True)


def simpler(args: Args, reorder: Reorder, one: int, unit_scale: int) -> Iterator[Args]:
    """`one` is the byte of an operand of ones."""
    if args.get("preshuffled"):
        yield reorder(args, False)
    for name in ("a", "b"):
        ones = torch.full_like(args[name], one, dtype=torch.uint8).view(args[name].dtype)
        yield {**args, name: ones}
        yield {**args, f"{name}_scale": torch.full_like(args[f"{name}_scale"], unit_scale)}


def _ends(answers: Iterable[Answer]) -> tuple[torch.Tensor, torch.Tensor]:
    parts = list(answers)
    return torch.cat([part.low for part in parts]), torch.cat([part.high for part in parts])


def picture(answers: Iterable[Answer], out: torch.Tensor) -> Picture:
    low, high = _ends(answers)
    off = ~((out.double() >= low) & (out.double() <= high))
    return error_map(out, (low + high) / 2, (high - low) / 2, torch.ones_like(off), off)


def assertions(answers: Iterable[Answer]) -> str:
    low, high = _ends(answers)
    ends = f"low = high = torch.tensor({literal(low)}, device=device)"
    if not torch.equal(low, high):
        ends += f"\nhigh = torch.tensor({literal(high)}, device=device)"
    return f"""\
# By float64 arithmetic, with the error that rounding can explain.
{ends}
off = ~((out.float() >= low) & (out.float() <= high))
assert not off.any(), (
    f"out{{off.nonzero()[0].tolist()}} is {{out[off][0]}}, not {{low[off][0]}} to {{high[off][0]}}"
)
"""
