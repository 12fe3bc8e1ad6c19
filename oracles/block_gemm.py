"""out[m, n] = Σ_k a[m, k] · a_scale[m, k // bk] · b[n, k] · b_scale[n // bn, k // bk]"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch

from kernelfuzz._core.case import Args, expect_input
from kernelfuzz._core.contract import term
from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.verdict import Range
from kernelfuzz.oracles import _gemm, formats
from kernelfuzz.oracles._dots import TENSOR_CORE_BITS, WIDE_BITS, Dots, check_ranges, dots
from kernelfuzz.oracles._ranking import row_chunks
from kernelfuzz.oracles.w8a8_gemm import MAX_K

SCALES = ("a_scale", "b_scale")


@dataclass(frozen=True, kw_only=True)
class BlockGemmContract(_gemm.GemmContract):
    dtypes: Sequence[torch.dtype] = (formats.FP8[0], torch.int8)
    blocks: Sequence[Sequence[int]] = term(((128, 128),), partial(_gemm.common_tuples, "blocks"))
    scales: Literal["any", "power_of_two"] = "any"
    accumulator_bits: int = TENSOR_CORE_BITS  # for FP8; 23 for fp32

    def __post_init__(self) -> None:
        super().__post_init__()
        _gemm.check_blocks(self.blocks, "each of the contract term blocks")

    def excludes(self, args: Args) -> str | None:
        if tuple(args["block"]) not in map(tuple, self.blocks):
            return f"the contract does not list the block {args['block']}"
        if self.scales == "power_of_two" and not all(_is_power(args[n]).all() for n in SCALES):
            return "the contract takes only scales that are powers of two"
        return super().excludes(args)


def _is_power(scales: torch.Tensor) -> torch.Tensor:
    return formats.lowest_bit(scales.double()) == scales


def check(args: Args) -> None:
    _gemm.check(args)
    _gemm.check_blocks([args["block"]], "block")
    (columns, depth), (bn, bk) = args["b"].shape, args["block"]
    due = [-(-columns // bn), -(-depth // bk)]
    if list(args["b_scale"].shape) != due:
        raise SetupError(f"b_scale has shape {list(args['b_scale'].shape)}, but should have {due}")
    if bk > MAX_K:
        raise SetupError(f"bk is {bk}, but should be at most {MAX_K}")
    for name, scale in zip("ab", SCALES, strict=True):
        expect_input(name, args[name], ~args[name].float().isnan(), "cannot be NaN")
        expect_input(scale, args[scale], args[scale] > 0, "should be positive")
        check_ranges(scale, args[scale])


def _in_blocks(matrix: torch.Tensor, size: int) -> torch.Tensor:
    """[rows, K] becomes [blocks, rows, size]."""
    size = min(size, matrix.shape[1])
    padded = torch.nn.functional.pad(matrix.float().double(), (0, -matrix.shape[1] % size))
    return padded.view(len(matrix), -1, size).transpose(0, 1)


def _scaled_sum(each: Dots, scale: torch.Tensor) -> Dots:
    """Of the blocks' dots. It is exact only if all the scales that count are powers of two."""
    unit = (each.left_unit * each.right_unit * scale).where(_is_power(scale), 0)
    return Dots(
        values=(each.values * scale).sum(0),
        magnitude=(each.magnitude * scale).sum(0),
        left_unit=unit.masked_fill(each.magnitude == 0, torch.inf).amin(0),
        right_unit=unit.new_ones(1),
        # A block adds a sum, and up to three roundings of its scales.
        terms=each.terms.sum(0) + 4 * len(scale),
        error=(each.error * scale).sum(0),
        decoding=each.decoding,
    )


def ranges(args: Args, contract: BlockGemmContract) -> Iterator[Range]:
    a, (bn, bk), columns = args["a"], args["block"], len(args["b"])
    b = _in_blocks(args["b"], bk)
    b_scale = args["b_scale"][torch.arange(columns, device=a.device) // bn].double().T[:, None]
    precision = WIDE_BITS if a.dtype == torch.int8 else contract.accumulator_bits
    for rows in row_chunks(len(a), columns * len(b)):
        each = dots(_in_blocks(a[rows], bk), b, a.dtype, precision)
        sums = _scaled_sum(each, args["a_scale"][rows].double().T[..., None] * b_scale)
        yield _gemm.answer(rows, sums, b.new_ones(1), None, args["out_dtype"], contract)
