"""out[m, n] = a_scale[m] · b_scale[n] · Σ_k a[m, k] · b[n, k] + bias[n]"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from kernelfuzz._core.case import Args, bits, expect_input
from kernelfuzz._core.contract import term, union
from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.verdict import Range
from kernelfuzz.oracles import _gemm, formats
from kernelfuzz.oracles._dots import TENSOR_CORE_BITS, WIDE_BITS, check_ranges, dots
from kernelfuzz.oracles._ranking import row_chunks

SHUFFLED_MULTIPLES = (16, 32)  # of N and K
MAX_K = 2**17 - 1  # beyond it, int32 cannot hold every sum of int8 products


@dataclass(frozen=True, kw_only=True)
class W8A8Contract(_gemm.GemmContract):
    dtypes: Sequence[torch.dtype] = (formats.FP8[0], torch.int8)
    accumulator_bits: int = TENSOR_CORE_BITS  # for FP8; 23 for fp32
    per_tensor: Sequence[Literal["a", "b"]] = term((), union)  # each has one scale for all rows

    def excludes(self, args: Args) -> str | None:
        for name in self.per_tensor:
            if (args[f"{name}_scale"] != args[f"{name}_scale"][0]).any():
                return f"the contract takes one scale for all of {name}"
        return super().excludes(args)


def reorder(args: Args, shuffled: bool) -> Args:
    """The same call, with the weights in the other order."""
    move = formats.shuffle if shuffled else formats.unshuffle
    return {**args, "b": move(bits(args["b"])).view(args["b"].dtype), "preshuffled": shuffled}


def check(args: Args) -> None:
    _gemm.check(args)
    (columns, depth), (n_unit, k_unit) = args["b"].shape, SHUFFLED_MULTIPLES
    if depth > MAX_K:
        raise SetupError(f"K is {depth}, but should be at most {MAX_K}")
    if args.get("preshuffled") and (columns % n_unit or depth % k_unit):
        raise SetupError(f"preshuffled needs N a multiple of {n_unit} and K of {k_unit}")
    for name in ("a", "b"):
        expect_input(name, args[name], ~args[name].float().isnan(), "cannot be NaN")
        check_ranges(f"{name}_scale", args[f"{name}_scale"])
    if args["bias"] is not None:
        check_ranges("bias", args["bias"])


def ranges(args: Args, contract: W8A8Contract) -> Iterator[Range]:
    args = reorder(args, False) if args.get("preshuffled") else args
    a, b = args["a"], args["b"].float().double()
    precision = WIDE_BITS if a.dtype == torch.int8 else contract.accumulator_bits
    for rows in row_chunks(len(a), len(b)):
        sums = dots(a[rows].float().double(), b, a.dtype, precision)
        scale = args["a_scale"][rows].double() * args["b_scale"].double().T
        yield _gemm.answer(rows, sums, scale, args["bias"], args["out_dtype"], contract)
