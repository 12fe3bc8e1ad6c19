"""The record of `mqa_logits`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from hypothesis import strategies as st

from kernelfuzz._core.case import Args
from kernelfuzz._core.errors import Fault
from kernelfuzz._core.operation import Argument, Cut, Operation, Shape, along, dtypes
from kernelfuzz._core.picture import Picture, error_map
from kernelfuzz._core.values import literal
from kernelfuzz._inputs.corners import vast
from kernelfuzz._inputs.quantised import HEAD_SIZES, OPERANDS, Operands
from kernelfuzz._inputs.sizes import (
    FEW_ROWS,
    ROWS,
    TILE_WIDTHS,
    TINY_WIDTHS,
    WIDE_WIDTHS,
    any_up_to,
    option,
    size,
)
from kernelfuzz._inputs.windows import Windows, windows
from kernelfuzz._ops.indexing import _windows
from kernelfuzz.oracles import mqa_logits as oracle
from kernelfuzz.oracles.formats import FP8
from kernelfuzz.oracles.window_top_k import WindowContract, excludes_windows, window_mask


def positional(formats: tuple[torch.dtype, ...]) -> tuple[Argument, ...]:
    return (
        Argument(name="q", axes=("M", "H", "D"), types=formats, vast=True),
        Argument(name="kv", axes=("N", "D"), types=formats),
        Argument(name="kv_scale", axes=("N",), types=(torch.float32,)),
        Argument(name="weights", axes=("M", "H"), types=(torch.float32,)),
        *_windows.bounds("M"),
    )


CLEAN = Argument(name="clean_logits", types=(bool,), keyword=True)
ARGUMENTS = (
    *positional((*FP8, torch.uint8)),
    CLEAN,
    Argument(name="q_exponents", axes=("M", "H", "groups"), types=(torch.uint8,), keyword=True),
    Argument(name="kv_exponents", axes=("N", "groups"), types=(torch.uint8,), keyword=True),
)
_KEYS = (TINY_WIDTHS, TILE_WIDTHS, TILE_WIDTHS, (*WIDE_WIDTHS, 32769, 65536), any_up_to(8192))


@dataclass(frozen=True)
class Recipe:
    shape: Shape
    operands: Operands
    windows: Windows

    def expand(self, device: torch.device) -> Args:
        shape, operands = self.shape, self.operands
        rows, width, heads, dtype = (shape[name] for name in ("M", "N", "H", "dtype"))
        elements = shape["D"] * (2 if dtype == torch.uint8 else 1)
        bounds = self.windows.expand(rows, width, shape.get("k", 128))
        keys, scales = operands.keys(oracle.used_keys(bounds.ks, bounds.ke, width), elements, dtype)
        q = operands.queries(rows, heads, elements, dtype)
        args = {"q": q.view(dtype), "kv": keys.view(dtype), "kv_scale": scales}
        args |= {"weights": operands.head_weights(rows, heads), "ks": bounds.ks, "ke": bounds.ke}
        if dtype == torch.uint8:
            args |= {
                "q_exponents": operands.exponents(0, q),
                "kv_exponents": operands.exponents(1, keys),
            }
        scalars = {
            name: shape[name] for name in ("k", "clean_logits", "chunk_rows") if name in shape
        }
        return {name: tensor.to(device) for name, tensor in args.items()} | scalars

    def families(self) -> Iterator[str]:
        yield from (*self.operands.families(), *self.windows.families())


@st.composite
def dense_shapes(draw: st.DrawFn, formats: Sequence[torch.dtype], contract: Any) -> dict[str, Any]:
    shape: dict[str, Any] = {
        "M": draw(size(contract, "M", FEW_ROWS, *ROWS)),
        "N": draw(size(contract, "N", *_KEYS)),
        **{axis: draw(size(contract, axis, usual)) for axis, usual in HEAD_SIZES.items()},
        "dtype": draw(st.sampled_from(formats)),
    }
    if shape["N"] <= 513 and draw(st.integers(0, 7)) == 7:  # a prefill with nothing cached
        shape["M"] = contract.nearest("M", shape["N"])
    if shape["dtype"] == torch.uint8:  # D counts bytes, and MXFP4 has two elements in each
        shape["D"] = contract.nearest("D", min(shape["D"], 64))
    if "clean_logits" in contract.options:
        shape["clean_logits"] = draw(option(contract, "clean_logits"))
    return shape


def recipes(shape: Shape, contract: WindowContract) -> st.SearchStrategy[Recipe]:
    return st.builds(Recipe, st.just(shape), OPERANDS, windows(contract, 3))


def work(shape: Shape) -> int:
    """The oracle's passes over [M, H, N] cost about a quarter of a selection's over its scores."""
    return int(shape["N"] * (shape["M"] * shape["H"] + shape["D"]) // 4)


def cuts(arguments: Sequence[Argument]) -> dict[str, Cut]:
    keys = partial(_windows.cut_columns, arguments, "N")
    return {axis: keys if axis == "N" else along(arguments, axis) for axis in "MNHD"}


def standouts(args: Args, axis: str, fault: Fault) -> Iterator[torch.Tensor]:
    if axis == "N":
        yield from _windows.around_window(args, len(args["kv"]), fault)


def simpler_queries(args: Args) -> Iterator[Args]:
    """One head at a time: it reads best, and the sum has a single term."""
    weights, q = args["weights"], args["q"]
    for head in range(min(weights.shape[1], 8)):
        alone, only = torch.zeros_like(weights), torch.zeros_like(q.view(torch.uint8))
        alone[:, head], only[..., head, :] = 1, q.view(torch.uint8)[..., head, :]
        yield {**args, "weights": alone, "q": only.view(q.dtype)}


def logits_assertions(parts: list[oracle.Answer], clean: bool) -> str:
    if not parts:
        return "assert len(out) == 0\n"
    answer = oracle.joined(parts)
    expected = answer.logits.masked_fill(~answer.window, -torch.inf)
    # Written as fp32, the expected value takes one more rounding.
    bound = (answer.bound + answer.logits.abs() * (answer.bound > 0) * 2**-22).masked_fill(
        ~answer.window, 0
    )
    return f"""\
