"""out = A · Bᵀ, where each element is an e2m1 value times the e8m0 scale of its group of 32."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from kernelfuzz._core.case import Args, expect_input
from kernelfuzz._core.contract import term
from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.verdict import Range
from kernelfuzz.oracles import _gemm, formats
from kernelfuzz.oracles._dots import WIDE_BITS, dots
from kernelfuzz.oracles._ranking import row_chunks

SHUFFLED_MULTIPLES = (32, 256)  # of N and K, so that the scales need no padding
# A group's dot is below 2^11. Within these, fp32 holds it times either scale, and the whole sum.
HIGHEST_SCALE, HIGHEST_PAIR = 127 + 116, 2 * 127 + 100


@dataclass(frozen=True, kw_only=True)
class MXFP4Contract(_gemm.GemmContract):
    # The byte; 0 is 2^-127, which a kernel that flushes subnormals loses.
    lowest_scale: int = term(0, max)

    def excludes(self, args: Args) -> str | None:
        if self.lowest_scale and any(
            args[name].min() < self.lowest_scale for name in ("a_scale", "b_scale")
        ):
            return f"the contract takes no scale byte below {self.lowest_scale}"
        return super().excludes(args)


def reorder(args: Args, shuffled: bool) -> Args:
    """The same call, with the weights and their scales in the other order."""
    move, move_scales = (
        (formats.shuffle, formats.shuffle_scales)
        if shuffled
        else (formats.unshuffle, formats.unshuffle_scales)
    )
    moved = {"b": move(args["b"]), "b_scale": move_scales(args["b_scale"])}
    return {**args, **moved, "preshuffled": shuffled}


def check(args: Args) -> None:
    _gemm.check(args)
    columns, depth, (n_unit, k_unit) = len(args["b"]), 2 * args["b"].shape[1], SHUFFLED_MULTIPLES
    if args.get("preshuffled"):
        if columns % n_unit or depth % k_unit:
            raise SetupError(f"preshuffled needs N a multiple of {n_unit} and K of {k_unit}")
        args = reorder(args, False)
    for name in ("a_scale", "b_scale"):
        scales = args[name]
        expect_input(name, scales, scales <= HIGHEST_SCALE, f"should be at most {HIGHEST_SCALE}")
    if (args["a_scale"].amax(0).int() + args["b_scale"].amax(0)).max() > HIGHEST_PAIR:
        raise SetupError("the scales of one group multiply to more than 2^100")


def ranges(args: Args, contract: MXFP4Contract) -> Iterator[Range]:
    args = reorder(args, False) if args.get("preshuffled") else args
    b = formats.from_mxfp4(args["b"], args["b_scale"])
    for rows in row_chunks(len(args["a"]), len(b)):
        a = formats.from_mxfp4(args["a"][rows], args["a_scale"][rows])
        sums = dots(a, b, torch.uint8, WIDE_BITS)
        yield _gemm.answer(rows, sums, b.new_ones(1), None, args["out_dtype"], contract)
