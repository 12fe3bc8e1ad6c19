"""The description of one argument or output."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from kernelfuzz._core.axes import is_leading, parse
from kernelfuzz._core.callbacks import Callback
from kernelfuzz._core.roles import BlockTable, Index, Lengths, Offsets, Seed

Role = Index | Lengths | Offsets | BlockTable | Seed


@dataclass(frozen=True, kw_only=True)
class Argument:
    """`kernelfuzz.tensor` and `kernelfuzz.scalar` make these, and say what the fields mean."""

    name: str = ""
    is_tensor: bool = True
    axes: tuple[str, ...] = ()
    types: tuple[Any, ...] = ()  # a tensor's dtypes, the usual one first, or a scalar's type
    dtype_variable: str = ""  # tensors that have the same one have one dtype
    values: tuple[
        Any, ...
    ] = ()  # to try; for a tensor, its dtypes, unless a contract asks for more
    least: float | None = None
    most: float | None = None
    fixed: bool = False
    optional: bool = False
    keyword: bool = False  # an option, which is passed by name to the targets that list it
    # An option that came after a release. Unless a contract lists it, it uses up no random choice,
    # so that a seed still names the same cases.
    added_later: bool = False
    by_name: bool = False  # it is always passed, by name
    role: Role | None = None
    access: Literal["read", "overwritten", "updated"] = "read"
    written: Callback | None = None
    readable: Callback | None = None
    layouts: Sequence[str] | None = None
    buffer: str = ""
    cache: bool = False
    decode: Callback | None = None
    when: str = ""

    def applies(self, args: Mapping[str, Any]) -> bool:
        """Whether `when` holds. A tensor counts as true."""
        name = self.when.removeprefix("not ")
        value = args.get(name)
        return not name or (isinstance(value, torch.Tensor) or bool(value)) == (name == self.when)

    @property
    def is_matrix(self) -> bool:
        return sum(2 if is_leading(axis) else axis != "1" for axis in self.axes) > 1

    @property
    def is_choice(self) -> bool:
        """Whether its `values` are the only legal ones."""
        return bool(self.values) and self.types[0] in (str, torch.dtype)

    @property
    def is_cumulative(self) -> bool:
        """Whether it divides an axis into sequences."""
        return isinstance(self.role, Offsets) and parse(self.axes[-1]).extra > 0
