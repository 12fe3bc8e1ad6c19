"""What every verdict asks first: is this a tensor of the right kind?"""

from collections.abc import Collection
from typing import Any

import torch

from kernelfuzz._core.case import dtype_name, first_index
from kernelfuzz._core.errors import Failure, SetupError

INDICES = (torch.int32, torch.int64)


def expect_tensor(
    output: Any,
    like: torch.Tensor,
    shape: tuple[int, ...],
    dtypes: Collection[torch.dtype],
    name: str = "out",
) -> torch.Tensor:
    """`like` is an input, which tells the device."""
    if not isinstance(output, torch.Tensor):
        message = f"{name} is {type(output).__name__}, but should be a tensor"
        raise Failure("invalid", "returns no tensor", message)
    if output.shape != shape:
        message = f"{name} has shape {list(output.shape)}, but should have {list(shape)}"
        raise Failure("invalid", "returns the wrong shape", message)
    if output.dtype not in dtypes:
        wanted = " or ".join(map(dtype_name, dtypes))
        message = f"{name} is {dtype_name(output.dtype)}, but should be {wanted}"
        raise Failure("invalid", "returns the wrong dtype", message)
    if output.device != like.device:
        message = f"{name} is on {output.device}, but should be on {like.device}"
        raise Failure("invalid", "returns a tensor on another device", message)
    return output


def expect_input(name: str, tensor: torch.Tensor, legal: torch.Tensor, rule: str) -> None:
    """Refuse a case in which an element of an argument breaks `rule`."""
    if not legal.all():
        index = first_index(~legal)
        raise SetupError(f"{name}{list(index)} is {tensor[index].item()}, but {rule}")


def check_ranges(name: str, values: torch.Tensor, unused: torch.Tensor | bool = False) -> None:
    """Within these, no product of four factors overflows fp32 or comes near its subnormals."""
    size = values.abs()
    ordinary = (size == 0) | ((size >= 2.0**-30) & (size <= 2.0**24))
    expect_input(name, values, ordinary | unused, "should be 0, or from 2^-30 to 2^24 in size")
