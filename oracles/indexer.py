"""The k best keys by float64 logits, allowing only swaps within the logits' error bounds."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from kernelfuzz._core.case import Args
from kernelfuzz.oracles import mqa_logits
from kernelfuzz.oracles._dots import TENSOR_CORE_BITS
from kernelfuzz.oracles.formats import FP8
from kernelfuzz.oracles.window_top_k import SelectionContract, judge_selection


@dataclass(frozen=True, kw_only=True)
class IndexerContract(SelectionContract):
    dtypes: Sequence[torch.dtype] = FP8[:1]
    accumulator_bits: int = TENSOR_CORE_BITS


check = mqa_logits.check


def judge(args: Args, out: torch.Tensor, contract: IndexerContract) -> None:
    for rows, logits, bound in mqa_logits.answers(args, contract.accumulator_bits):
        judge_selection(args, rows, logits - bound, logits + bound, out[rows], contract)


def scores(args: Args, contract: IndexerContract) -> tuple[torch.Tensor, torch.Tensor]:
    """The lowest and the highest that each logit may be."""
    _, *parts = zip(*mqa_logits.answers(args, contract.accumulator_bits), strict=True)
    logits, bound = map(torch.cat, parts)
    return logits - bound, logits + bound
