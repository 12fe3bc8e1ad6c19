"""A case: one call's arguments, and how its tensors lie in memory."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

import numpy as np
import torch

# Values are tensors, numbers, booleans, dtypes or None, as the operation's signature says.
Args = Mapping[str, Any]

Fill = Literal["nan", "high", "low", "zero"]
Fence = Literal["none", "start", "end"]

MOST_FAR_ROWS = 64  # each takes a page of its own, so `reach` is ignored for more
_MOST_FAR_COLUMNS = 2**14  # on a CPU, whose pages are small
MOST_ROWS = 2**16 - 1  # that a batch is grown to: every axis of a CUDA grid takes as many


@dataclass(frozen=True)
class Layout:
    """Relative to the shape, so that it survives shrinking. Rows are the outermost axis."""

    offset: int = 0  # elements from an aligned address to the first element
    padding: int = 0  # elements between rows
    align: int = 0  # the row stride is rounded up to a multiple of this many bytes
    step: int = 1  # elements from one column to the next
    transposed: bool = False  # the axes lie in reverse order
    reach: int = 0  # the last row starts at least this many elements after the first
    preceded: int = 0  # by so many copies of the first row, in one packed batch
    fence: Fence = "none"  # which end touches unmapped memory
    fill: Fill = "nan"  # what surrounds the elements

    def changes(self) -> dict[str, Any]:
        """The fields that differ from a packed tensor's."""
        values = ((f.name, getattr(self, f.name), f.default) for f in fields(self))
        return {name: value for name, value, default in values if value != default}

    def kinds(self) -> set[str]:
        """In the words of a contract's `layouts`."""
        present = {
            "offset": self.offset,
            "padded": self.padding or self.align,
            "strided": self.step > 1,
            "transposed": self.transposed,
            "far": self.reach and not self.transposed,
            "far_columns": self.reach and self.transposed,
            "vast": self.preceded,
            "fenced": self.fence != "none",
        }
        return {kind for kind, value in present.items() if value}

    @property
    def outermost_first(self) -> slice:
        """Puts a shape or its strides in the order of memory."""
        return slice(None, None, -1 if self.transposed else 1)

    def within_reach(self, shape: tuple[int, ...], device: str = "cpu") -> "Layout":
        """Without `reach`, if there would be too many pages to map."""
        most = _MOST_FAR_COLUMNS if self.transposed and device == "cpu" else MOST_FAR_ROWS
        return self if shape[self.outermost_first][0] <= most else replace(self, reach=0)

    def strides(self, shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
        if self.transposed:
            shape = shape[::-1]
        strides = [self.step]
        for size in shape[:0:-1]:
            strides.insert(0, strides[0] * max(size, 1))
        if len(shape) > 1:
            row = max(strides[0] + self.padding, -(-self.reach // max(shape[0] - 1, 1)))
            unit = max(self.align // itemsize, 1)
            strides[0] = -(-row // unit) * unit
        return tuple(strides[::-1] if self.transposed else strides)


PACKED = Layout()
Layouts = Mapping[str, Layout]


@dataclass(frozen=True, eq=False)
class Case:
    args: Args  # tensors are packed, on the CPU
    layouts: Layouts = field(default_factory=dict)
    after: tuple["Case", ...] = ()  # calls that must come first, in the same process
    repeats: int = 1  # how often to try a failure that comes and goes

    @property
    def size(self) -> int:
        return elements(self.args)

    def expand(self, device: torch.device) -> Args:
        return {
            name: value.to(device) if isinstance(value, torch.Tensor) else value
            for name, value in self.args.items()
        }


def tensors(args: Args) -> dict[str, torch.Tensor]:
    return {name: value for name, value in args.items() if isinstance(value, torch.Tensor)}


def elements(args: Args) -> int:
    return sum(tensor.numel() for tensor in tensors(args).values())


_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory as integers: NaN equals itself, -0 differs from 0, and FP8 can be indexed."""
    return tensor.view(_INTEGERS[tensor.itemsize])


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def first_index(mask: torch.Tensor) -> tuple[int, ...]:
    """Where `mask` is first true."""
    flat = int(mask.flatten().to(torch.uint8).argmax())
    return tuple(int(i) for i in np.unravel_index(flat, tuple(mask.shape)))
