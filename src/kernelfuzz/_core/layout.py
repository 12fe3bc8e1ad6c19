"""How a tensor lies in memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Annotated, Any, Literal, get_args

from annotated_types import Interval

Fill = Literal["nan", "high", "low", "zero"]
Fence = Literal["none", "start", "end"]

UsualKind = Literal[
    "offset",
    "padded",
    "inner_padded",
    "strided",
    "transposed",
    "permuted",
    "heads_first",
    "shared",
    "huge_stride",
    "huge_batch",
    "fenced",
]
Kind = Literal[UsualKind, "strided_vectors", "huge_column_stride"]
USUAL_KINDS: tuple[Kind, ...] = get_args(UsualKind)
ALL_LAYOUTS: tuple[Kind, ...] = get_args(Kind)
# For a tensor that is never gigabytes long, such as scales.
NEAR_KINDS = tuple(kind for kind in ALL_LAYOUTS if not kind.startswith("huge"))

# Released names, which contracts and case files may use.
KIND_ALIASES = {"far": "huge_stride", "far_columns": "huge_column_stride", "vast": "huge_batch"}
FIELD_ALIASES = {"reach": "span", "preceded": "rows_before"}

MOST_DISTANT_ROWS = 64  # each takes a page of its own, so `span` is ignored for more
_MOST_DISTANT_COLUMNS = 2**14  # on a CPU, whose pages are small
MOST_ROWS = 2**16 - 1  # that a batch is grown to: every axis of a CUDA grid takes as many
MOST_BLOCKS = 2**24  # that a cache is grown to
_HEADS_FIRST = (0, 2, 1, 3)

Count = Annotated[int, Interval(ge=0, le=2**40)]


@dataclass(frozen=True)
class Layout:
    """Relative to the shape, so that it survives shrinking. Rows are the outermost axis."""

    offset: Count = 0  # elements from an aligned address to the first element
    padding: Count = 0  # elements between rows
    align: Count = 0  # the row stride is rounded up to a multiple of this many bytes
    step: Annotated[int, Interval(ge=1, le=2**40)] = 1  # elements from one column to the next
    transposed: bool = False  # the axes lie in reverse order
    # The last row starts at least this many elements after the first.
    span: Annotated[int, Interval(ge=0, le=2**34)] = 0
    # So many copies of the first row come first, in one packed batch.
    rows_before: Annotated[int, Interval(ge=0, le=MOST_BLOCKS)] = 0
    fence: Fence = "none"  # which end touches unmapped memory
    fill: Fill = "nan"  # what surrounds the elements
    order: tuple[Count, ...] = ()  # the axes from the outermost to the innermost
    gaps: tuple[Count, ...] = ()  # for each axis, the unused positions after its last one
    # It shares so many outer axes with the other tensors of its buffer, and lies beside them there.
    shared_axes: Count = 0
    heads_first: bool = False  # a cache [blocks, P, G, D] lies as [blocks, G, P, D]

    def changes(self) -> dict[str, Any]:
        """The fields that differ from a packed tensor's."""
        values = ((f.name, getattr(self, f.name), f.default) for f in fields(self))
        return {name: value for name, value, default in values if value != default}

    def kinds(self) -> set[str]:
        """In the words of a contract's `layouts`."""
        present = {
            "offset": self.offset,
            "padded": self.padding or self.align,
            "inner_padded": any(self.gaps) or self.shared_axes > 1,
            "strided": self.step > 1,
            "transposed": self.transposed,
            "permuted": self.order,
            "heads_first": self.heads_first,
            "shared": self.shared_axes,
            "huge_stride": self.span and not self.transposed,
            "huge_column_stride": self.span and self.transposed,
            "huge_batch": self.rows_before,
            "fenced": self.fence != "none",
        }
        return {kind for kind, value in present.items() if value}

    def fits(self, ndim: int) -> bool:
        permutes = sorted(self.order) in ([], list(range(ndim)))
        if self.heads_first and (self.order or ndim != len(_HEADS_FIRST)):
            return False
        return permutes and len(self.gaps) in (0, ndim) and self.shared_axes <= ndim

    def memory_order(self, ndim: int) -> list[int]:
        order = _HEADS_FIRST if self.heads_first else self.order or range(ndim)
        return list(order)[:: -1 if self.transposed else 1]

    def outermost_first(self, values: Sequence[int]) -> list[int]:
        """Puts a shape or its strides in the order of memory."""
        return [values[axis] for axis in self.memory_order(len(values))]

    def mappable(self, shape: Sequence[int], device: str = "cpu") -> "Layout":
        """Without `span`, if there would be too many pages to map."""
        most = _MOST_DISTANT_COLUMNS if self.transposed and device == "cpu" else MOST_DISTANT_ROWS
        fits = not self.span or (len(shape) > 1 and self.outermost_first(shape)[0] <= most)
        return self if fits else replace(self, span=0)

    def strides(self, shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
        order, strides, stride = self.memory_order(len(shape)), [0] * len(shape), self.step
        for axis in reversed(order):
            strides[axis] = stride
            stride *= max(shape[axis], 1) + (self.gaps[axis] if self.gaps else 0)
        if len(shape) > 1:
            rows = order[0]
            row = max(strides[rows] + self.padding, -(-self.span // max(shape[rows] - 1, 1)))
            unit = max(self.align // itemsize, 1)
            strides[rows] = -(-row // unit) * unit
        return tuple(strides)


PACKED = Layout()
Layouts = Mapping[str, Layout]


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Elements from the first to the last."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def rows_before(layouts: Layouts) -> int:
    """The rows that a huge batch has ahead of the case's own."""
    return max((layout.rows_before for layout in layouts.values()), default=0)
