"""A case: one call's arguments, and how its tensors lie in memory."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import numpy as np
import torch

from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.layout import Layouts
from kernelfuzz._core.trace import Configs

# Values are tensors, numbers, booleans, strings, dtypes or None, as the operation's signature says.
Args = Mapping[str, Any]

# The tool of compute-sanitizer that judges a call, in place of the verdict.
Sanitizer = Literal["", "memcheck", "racecheck", "initcheck"]
SANITIZERS: tuple[Sanitizer, ...] = get_args(Sanitizer)[1:]


@dataclass(frozen=True, eq=False)
class Case:
    args: Args  # tensors are packed, on the CPU
    layouts: Layouts = field(default_factory=dict)
    after: tuple["Case", ...] = ()  # calls that must come first, in the same process
    repeats: int = 1  # how often to try a failure that comes and goes
    shared: bool = False  # it stems from the shared families, which no stated tolerance foresaw
    configs: Configs = field(default_factory=dict)  # a kernel that is not named tunes as usual
    sanitizer: Sanitizer = ""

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


def wide(tensor: torch.Tensor) -> torch.Tensor:
    """Its values as float64 or int64, which every operator takes."""
    return tensor.double() if tensor.is_floating_point() else tensor.long()


def integer_limits(dtype: torch.dtype) -> tuple[int, int]:
    return (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def first_index(mask: torch.Tensor) -> tuple[int, ...]:
    """Where `mask` is first true."""
    flat = int(mask.flatten().to(torch.uint8).argmax())
    return tuple(int(i) for i in np.unravel_index(flat, tuple(mask.shape)))


def expect_input(name: str, tensor: torch.Tensor, legal: torch.Tensor, rule: str) -> None:
    """Refuse a case in which an element of an argument breaks `rule`."""
    if not legal.all():
        index = first_index(~legal)
        raise SetupError(f"{name}{list(index)} is {tensor[index].item()}, but {rule}")
