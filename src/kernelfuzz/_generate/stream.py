"""The endless, seeded sequence of drafts.

Drafts come in groups that share a shape and a layout, because many kernels compile anew for each.
A draft's key means the same input on every device; a slower device only takes fewer of them.
"""

import itertools
import random
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

import torch

from kernelfuzz._case import Args, Case, Layouts
from kernelfuzz._contract import Contract
from kernelfuzz._generate.draws import Draw, draw_each
from kernelfuzz._generate.layouts import layouts
from kernelfuzz._operation import Operation, Recipe, Shape, sizes
from kernelfuzz._search.budget import WHOLE, Shard

_GROUPS_AT_ONCE = 8
# Drawing a recipe takes longer than judging a small case, so the rest of a group reseeds these.
_DRAWN_RECIPES = 6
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
    size: int  # about the number of elements

    @property
    def recipe_key(self) -> str:
        return _drawn_as(self.key)[0]

    def expand(self, device: torch.device) -> Args:
        turn = _drawn_as(self.key)[1]
        recipe: Recipe = _reseeded(self.recipe, turn) if turn else self.recipe
        return recipe.expand(device)


def _drawn_as(key: str) -> tuple[str, int]:
    """The key of a draft's recipe, and how often the group has used that before."""
    name, _, index = key.rpartition("/")
    if not index.isdigit():
        return key, 0
    turn, place = divmod(int(index), _DRAWN_RECIPES)
    return f"{name}/{place}", turn


def _reseeded(part: Any, turn: int) -> Any:
    if isinstance(part, list):
        return [_reseeded(item, turn) for item in part]
    if not is_dataclass(part) or isinstance(part, type | Given):
        return part
    values = {field.name: _reseeded(getattr(part, field.name), turn) for field in fields(part)}
    if "seed" in values:
        values["seed"] = (values["seed"] + turn * 0x9E3779B1) % 2**30
    return replace(part, **values)


@dataclass(frozen=True, eq=False)
class Given:
    """The recipe of a case that was not drawn but stored, imported or mutated."""

    case: Case
    family: str

    def expand(self, device: torch.device) -> Args:
        return self.case.expand(device)

    def families(self) -> list[str]:
        return [self.family]


def as_draft(op: Operation, case: Case, key: str, family: str, effort: float = 1) -> Draft:
    axes = {axis for argument in op.arguments for axis in argument.axes}
    shape = {axis: size for axis, size in sizes(op, case.args).items() if axis in axes}
    return Draft(key, shape, case.layouts, Given(case, family), effort, case.size)


def drafts(
    op: Operation, contract: Contract, seed: int, pace: Callable[[], Pace], shard: Shard = WHOLE
) -> Generator[list[Draft], None, None]:
    """Yields groups, of which some are empty."""
    shapes = op.shapes(contract)

    def group(draw: Draw, number: int) -> list[Draft]:
        name = f"{seed}/{number}"
        shape = draw(shapes, f"{name}/shape")
        count = share(op, shape, op.work(shape), pace(), name)
        if count == 0:
            return []
        placement = draw(layouts(op.arguments, shape, contract), f"{name}/layouts")
        recipes = op.recipes(shape, contract)
        keys = [f"{name}/{index}" for index in range(count)]
        drawn = [draw(recipes, key) for key in keys[:_DRAWN_RECIPES]]
        return [
            Draft(key, shape, placement, recipe, _effort(key, pace()), op.work(shape))
            for key, recipe in zip(keys, itertools.cycle(drawn))
        ]

    yield from each_group(shard, group)


def each_group(shard: Shard, group: Callable[[Draw, int], list[Draft]]) -> Iterator[list[Draft]]:
    """Shards deal the groups out in turn, so that none repeats another."""
    numbers = itertools.count(shard.number - 1, shard.count)
    while True:
        yield from draw_each(list(itertools.islice(numbers, _GROUPS_AT_ONCE)), group)


def _effort(key: str, pace: Pace) -> float:
    chance = random.Random(f"{key}/effort").random()
    return pace.deepest if chance < 1 / 32 else 1 if chance < 1 / 4 else 1 / 16


def share(op: Operation, shape: Shape, work: int, pace: Pace, group: str) -> int:
    """How many drafts of a group a device takes."""
    work = max(work + pace.row_cost * int(shape.get(op.rows, 0)), 1)
    if work > pace.largest:
        return 0
    most = min(pace.drafts, _STUDIED_DRAFTS) if op.study else pace.drafts
    return min(int(pace.allowance / work + random.Random(group).random()), most)
