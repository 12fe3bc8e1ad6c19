"""Which failures count as one fault.

A shrunk case shows what a fault needs: a layout, a large batch, ties. A failure with the same
symptom and all those traits is taken for the same fault; any other waits to be shrunk in its turn.

Of a wrong value only the size is known, and one fault gives all sizes. So a gross error
stands for every other, and a subtle one for the other subtle ones.

A kernel that takes a tensor for contiguous fails on most of its layouts, and in whatever way the
stray elements decide. Those failures are one fault.
"""

from dataclasses import dataclass, replace

from kernelfuzz._core.case import Case, tensors
from kernelfuzz._core.errors import Fault
from kernelfuzz._core.layout import Layouts
from kernelfuzz._core.operation import Operation
from kernelfuzz._core.outcome import Outcome
from kernelfuzz._core.report import Finding
from kernelfuzz._engine.execute.messages import Source
from kernelfuzz._engine.search.stream import CaseSpec, axis_sizes

_SMALL = 8  # an axis that shrinks to this is not what the fault needs
_GROSS = 2**-5  # of its row's largest value: several times what any format's rounding explains
# The layouts that differ from a packed one in their strides, and what misreading one leads to.
_STRIDED = {"padded", "inner_padded", "strided", "transposed", "permuted", "shared"}
_HUGE = {"huge_stride", "huge_column_stride"}
_MISREAD = ("memory", "crash", "invalid", "wrong")

Symptom = tuple[str, str]


@dataclass(frozen=True)
class Failed:
    spec: CaseSpec
    outcome: Outcome
    fault: Fault
    history: tuple[Source, ...]
    # Large batches often take another kernel, so they queue apart.
    large_batch: bool

    @property
    def symptom(self) -> Symptom:
        return self.fault.kind, self.fault.cause

    @property
    def queue(self) -> tuple[Symptom, bool]:
        return self.symptom, self.large_batch

    @property
    def oddity(self) -> int:
        """The plainest failure is the most telling, and explains the most others."""
        return len(_traits(self.fault)) + len(layout_traits(self.spec.layouts))


@dataclass(frozen=True)
class Needs:
    """What a shrunk case has kept, and so what its fault needs."""

    layouts: frozenset[str]
    traits: frozenset[str]
    sizes: dict[str, int]  # of the large axes
    error: float | None


def needs_of(op: Operation, case: Case, fault: Fault) -> Needs:
    large = {axis: size for axis, size in axis_sizes(op, case.args).items() if size > _SMALL}
    given = {name: layout for name, layout in case.layouts.items() if name in tensors(case.args)}
    return Needs(layout_traits(given), fault.traits, large, fault.error)


def _traits(fault: Fault) -> frozenset[str]:
    return fault.traits if fault.error is None else frozenset(["subtle"] * (fault.error < _GROSS))


def _stands_for(error: float, other: float) -> bool:
    return error >= _GROSS or other < _GROSS


@dataclass
class Group:
    """A finding, with the failures that it stands for. A known one stands for as few as it can."""

    finding: Finding
    symptoms: set[Symptom]
    needs: Needs

    def explains(self, failed: Failed) -> bool:
        needs, shape = self.needs, failed.spec.shape
        if failed.symptom not in self.symptoms:
            return False
        if failed.fault.kind == "hang" and not self.finding.known:
            return True  # telling two apart would cost minutes
        if self._has_its_strides(failed.fault.kind, layout_traits(failed.spec.layouts)):
            return True
        if needs.layouts:
            return needs.layouts <= layout_traits(failed.spec.layouts)
        if needs.error is not None and failed.fault.error is not None and not self.finding.known:
            return _stands_for(needs.error, failed.fault.error)
        large_enough = all(size <= shape.get(axis, size) for axis, size in needs.sizes.items())
        return needs.traits <= failed.fault.traits and large_enough

    def absorb(self, symptom: Symptom, kind: str, needs: Needs) -> bool:
        """Count a shrunk case, if it repeats this finding."""
        ours = self.needs
        alike = ours.traits <= needs.traits and ours.sizes.keys() == needs.sizes.keys()
        if self.finding.known:  # two shrinks of one fault end within a halving of each other
            alike = alike and all(2 * needs.sizes[a] >= size for a, size in ours.sizes.items())
        elif ours.error is not None and needs.error is not None:
            alike = _stands_for(ours.error, needs.error)
        # A misread layout has many symptoms; otherwise the symptom is part of the fault.
        same = kind == self.finding.kind if needs.layouts else symptom in self.symptoms and alike
        same = same or self._wraps_too(kind)
        same = same and needs.layouts == ours.layouts
        if not (same or self._has_its_strides(kind, needs.layouts)):
            return False
        self.symptoms.add(symptom)
        smallest = {a: min(n, needs.sizes[a]) for a, n in ours.sizes.items() if a in needs.sizes}
        self.needs = replace(ours, sizes=smallest)
        self.finding.count += 1
        return True

    def _wraps_too(self, kind: str) -> bool:
        """An offset that wraps may land anywhere, and so gives any of those symptoms."""
        wraps = any(trait.startswith("huge_") for trait in self.needs.layouts)
        return wraps and not self.finding.known and {kind, self.finding.kind} <= {*_MISREAD}

    def _has_its_strides(self, kind: str, layouts: frozenset[str]) -> bool:
        """Whether this finding ignores strides, and these layouts give those tensors odd ones."""
        ours = self.needs.layouts
        if self.finding.known or not {kind, self.finding.kind} <= {*_MISREAD}:
            return False
        # One that needs a huge stride or an offset has another fault.
        plain = all(trait.split()[0] in _STRIDED for trait in ours)
        return bool(ours) and plain and _with_strides(ours) <= _with_strides(layouts)


def _with_strides(traits: frozenset[str]) -> set[str]:
    return {name for kind, name in map(str.split, traits) if kind in _STRIDED | _HUGE}


def layout_traits(layouts: Layouts) -> frozenset[str]:
    return frozenset(f"{kind} {name}" for name, one in layouts.items() for kind in one.kinds())
