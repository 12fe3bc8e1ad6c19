"""Proposes smaller and plainer versions of a case, whatever its operation."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from kernelfuzz._core.axes import is_leading
from kernelfuzz._core.callbacks import by_name
from kernelfuzz._core.case import Args, Case, bits, elements, tensors
from kernelfuzz._core.contract import Contract
from kernelfuzz._core.errors import Fault
from kernelfuzz._core.layout import PACKED, Layout
from kernelfuzz._core.legality import is_legal
from kernelfuzz._core.operation import Operation, sizes
from kernelfuzz._core.roles import BlockTable, Index, Lengths
from kernelfuzz._core.slicing import lengths, nearest_length, variants

# The first sizes to try. They are few, and the same for every finding, as each may cost a compile.
_LADDER = (8, 64, 512, 4096, 32768)
_PIECES = 8  # of an axis or tensor, tried at each scale
_SCATTERED = {"strided", "transposed", "permuted", "heads_first", "inner_padded", "shared"}

Reduction = Callable[[Operation, Contract, Case, Fault], Iterable[Case]]


@dataclass(frozen=True)
class Complexity:
    """Shrinking only ever lowers this, and so it ends.

    Each measure is taken only if those before it tie, as the last needs seconds for a large case.
    """

    case: Case

    def __lt__(self, other: "Complexity") -> bool:
        if (size := elements(self.case.args)) != elements(other.case.args):
            return size < elements(other.case.args)
        return self._form < other._form if self._form != other._form else self._text < other._text

    @cached_property
    def _form(self) -> tuple[int, ...]:
        args, arrays = self.case.args, tensors(self.case.args)
        layouts = [one.changes() for name, one in self.case.layouts.items() if name in arrays]
        return (
            sum(value is not None for value in args.values())
            + sum(t.ndim for t in arrays.values()),
            sum(int((bits(t) != bits(t)[:1]).any()) for t in arrays.values() if t.ndim),
            sum(t.dtype in (torch.float16, torch.bfloat16) for t in arrays.values()),
            sum(map(len, layouts)),
            sum(v for changes in layouts for v in changes.values() if isinstance(v, int)),
        )

    @cached_property
    def _text(self) -> float:
        numbers = (v for v in self.case.args.values() if isinstance(v, torch.Tensor | int | float))
        return sum(_digits(torch.as_tensor(value)) for value in numbers)


def _digits(tensor: torch.Tensor) -> float:
    """About how long the values take to read."""
    values = tensor.double()
    finite = values[values.isfinite()]
    inexact = sum(
        int((_rounded(finite, digits).to(tensor.dtype).double() != finite).sum())
        for digits in ((1, 2, 3, 5) if tensor.is_floating_point() else ())
    )
    magnitude = finite[finite != 0].abs().log10().abs().log1p().sum() + (finite != 0).sum() / 4
    fractions = (finite != finite.round()).sum() / 2 + finite.signbit().sum() / 8
    return float(inexact + magnitude + fractions) + 4 * (values.numel() - len(finite))


def _rounded(values: torch.Tensor, digits: int) -> torch.Tensor:
    """To so many significant digits."""
    unit = 10 ** (values.abs().log10().floor() - digits + 1)
    return torch.where(values.isfinite() & (values != 0), (values / unit).round() * unit, values)


def _with(case: Case, variants: Iterable[Args]) -> Iterator[Case]:
    return (replace(case, args=args) for args in variants)


def all_at_once(op: Operation, contract: Contract, case: Case, fault: Fault) -> Iterator[Case]:
    """Packed, one distinct row and 8 columns in one step, without compiling for those between."""
    for row in itertools.islice(one_row(op, contract, replace(case, layouts={}), fault), 2):
        for axis in [axis for axis in lengths(op, row.args) if axis != op.rows]:
            yield from _leaps_along(op, contract, row, replace(fault, row=0), axis, _LADDER[:1])


def next_shapes(op: Operation, contract: Contract, case: Case, fault: Fault) -> Iterator[Case]:
    """One case of each of the first few shapes that follow if `all_at_once` loses the fault."""
    seen: set[tuple[int, ...]] = set()
    for row in itertools.islice(one_row(op, contract, case, fault), 1):
        packed, fault = replace(row, layouts={}), replace(fault, row=0)
        for step in itertools.chain([row], leaps(op, contract, packed, fault)):
            if len(seen) > len(_LADDER):
                return
            shape = tuple(size for one in tensors(step.args).values() for size in one.shape)
            if shape not in seen and is_legal(op, contract, step):
                seen.add(shape)
                yield step


def plainer_layouts(op: Operation, contract: Contract, case: Case, fault: Fault) -> Iterator[Case]:
    yield replace(case, layouts={})
    for name, layout in case.layouts.items():
        plainer = [PACKED, Layout(padding=1, fill=layout.fill), Layout(offset=1, fill=layout.fill)]
        plainer += [replace(layout, **{f: getattr(PACKED, f)}) for f in layout.changes()]
        for candidate in plainer:
            if candidate.kinds() <= layout.kinds() or layout.kinds() & _SCATTERED:
                yield replace(case, layouts={**case.layouts, name: candidate})


def fewer_arguments(op: Operation, contract: Contract, case: Case, fault: Fault) -> Iterator[Case]:
    for argument in op.arguments:
        if argument.keyword:
            yield replace(case, args={n: v for n, v in case.args.items() if n != argument.name})
        elif argument.optional and not argument.fixed:
            yield replace(case, args={**case.args, argument.name: None})


def one_row(op: Operation, contract: Contract, case: Case, fault: Fault) -> Iterator[Case]:
    """The failing row alone; or repeated, for a fault that needs a large batch."""
    count = lengths(op, case.args).get(op.rows, 0)
    suspects = range(min(count, _PIECES)) if fault.row is None else [min(fault.row, count - 1)]
    for copies in (nearest_length(op, contract, case.args, op.rows, 1), count):
        for row in suspects if count else ():
            yield from _keeping(op, case, op.rows, torch.full((copies,), row))


def _keeping(op: Operation, case: Case, axis: str, index: torch.Tensor) -> Iterator[Case]:
    return _with(case, variants(op, case.args, axis, index))


def _priorities(op: Operation, case: Case, axis: str, fault: Fault) -> Iterator[torch.Tensor]:
    """Orders of an axis that put first the positions on which the fault is likely to rest."""
    count = lengths(op, case.args)[axis]
    if op.priorities:
        yield from by_name(op.priorities, case.args, axis=axis, row=fault.row or 0, count=count)
    if count != sizes(op, case.args)[axis]:  # its positions are groups
        return
    if named := fault.at.get(axis):
        distance = (torch.arange(count)[:, None] - torch.tensor(named)).abs().amin(1)
        yield distance.argsort(stable=True)
    for argument in op.tensors:
        pointers = case.args.get(argument.name)
        role = argument.role
        if isinstance(role, Index | BlockTable) and role.into == axis and pointers is not None:
            live = pointers[(pointers >= 0) & (pointers < count)].long()
            yield (live.bincount(minlength=count) == 0).int().argsort(stable=True)


def leaps(op: Operation, contract: Contract, case: Case, fault: Fault) -> Iterator[Case]:
    """Straight to a small size, keeping what matters most."""
    for axis in lengths(op, case.args):
        yield from _leaps_along(op, contract, case, fault, axis, _LADDER)


def _leaps_along(
    op: Operation, contract: Contract, case: Case, fault: Fault, axis: str, ladder: Iterable[int]
) -> Iterator[Case]:
    count = lengths(op, case.args)[axis]
    for length in sorted({nearest_length(op, contract, case.args, axis, n) for n in ladder}):
        if length < count:
            everything = torch.arange(count)
            for order in (*_priorities(op, case, axis, fault), everything, everything.flip(0)):
                yield from _keeping(op, case, axis, order[:length].sort().values)


def halves(op: Operation, contract: Contract, case: Case, fault: Fault) -> Iterator[Case]:
    return _removals(op, contract, case, fault, finest=False)


def slivers(op: Operation, contract: Contract, case: Case, fault: Fault) -> Iterator[Case]:
    return _removals(op, contract, case, fault, finest=True)


def _removals(
    op: Operation, contract: Contract, case: Case, fault: Fault, finest: bool
) -> Iterator[Case]:
    """Shorten each axis by half, a quarter, ... one position: at either end, or by interest."""
    for axis, count in lengths(op, case.args).items():
        everything = torch.arange(count)
        orders = list(_priorities(op, case, axis, fault))
        orders[2:-1] = []  # the operation's own likeliest two, and the most general
        steps = [2**power for power in reversed(range((count - 1).bit_length()))]
        wanted = [count - step for step in steps] if finest else steps[:1]
        for length in dict.fromkeys(
            nearest_length(op, contract, case.args, axis, n) for n in wanted
        ):
            if not 0 < length < count:
                continue
            gap = count - length
            starts = [length, 0, *(range(gap, length, gap) if count <= _PIECES * gap else ())]
            kept = [torch.cat([everything[:s], everything[s + gap :]]) for s in starts]
            for index in [*kept, *(order[:length].sort().values for order in orders)]:
                yield from _keeping(op, case, axis, index)


def plainer_types(op: Operation, contract: Contract, case: Case, fault: Fault) -> Iterator[Case]:
    """A fault that survives these needs neither its dtype nor several leading axes."""
    given = [argument for argument in op.tensors if argument.name in tensors(case.args)]
    floats = {a.name: case.args[a.name].float() for a in given if torch.float32 in a.types}
    if not op.tensors or not op.tensors[0].values or torch.float32 in contract.dtypes:
        yield replace(case, args={**case.args, **floats})
    leading = [a for a in given if a.axes and is_leading(a.axes[0])]
    if leading and all(case.args[a.name].ndim > len(a.axes) for a in leading):
        flat = {a.name: case.args[a.name].flatten(0, 1) for a in leading}
        yield replace(case, args={**case.args, **flat})


def _changeable(op: Operation, case: Case) -> dict[str, Any]:
    return {a.name: case.args.get(a.name) for a in op.arguments if not a.fixed}


def shorter_lengths(op: Operation, contract: Contract, case: Case, fault: Fault) -> Iterator[Case]:
    for argument in op.tensors:
        counts = case.args.get(argument.name)
        if isinstance(argument.role, Lengths) and counts is not None and counts.numel():
            for shorter in (counts.clamp(max=1), counts.clamp(max=4), counts // 2, counts - 1):
                yield replace(case, args={**case.args, argument.name: shorter.clamp(min=0)})
            if argument.role.within in case.args:
                yield replace(case, args={**case.args, argument.role.within: int(counts.max())})


def simpler_values(op: Operation, contract: Contract, case: Case, fault: Fault) -> Iterator[Case]:
    yield from _with(case, by_name(op.simpler, case.args) if op.simpler else ())
    for name, value in _changeable(op, case).items():
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            for simple in _roundings(value):
                yield replace(case, args={**case.args, name: simple})
        elif isinstance(value, int | float):
            listed = next(one.values for one in op.arguments if one.name == name)
            for number in sorted(set(listed)) or (0, 1, 2, value // 2, value - 1):
                yield replace(case, args={**case.args, name: type(value)(number)})


def _roundings(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    values = tensor.double()
    for simple in (values.round(), *(_rounded(values, digits) for digits in (1, 2, 3, 5))):
        yield (simple + 0.0).to(tensor.dtype)


def blanks(op: Operation, contract: Contract, case: Case, fault: Fault) -> Iterator[Case]:
    """Zero or round ever smaller stretches of the last axis, in all rows alike."""
    for name, tensor in tensors(_changeable(op, case)).items():
        width = tensor.shape[-1] if tensor.ndim else 0
        plain = [torch.zeros_like(tensor)]
        if tensor.is_floating_point():
            plain += [torch.ones_like(tensor), *list(_roundings(tensor))[:3]]
        for pieces in sorted(
            {min(1, width), min(2, width), min(_PIECES, width), min(2 * _PIECES, width)} - {0}
        ):
            for columns in torch.arange(width).chunk(pieces):
                for source in plain if len(columns) in (1, width) else plain[:1]:
                    simple = tensor.clone()
                    bits(simple)[..., columns] = bits(source)[..., columns]
                    yield replace(case, args={**case.args, name: simple})


# The large steps come first, and those that change no shape before the small ones that do.
REDUCTIONS: tuple[Reduction, ...] = (
    *(all_at_once, one_row, plainer_layouts, leaps, fewer_arguments, halves),
    *(plainer_types, shorter_lengths, simpler_values, slivers, blanks),
)