# By float64 arithmetic, with -inf outside the window; and the error that rounding can explain.
expected = torch.tensor({literal(expected)}, device=device).float()
bound = torch.tensor({literal(bound)}, device=device)
off = ~((out - expected).abs() <= bound) & {"(out != expected)" if clean else "(expected > -inf)"}
assert not off.any(), (
    f"out{{off.nonzero()[0].tolist()}} is {{out[off][0]}}, not {{expected[off][0]}}"
)
"""


def assertions(args: Args, contract: oracle.LogitsContract) -> str:
    parts = list(oracle.answers(args, contract.accumulator_bits))
    return logits_assertions(parts, contract.cleans or args.get("clean_logits", False))


def logits_picture(
    answers: Callable[[Args, int], Iterator[oracle.Answer]],
    args: Args,
    outputs: Sequence[torch.Tensor],
    contract: Any,
    fault: Fault,
) -> Picture:
    answer, out = oracle.joined(list(answers(args, contract.accumulator_bits))), outputs[0]
    expected = answer.logits.masked_fill(~answer.window, -torch.inf)
    unclean = ~answer.window & ~out.isneginf() if "clean" in fault.cause else None
    return error_map(out, expected, answer.bound, answer.window, unclean)


def canonical(args: Args, output: torch.Tensor, contract: oracle.LogitsContract) -> torch.Tensor:
    return torch.where(window_mask(args["ks"], args["ke"], len(args["kv"])), output, 0)


OPERATION: Operation = Operation(
    name="mqa_logits",
    summary="the sparse-attention indexer's FP8 logits",
    arguments=ARGUMENTS,
    contract=oracle.LogitsContract,
    dtypes=FP8[:1],
    usual_sizes=HEAD_SIZES,
    shapes=lambda contract: dense_shapes(dtypes(OPERATION, contract), contract),
    recipes=recipes,
    corners=lambda contract: vast(OPERATION.shapes(contract), contract, "M", "N"),
    work=work,
    check=oracle.check,
    excludes=excludes_windows,
    judge=oracle.judge,
    canonical=canonical,
    cuts=cuts(ARGUMENTS),
    standouts=standouts,
    simpler=simpler_queries,
    assertions=assertions,
    picture=partial(logits_picture, oracle.answers),
)
