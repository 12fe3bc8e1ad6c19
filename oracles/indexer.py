"""The k best keys by float64 logits, allowing only swaps within the logits' error bounds."""

from dataclasses import dataclass
from typing import Any

from kernelfuzz._core.case import Args
from kernelfuzz.oracles import mqa_logits
from kernelfuzz.oracles._dots import TENSOR_CORE_BITS
from kernelfuzz.oracles._outputs import INDICES, expect_tensor
from kernelfuzz.oracles.window_top_k import SelectionContract, judge_selection


@dataclass(frozen=True, kw_only=True)
class IndexerContract(SelectionContract):
    accumulator_bits: int = TENSOR_CORE_BITS


def judge(args: Args, output: Any, contract: IndexerContract) -> None:
    ids = expect_tensor(output, args["q"], (len(args["q"]), args["k"]), INDICES)
    for answer in mqa_logits.answers(args, contract.accumulator_bits):
        low, high = answer.logits - answer.bound, answer.logits + answer.bound
        judge_selection(args, answer.rows, low, high, ids[answer.rows], contract)
