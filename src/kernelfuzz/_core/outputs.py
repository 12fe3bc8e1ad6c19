"""Names what a target returned, and checks that each output is a tensor of the right kind."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from kernelfuzz._core import axes
from kernelfuzz._core.argument import Argument
from kernelfuzz._core.case import Args, dtype_name
from kernelfuzz._core.errors import Failure
from kernelfuzz._core.operation import Operation, sizes
from kernelfuzz._core.verdict import Outputs


def declared(op: Operation, args: Args) -> list[Argument]:
    """The outputs that this call has to return."""
    return [output for output in op.outputs or () if output.applies(args)]


def described(op: Operation, name: str) -> Argument | None:
    """The output or updated argument of this name."""
    return next((one for one in (*(op.outputs or ()), *op.updated) if one.name == name), None)


def by_position(returned: Any, kind: type = torch.Tensor) -> dict[str, Any]:
    """For an operation that does not name its outputs."""
    if isinstance(returned, tuple | list) and any(isinstance(part, kind) for part in returned):
        return {f"out[{number}]": part for number, part in enumerate(returned)}
    if isinstance(returned, Mapping) and any(isinstance(part, kind) for part in returned.values()):
        return {f"out[{key!r}]": part for key, part in returned.items()}
    return {"out": returned}


def named(op: Operation, args: Args, returned: Any) -> Outputs:
    """Raises Failure unless it is what the operation's outputs describe."""
    if op.outputs is None and not op.tensors:
        return {"out": returned}
    if op.outputs is None:
        return by_position(returned)
    due = declared(op, args)
    names = [output.name for output in due]
    if isinstance(returned, Mapping) and set(returned) == set(names):
        returned = [returned[name] for name in names]
    elif len(due) < 2:  # with none to give, it may return anything, such as the updated tensor
        returned = [returned] * len(due)
    if not isinstance(returned, tuple | list) or len(returned) != len(due):
        raise Failure("invalid", "returns the wrong outputs", f"out should be ({', '.join(names)})")
    known = sizes(op, args)
    return {
        output.name: expect_tensor(
            output.name, part, axes.shape_of(output.axes, known), _dtypes(op, output, args)
        )
        for output, part in zip(due, returned, strict=True)
    }


def _dtypes(op: Operation, output: Argument, args: Args) -> Collection[torch.dtype]:
    for argument in op.arguments if output.dtype_variable else ():
        value = args.get(argument.name)
        if argument.dtype_variable == output.dtype_variable and value is not None:
            return [value.dtype if argument.is_tensor else value]
    return output.types


def expect_tensor(
    name: str, output: Any, shape: Sequence[int | None], dtypes: Collection[torch.dtype]
) -> torch.Tensor:
    """None in `shape` stands for any size."""
    if not isinstance(output, torch.Tensor):
        message = f"{name} is {type(output).__name__}, but should be a tensor"
        raise Failure("invalid", "returns no tensor", message)
    if output.ndim != len(shape) or any(
        due not in (None, size) for due, size in zip(shape, output.shape, strict=True)
    ):
        message = f"{name} has shape {list(output.shape)}, but should have {list(shape)}"
        raise Failure("invalid", "returns the wrong shape", message)
    if output.dtype not in dtypes:
        wanted = " or ".join(map(dtype_name, dtypes))
        message = f"{name} is {dtype_name(output.dtype)}, but should be {wanted}"
        raise Failure("invalid", "returns the wrong dtype", message)
    return output
