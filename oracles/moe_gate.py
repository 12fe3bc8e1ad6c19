"""Softmax or sigmoid, then the k best experts: the routing rule with a single group."""

from typing import Any

import torch

from kernelfuzz._core.case import Args, first_index
from kernelfuzz._core.errors import Failure, unknown
from kernelfuzz.oracles import _routing
from kernelfuzz.oracles._outputs import INDICES, expect_tensor


def scoring(args: Args) -> str:
    return str(args.get("scoring", "softmax"))


def check(args: Args) -> None:
    _routing.check(args)
    if scoring(args) not in _routing.SCORINGS:
        raise unknown("scoring", scoring(args), _routing.SCORINGS)


def judge(args: Args, output: Any, contract: _routing.RouterContract) -> None:
    _routing.judge(args, output, contract, scoring(args))
    if args.get("token_expert_indices"):
        _judge_positions(output[2], output[1])


def _judge_positions(given: Any, ids: torch.Tensor) -> None:
    """[t, j] is j·T + t, whichever experts were chosen."""
    tokens, k = ids.shape
    given = expect_tensor(given, ids, (tokens, k), INDICES, "token_expert_indices")
    expected = torch.arange(tokens * k, device=ids.device).view(k, tokens).T
    if (given != expected).any():
        index = first_index(given != expected)
        raise Failure(
            "wrong",
            "gives wrong token_expert_indices",
            f"token_expert_indices{list(index)} is {int(given[index])}, "
            f"but should be {int(expected[index])}",
        )
