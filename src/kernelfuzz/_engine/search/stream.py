"""The endless, seeded sequence of cases.

Cases come in groups that share a shape and a layout, because many kernels compile anew for each.
A case's key means the same input on every device; a slower device only takes fewer of them.
"""

import itertools
import math
import random
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from kernelfuzz._core.axes import shape_of
from kernelfuzz._core.case import Args, Case, Sanitizer
from kernelfuzz._core.contract import Contract
from kernelfuzz._core.errors import Skip, one_line
from kernelfuzz._core.layout import Layout, Layouts
from kernelfuzz._core.legality import check
from kernelfuzz._core.operation import Operation, Shape, sizes
from kernelfuzz._core.trace import Configs
from kernelfuzz._engine.execute.messages import BRIEF
from kernelfuzz._engine.search.budget import WHOLE, Shard
from kernelfuzz._inputs.choices import generator
from kernelfuzz._inputs.layouts import draw_layouts
from kernelfuzz._inputs.making import make
from kernelfuzz._inputs.shapes import EFFORT, GROWN, PROGRAMS, ROWS_BEFORE, draw_shape, sizes_in
from kernelfuzz._ops.catalogue import find_operation

_REPEATED_COST = 3  # a group has this many times fewer cases if each takes many calls
_SHARED = 2 / 3  # of an operation's cases come from the shared families, beside its own
# Each time that a group has compiled so many bytes, it gets its usual cases once more. They then
# take about a fourth as long as the compiler did.
_CODE_PER_ROUND = 32 * 2**10


@dataclass(frozen=True)
class Pace:
    """How much of each group a device takes, in elements."""

    cases: int  # at most
    allowance: int  # on average; a larger shape is taken only now and then
    largest: int
    deepest: float  # the effort for a scheduled shape
    thorough: float = 1  # and for every fourth of the other cases
    spares: int = 0  # further ones for each of `cases` at least, to make up for compiling
    row_cost: int = 0  # the interpreter's time goes by programs
    huge_batches: bool = False  # it has the memory and the speed for batches of gigabytes


GPU = Pace(6, 2**26, 2**28, deepest=16, thorough=1 / 4, spares=3, huge_batches=True)
CPU = Pace(2, 2**19, 2**24, deepest=4, thorough=1 / 4)
INTERPRETER = Pace(1, 2**17, 5 * 2**20, deepest=1, row_cost=2**13)


@dataclass(frozen=True)
class CaseSpec:
    """What a case is made from, which is far cheaper to send to a worker than its tensors."""

    key: str  # seed/group/number
    shape: Shape
    layouts: Layouts
    effort: float
    size: int  # about the number of elements
    source: Case | tuple[str, Contract]  # a stored case, or the operation and contract to draw for
    origin: str = ""  # of a stored case
    shared: bool = False  # it has values from the shared families
    affordable: int = 0  # cases of its group, with the spare ones
    spare: bool = False  # it is taken only because its group has cost a compilation
    configs: Configs | int = field(default_factory=dict)  # or a turn, in which each has one
    # The sizes that were set and not drawn. The operation's inputs may not be made for those.
    forced: Mapping[str, int] = field(default_factory=dict)
    sanitizer: Sanitizer = ""

    @property
    def group(self) -> str:
        return self.key.rpartition("/")[0]

    def expand(self, device: torch.device) -> Args:
        if isinstance(self.source, Case):
            return self.source.expand(device)
        op, contract = find_operation(self.source[0]), self.source[1]
        if not self.forced:
            return make(op, contract, self.shape, self.key, self.shared, device)
        try:
            check(op, args := make(op, contract, self.shape, self.key, self.shared, device))
        except Exception as error:
            raise Skip(f"no input can be made at this size: {one_line(error)}") from error
        return args


def as_spec(op: Operation, case: Case, key: str, origin: str, effort: float = 1) -> CaseSpec:
    shape = axis_sizes(op, case.args)
    spec = CaseSpec(key, shape, case.layouts, effort, case.size, case, origin, case.shared)
    return replace(spec, configs=case.configs, sanitizer=case.sanitizer)


def axis_sizes(op: Operation, args: Args) -> Shape:
    known = sizes(op, args).items()
    return {axis: size for axis, size in known if axis.partition("[")[0] in op.variables}


