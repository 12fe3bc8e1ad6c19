"""Finds the axes of a reference's outputs, and whether its rows are independent."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import torch

from kernelfuzz._core import axes
from kernelfuzz._core.argument import Argument
from kernelfuzz._core.case import tensors
from kernelfuzz._core.slicing import select
from kernelfuzz._ops._inference.probing import Probe, agree
from kernelfuzz._ops._inference.sizes import Variable

_PRIMES = (3, 5, 7, 11, 13, 2, 17, 19)


def output_axes(
    probe: Probe, variables: Sequence[Variable], count: int
) -> list[tuple[str, ...]] | None:
    """None, unless a simple expression gives each size in the example and in other calls."""
    trials = [{variable.name: variable.value for variable in variables}]
    for turn in (0, 1):
        primes = itertools.cycle(_PRIMES[turn:])
        trials.append(
            {v.name: v.value + prime for v, prime in zip(variables, primes, strict=False)}
        )

    def shapes_with(values: Mapping[str, int]) -> list[tuple[int, ...]]:
        sizes = {p: n for v in variables for p, n in v.sizes(values[v.name]).items()}
        integers = {v.name: values[v.name] for v in variables if v.is_argument}
        answer = probe.answer(probe.in_sizes(sizes, integers)) or []
        return [tuple(part.shape) for part in answer[:count]]

    if not all(shapes := [shapes_with(values) for values in trials]):
        return None
    # A size that rounds to whole groups, or has a cap, looks constant until one is far away.
    for variable in variables:
        for far in (2, 2 * variable.value + 1):
            if seen_far := shapes_with(values := trials[0] | {variable.name: far}):
                trials.append(values)
                shapes.append(seen_far)
    found = []
    for seen in zip(*shapes, strict=True):
        labels = [_label(trials, sizes) for sizes in zip(*seen, strict=False)]
        if None in labels or len({len(shape) for shape in seen}) > 1:
            return None
        found.append(tuple(map(str, labels)))
    return found


def _label(trials: Sequence[Mapping[str, int]], sizes: Sequence[int]) -> str | None:
    for label in _candidates(trials[0], sizes[0]):
        if [axes.parse(label).size(values) for values in trials] == list(sizes):
            return label
    return None


def _candidates(values: Mapping[str, int], size: int) -> Iterator[str]:
    yield str(size)
    for count in (1, 2, 3):
        for names in itertools.combinations(values, count):
            factor, extra = divmod(size, math.prod(values[name] for name in names))
            text = "*".join(
                [*[str(factor)] * (factor in (2, 3)), *names, *[str(factor)] * (factor > 3)]
            )
            yield text + (f"+{extra}" if extra else "")


def batch_axis(
    probe: Probe, arguments: Sequence[Argument], outputs: Sequence[Argument], variable: Variable
) -> str | None:
    """The variable, if the reference gives each row of it the same answer in other company."""
    name, rows = variable.name, variable.value + 2
    given = [argument for argument in arguments if argument.is_tensor]
    changed = [*outputs, *(argument for argument in given if argument.access == "updated")]
    pointed_at = any(set(places) & set(variable.places) for places in probe.limits.values())
    if pointed_at or variable.is_argument or probe.cumulative:
        return None
    if not all(one.axes.count(name) == 1 for one in changed):
        return None
    whole = dict(probe.in_sizes(variable.sizes(rows), {}))
    for one in (a for a in given if name in a.axes and whole[a.name].is_floating_point()):
        # The rows of an example may all be alike, or few.
        shape = [rows if axis == name else 1 for axis in one.axes]
        scale = torch.linspace(0.5, 1, rows).view(shape)
        whole[one.name] = (whole[one.name].float() * scale).to(whole[one.name].dtype)
    known = axes.solve({a.name: (a.axes, tensors(whole)[a.name].shape) for a in given}, {})
    together, described = probe.answer(whole), [*outputs, *given]
    # These have no row in common, so one of them lacks any row that decides for all.
    for index in (torch.tensor([rows - 1, 0, 0]), torch.tensor([1, 1])):
        part = whole | {a.name: select(a, whole[a.name], name, index, known) for a in given}
        if together is None or (apart := probe.answer(part)) is None:
            return None
        both = zip(described, together[-len(described) :], strict=True)
        expected = [select(one, tensor, name, index, known) for one, tensor in both]
        if not agree(expected, apart[-len(described) :]):
            return None
    return name
