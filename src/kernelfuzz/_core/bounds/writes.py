"""Records which elements of its arguments the reference writes."""

from typing import Any

import torch
from torch import Tensor, UntypedStorage

from kernelfuzz._core.bounds.calls import Call
from kernelfuzz._core.bounds.moves import SCATTERS, with_data


class Writes:
    """Keeps a flag for each byte, since a cache may be written through a view of another dtype."""

    def __init__(self) -> None:
        self._masks: dict[UntypedStorage, Tensor | None] = {}

    def watch(self, argument: Tensor) -> None:
        self._masks[argument.untyped_storage()] = None

    def record(self, call: Call, target: Tensor) -> None:
        storage = target.untyped_storage()
        if storage not in self._masks:
            return
        mask = self._masks[storage]
        if mask is None:
            mask = self._masks[storage] = target.new_zeros(storage.nbytes(), dtype=torch.bool)
        _bytes_of(mask, target).logical_or_(_touched(call, target).unsqueeze(-1))

    def of(self, argument: Tensor) -> Tensor | None:
        mask = self._masks.get(argument.untyped_storage())
        return None if mask is None else _bytes_of(mask, argument).any(-1)


def _bytes_of(mask: Tensor, tensor: Tensor) -> Tensor:
    size = tensor.itemsize
    strides = [each * size for each in tensor.stride()]
    return mask.as_strided((*tensor.shape, size), (*strides, 1), tensor.storage_offset() * size)


def _touched(call: Call, target: Tensor) -> Tensor:
    """A scatter is repeated, with ones for its source and zeros for its destination."""

    def flags(name: str, data: Any) -> Any:
        if not isinstance(data, Tensor):
            return 1
        return torch.full_like(data, name != "self", dtype=torch.float32)

    if "out" in call.arguments or call.name not in (*SCATTERS, "masked_fill"):
        return target.new_ones((), dtype=torch.bool)
    arguments = with_data(call.arguments, flags)
    arguments.pop("alpha", None)
    if call.name == "scatter_reduce":
        arguments["reduce"] = "sum"
    return torch.ne(call.func(**arguments), 0)
