"""The functions with which a user defines an operation. docs/adding-an-operation.md has a guide."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.imports import source_of
from kernelfuzz._ops.registry import DEFINED, Definition

if TYPE_CHECKING:
    import torch

_files: dict[str, Path] = {}  # that defined each operation


@dataclass(frozen=True)
class Tensor:
    axes: tuple[str, ...]
    dtypes: "tuple[torch.dtype, ...]"
    overwritten: bool


def tensor(*axes: str, dtypes: "Sequence[torch.dtype]" = (), overwritten: bool = False) -> Tensor:
    """Describe a tensor argument of `operation`. Axes of one name have one size.

    `dtypes` are those that it may have, the usual one first; the default is float32. If it is
    `overwritten`, the target may work in place on it.
    """
    import torch

    if not axes or not all(isinstance(axis, str) and axis.isidentifier() for axis in axes):
        raise SetupError(f'a tensor needs names for its axes, as in tensor("rows"), not {axes}')
    if not isinstance(dtypes, list | tuple) or not all(type(d) is torch.dtype for d in dtypes):
        raise SetupError(f"dtypes is {dtypes!r}, but should be a list of torch dtypes")
    return Tensor(axes, tuple(dtypes) or (torch.float32,), overwritten)


def operation(
    name: str,
    *,
    arguments: Mapping[str, Tensor | type],
    inputs: Sequence[Callable[..., Mapping[str, Any]]],
    reference: Callable[..., Any],
    tolerance: Callable[..., Any] | None = None,
    legal: Callable[..., object] | None = None,
    sizes: Mapping[str, Sequence[int]] | None = None,
) -> str:
    """Define an operation, at the top level of a module. Returns its name.

    `arguments` are the target's, in order: each a `tensor(...)`, `int`, `float` or `bool`.
    `inputs` are families of input. Each is called with a NumPy generator and the size of every axis
    by name, and returns the arguments by name; arrays are rounded to their argument's dtype.
    `reference` is called like the target and gives the right output: a tensor or a tuple of them,
    where float64 stands for the first argument's dtype, and NaN for an unspecified element.
    `tolerance(expected, *arguments)` bounds each element's error; without it there may be none.
    `legal`, called like the target, is false for inputs that no target need take.
    `sizes` lists the sizes to try for an axis, in place of those around the powers of two.
    """
    from kernelfuzz._ops.catalogue import NAMES
    from kernelfuzz._ops.own import Formula, record

    if not isinstance(name, str) or not name.isidentifier():
        raise SetupError(f"an operation's name should be an identifier, not {name!r}")
    if name in NAMES:
        raise SetupError(f"kernelfuzz has an operation {name} already; give yours another name")
    caller = sys._getframe(1).f_globals
    source, file = source_of(caller), Path(caller["__file__"]).resolve()
    if name in DEFINED and _files[name] != file:  # one file may be imported under two names
        raise SetupError(f"the operation {name} is defined in {_files[name]} and in {file}")
    defined = record(name, arguments, inputs, sizes or {}, Formula(reference, tolerance, legal))
    DEFINED[name] = Definition(defined, str(file) if source.endswith(".py") else source)
    _files[name] = file
    return name