def specs(
    op: Operation, contract: Contract, seed: int, pace: Callable[[], Pace], shard: Shard = WHOLE
) -> Generator[list[CaseSpec], None, None]:
    """Yields groups, of which some are empty."""
    for turn in turns(shard):
        rng = generator(name := f"{seed}/{turn}")
        yield group_of(op, contract, draw_shape(op, contract, rng, turn), name, rng, pace())


def turns(shard: Shard) -> Iterator[int]:
    """Shards deal the groups out in turn, so that none repeats another."""
    return itertools.count(shard.number - 1, shard.count)


def group_of(
    op: Operation,
    contract: Contract,
    shape: Shape,
    name: str,
    rng: np.random.Generator,
    pace: Pace,
    forced: Mapping[str, int] | None = None,
) -> list[CaseSpec]:
    """A shape with `forced` sizes is taken whenever the device can, as it was asked for."""
    shape = dict(shape)
    effort, filler = shape.pop(EFFORT, None), shape.pop(ROWS_BEFORE, 0)
    grown = shape.pop(GROWN, (op.tensors or op.arguments)[0].name)
    work, told = op.work(shape), {name: size for name, size in shape.items() if name != PROGRAMS}
    plain = CaseSpec(f"{name}/0", told, {}, BRIEF, work, (op.name, contract), forced=forced or {})
    if effort is None:
        layouts = draw_layouts(op, shape, contract, rng)
        fewest = bool(forced) and cost(op, shape, work, pace) <= pace.largest
        count = max(share(op, shape, work, pace, name), fewest)
        plain = replace(plain, layouts=layouts, affordable=count)
        return [_numbered(op, plain, n, pace) for n in range(min(count, _usual_cases(op, pace)))]
    if cost(op, shape, work, pace) > pace.largest or (filler and not pace.huge_batches):
        return []
    layouts = {grown: Layout(rows_before=filler)} if filler else {}
    return [replace(plain, layouts=layouts, effort=min(effort, pace.deepest), shared=not op.inputs)]


def spares(op: Operation, group: Sequence[CaseSpec], pace: Pace, code: int) -> Iterator[CaseSpec]:
    """The further cases of a group that has cost the compilation of so many bytes."""
    rounds = max(code // _CODE_PER_ROUND, pace.spares) if pace.spares else 0
    for number in range(len(group), min(len(group) * (1 + rounds), group[0].affordable)):
        yield _numbered(op, group[0], number, pace)


def _numbered(op: Operation, spec: CaseSpec, number: int, pace: Pace) -> CaseSpec:
    """The case of that number in the same group."""
    key = f"{spec.group}/{number}"
    shared = not op.inputs or (op.shared_inputs and _chance(f"{key}/shared") < _SHARED)
    effort = pace.thorough if _chance(f"{key}/effort") < 1 / 4 else BRIEF
    spare = number >= _usual_cases(op, pace)
    return replace(spec, key=key, shared=shared, effort=effort, spare=spare)


def _chance(name: str) -> float:
    return random.Random(name).random()


def _usual_cases(op: Operation, pace: Pace) -> int:
    fewer = min(pace.cases, max(pace.cases // _REPEATED_COST, 2))
    return fewer if op.takes_many_calls else pace.cases


def cost(op: Operation, shape: Shape, work: int, pace: Pace) -> int:
    return max(work + pace.row_cost * _programs(op, shape), 1)


def _programs(op: Operation, shape: Shape) -> int:
    """About how many a kernel launches: one for each row, or for each head of each row."""
    rows = int(shape[PROGRAMS] if PROGRAMS in shape else shape.get(op.rows, 0))
    # A stated cost has counted the heads, and a distribution test stops when its steps are spent.
    if op.cost or op.takes_many_calls or not op.tensors:
        return rows
    leading = shape_of(op.tensors[0].axes, sizes_in(shape))[:-1]
    return max(rows, math.prod(size or 1 for size in leading)) if leading[1:] else rows


def share(op: Operation, shape: Shape, work: int, pace: Pace, group: str) -> int:
    """How many cases of a group a device can afford."""
    work = cost(op, shape, work, pace)
    return 0 if work > pace.largest else int(pace.allowance / work + _chance(group))
