"""The endless, seeded sequence of cases.

Drafts come in groups that share a shape and a layout, because many kernels compile anew for each.
A spec's key means the same input on every device; a slower device only takes fewer of them.
"""

import itertools
import random
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

import torch

from kernelfuzz._core.case import Args, Case, Layout, Layouts
from kernelfuzz._core.contract import Contract
from kernelfuzz._core.operation import Corner, Operation, Recipe, Shape, sizes
from kernelfuzz._engine.execute.messages import BRIEF
from kernelfuzz._engine.search.budget import WHOLE, Shard
from kernelfuzz._inputs.draws import Draw, draw_each
from kernelfuzz._inputs.layouts import layouts

_GROUPS_AT_ONCE = 8
# Drawing a recipe takes longer than judging a small case, so the rest of a group reseeds these.
_DRAWN_RECIPES = 6
_STUDY_COST = 3  # a group has this many times fewer specs if they are studied


@dataclass(frozen=True)
class Pace:
    """How much of each group a device takes, in elements."""

    cases: int  # at most
    allowance: int  # on average; a larger shape is taken only now and then
    largest: int
    deepest: float  # the effort for a corner
    thorough: float = 1  # and for every fourth of the other specs
    spares: int = 0  # further specs for each of `specs`, to make up for compiling
    row_cost: int = 0  # the interpreter's time goes by programs
    vast: bool = False  # it has the memory and the speed for batches of gigabytes


GPU = Pace(6, 2**26, 2**28, deepest=16, thorough=1 / 4, spares=3, vast=True)
CPU = Pace(2, 2**19, 2**24, deepest=4, thorough=1 / 4)
INTERPRETER = Pace(1, 2**17, 5 * 2**20, deepest=1, row_cost=2**13)


@dataclass(frozen=True)
class CaseSpec:
    key: str  # seed/group/number
    shape: Shape
    layouts: Layouts
    recipe: Recipe
    effort: float
    size: int  # about the number of elements
    spare: bool = False  # worth its time only if the group has cost a compilation

    @property
    def recipe_key(self) -> str:
        return _drawn_as(self.key)[0]

    def expand(self, device: torch.device) -> Args:
        turn = _drawn_as(self.key)[1]
        recipe: Recipe = _reseeded(self.recipe, turn) if turn else self.recipe
        return recipe.expand(device)


def _drawn_as(key: str) -> tuple[str, int]:
    """The key of a case's recipe, and how often the group has used that before."""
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


def as_spec(op: Operation, case: Case, key: str, family: str, effort: float = 1) -> CaseSpec:
    axes = {axis for argument in op.arguments for axis in argument.axes}
    shape = {axis: size for axis, size in sizes(op, case.args).items() if axis in axes}
    return CaseSpec(key, shape, case.layouts, Given(case, family), effort, case.size)


def specs(
    op: Operation, contract: Contract, seed: int, pace: Callable[[], Pace], shard: Shard = WHOLE
) -> Generator[list[CaseSpec], None, None]:
    """Yields groups, of which some are empty."""
    shapes, corners = op.shapes(contract), list(op.corners(contract))

    def in_corner(draw: Draw, corner: Corner, name: str) -> list[CaseSpec]:
        shape, key = draw(corner.shapes, f"{name}/shape"), f"{name}/0"
        preceded, work = corner.preceded(shape), op.work(shape)
        if _cost(op, shape, work, pace()) > pace().largest or (preceded and not pace().vast):
            return []
        placement = {op.arguments[0].name: Layout(preceded=preceded)} if preceded else {}
        recipe = draw(op.recipes(shape, contract), key)
        return [CaseSpec(key, shape, placement, recipe, min(corner.effort, pace().deepest), work)]

    def group(draw: Draw, number: int) -> list[CaseSpec]:
        name = f"{seed}/{number}"
        if corner := next((corner for corner in corners if number in corner.turns), None):
            return in_corner(draw, corner, name)
        shape = draw(shapes, f"{name}/shape")
        work = op.work(shape)
        count, usual = share(op, shape, work, pace(), name), _usual_cases(op, pace())
        if count == 0:
            return []
        placement = draw(layouts(op.arguments, shape, contract), f"{name}/layouts")
        recipes = op.recipes(shape, contract)
        keys = [f"{name}/{index}" for index in range(count)]
        drawn = [draw(recipes, key) for key in keys[:_DRAWN_RECIPES]]
        return [
            CaseSpec(key, shape, placement, recipe, _effort(key, pace()), work, index >= usual)
            for index, (key, recipe) in enumerate(zip(keys, itertools.cycle(drawn)))
        ]

    yield from each_group(shard, group)


def each_group(
    shard: Shard, group: Callable[[Draw, int], list[CaseSpec]]
) -> Iterator[list[CaseSpec]]:
    """Shards deal the groups out in turn, so that none repeats another."""
    numbers = itertools.count(shard.number - 1, shard.count)
    while True:
        yield from draw_each(list(itertools.islice(numbers, _GROUPS_AT_ONCE)), group)


def _effort(key: str, pace: Pace) -> float:
    return pace.thorough if random.Random(f"{key}/effort").random() < 1 / 4 else BRIEF


def _usual_cases(op: Operation, pace: Pace) -> int:
    return min(pace.cases, max(pace.cases // _STUDY_COST, 2)) if op.study else pace.cases


def _cost(op: Operation, shape: Shape, work: int, pace: Pace) -> int:
    return max(work + pace.row_cost * int(shape.get(op.rows, 0)), 1)


def share(op: Operation, shape: Shape, work: int, pace: Pace, group: str) -> int:
    """How many cases of a group a device takes, with the spare ones."""
    work = _cost(op, shape, work, pace)
    if work > pace.largest:
        return 0
    most = _usual_cases(op, pace) * (1 + pace.spares)
    return min(int(pace.allowance / work + random.Random(group).random()), most)
