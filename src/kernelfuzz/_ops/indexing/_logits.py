"""What the operations that compute the indexer's logits share."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from numpy.random import Generator

from kernelfuzz._core.argument import Argument
from kernelfuzz._core.case import Args
from kernelfuzz._core.operation import Shape
from kernelfuzz._inputs.quantised import HEAD_SIZES, indexer_operands
from kernelfuzz._inputs.sizes import (
    FEW_ROWS,
    ROWS,
    TILE_WIDTHS,
    TINY_WIDTHS,
    WIDE_WIDTHS,
    any_up_to,
)
from kernelfuzz._inputs.windows import windows
from kernelfuzz._ops.arguments import scalar, tensor
from kernelfuzz._ops.indexing import _windows
from kernelfuzz.oracles import mqa_logits as oracle
from kernelfuzz.oracles.window_top_k import WindowContract

CLEAN = scalar(bool, (True, True, True, False), keyword=True)
SIZES: dict[str, Any] = {
    "M": (FEW_ROWS, *ROWS),
    "N": (TINY_WIDTHS, TILE_WIDTHS, TILE_WIDTHS, (*WIDE_WIDTHS, 32769, 65536), any_up_to(8192)),
    **HEAD_SIZES,
}


def dense_arguments(formats: Sequence[torch.dtype]) -> dict[str, Argument]:
    def values(side: int, args: Args) -> torch.Tensor | None:
        return oracle.operands(args)[side] if args["q"].dtype == torch.uint8 else None

    return {
        "q": tensor("M", "H", "D", dtypes=formats, decode=partial(values, 0)),
        "kv": tensor("N", "D", dtypes="q", decode=partial(values, 1)),
        "kv_scale": tensor("N"),
        "weights": tensor("M", "H"),
        **_windows.bounds("M", "N"),
    }


def dense_shapes(rng: Generator, shape: Shape, contract: WindowContract) -> Shape:
    if shape["N"] <= 513 and rng.random() < 1 / 8:  # a prefill with nothing cached
        shape["M"] = contract.nearest("M", shape["N"])
    return shape


def windowed_keys(
    rng: Generator, shape: Shape, dtype: torch.dtype, contract: WindowContract
) -> Args:
    rows, width = shape["M"], shape["N"]
    bounds = windows(rng, contract, 3, rows, width, shape.get("k", 128))
    used = oracle.used_keys(bounds.ks, bounds.ke, width)
    size = shape["D"] * (2 if dtype == torch.uint8 else 1)
    operands = indexer_operands(rng, rows, shape["H"], size, used, dtype)
    return {**operands, "ks": bounds.ks, "ke": bounds.ke}


def cost(shape: Shape) -> int:
    """The oracle's passes over [M, H, N] cost about a quarter of a selection's over its scores."""
    return int(shape["N"] * (shape["M"] * shape["H"] + shape["D"]) // 4)


def window_edges(args: Args, axis: str, row: int, count: int) -> Iterable[torch.Tensor]:
    return _windows.around_window(args, count, row) if axis == "N" else ()


def one_head(args: Args) -> Iterator[Args]:
    """One head at a time: it reads best, and the sum has a single term."""
    weights, q = args["weights"], args["q"]
    for head in range(min(weights.shape[1], 8)):
        alone, only = torch.zeros_like(weights), torch.zeros_like(q.view(torch.uint8))
        alone[:, head], only[..., head, :] = 1, q.view(torch.uint8)[..., head, :]
        yield {**args, "weights": alone, "q": only.view(q.dtype)}
