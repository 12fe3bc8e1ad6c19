"""The endless, seeded sequence of drafts.

Drafts come in groups that share a shape and a layout, because many kernels compile anew for each.
A draft's key means the same input on every device; a slower device only takes fewer of them.
"""

import itertools
import random
from collections.abc import Callable, Generator
from dataclasses import dataclass

import torch

from kernelfuzz._case import Args, Layouts
from kernelfuzz._contract import Contract
from kernelfuzz._generate.draws import Draw, draw_each
from kernelfuzz._generate.layouts import layouts
from kernelfuzz._operation import Operation, Recipe, Shape

_GROUPS_AT_ONCE = 8
_STUDIED_DRAFTS = 6  # each takes as long as dozens of others


@dataclass(frozen=True)
class Pace:
    """How much of each group a device takes, in elements."""

    drafts: int  # at most
    allowance: int  # on average; a larger shape is taken only now and then
    largest: int
    deepest: float  # the effort that a few drafts are studied with
    row_cost: int = 0  # the interpreter's time goes by programs


GPU = Pace(drafts=24, allowance=2**26, largest=2**28, deepest=16)
CPU = Pace(drafts=2, allowance=2**19, largest=2**24, deepest=4)
INTERPRETER = Pace(drafts=1, allowance=2**17, largest=5 * 2**20, deepest=1, row_cost=2**13)


@dataclass(frozen=True)
class Draft:
    key: str  # seed/group/number
    shape: Shape
    layouts: Layouts
    recipe: Recipe
    effort: float  # most drafts are studied briefly, so that there can be many

    def expand(self, device: torch.device) -> Args:
        return self.recipe.expand(device)


def drafts(
    op: Operation, contract: Contract, seed: int, pace: Callable[[], Pace]
) -> Generator[list[Draft], None, None]:
    """Yields groups, of which some are empty."""
    shapes = op.shapes(contract)

    def group(draw: Draw, number: int) -> list[Draft]:
        name = f"{seed}/{number}"
        shape = draw(shapes, f"{name}/shape")
        count = _count(op, shape, pace(), random.Random(name).random())
        if count == 0:
            return []
        placement = draw(layouts(op.arguments, shape, contract), f"{name}/layouts")
        recipes = op.recipes(shape, contract)
        keys = [f"{name}/{index}" for index in range(count)]
        return [
            Draft(key, shape, placement, draw(recipes, key), _effort(key, pace())) for key in keys
        ]

    for first in itertools.count(0, _GROUPS_AT_ONCE):
        yield from draw_each(range(first, first + _GROUPS_AT_ONCE), group)


def _effort(key: str, pace: Pace) -> float:
    chance = random.Random(f"{key}/effort").random()
    return pace.deepest if chance < 1 / 32 else 1 if chance < 1 / 4 else 1 / 16


def _count(op: Operation, shape: Shape, pace: Pace, chance: float) -> int:
    work = max(op.work(shape) + pace.row_cost * int(shape.get(op.rows, 0)), 1)
    if work > pace.largest:
        return 0
    most = min(pace.drafts, _STUDIED_DRAFTS) if op.study else pace.drafts
    return min(int(pace.allowance / work + chance), most)
