"""Fits real values to an operation. No other module of this package looks inside an Operation."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from kernelfuzz._core.argument import Argument
from kernelfuzz._core.axes import is_leading, shape_of
from kernelfuzz._core.case import Args, Case, bits, dtype_name, tensors
from kernelfuzz._core.casefile.reading import MAX_BYTES, read_scalar
from kernelfuzz._core.contract import Contract
from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.layout import PACKED, extent
from kernelfuzz._core.legality import check
from kernelfuzz._core.numbers import decode
from kernelfuzz._core.operation import Operation, sizes
from kernelfuzz._core.slicing import keep, lengths
from kernelfuzz._tools.real.strides import layout_of


def tensor_arguments(op: Operation) -> dict[str, bool]:
    """For each argument, whether it is a tensor."""
    return {argument.name: argument.is_tensor for argument in op.arguments}


def batch_shape(op: Operation, given: Args) -> tuple[int, ...]:
    """The leading axes of the first argument, which together are its rows."""
    first = op.arguments[0]
    if first.axes[:1] != (op.rows,) or not isinstance(
        tensor := given.get(first.name), torch.Tensor
    ):
        return ()
    return tuple(tensor.shape[: max(tensor.ndim - len(first.axes) + 1, 0)])


def reshaped(op: Operation, given: Args, cast: bool) -> Args:
    """With one batch axis, and a tensor for each number or list that stands for one."""
    args, batch = dict(given), batch_shape(op, given)
    known = {argument.name: argument for argument in op.tensors}
    for name, argument in known.items():
        if not isinstance(tensor := args.get(name), torch.Tensor):
            continue
        if cast and tensor.ndim and tensor.dtype not in argument.types:
            tensor = _cast(name, tensor, argument.types[0])
        if not argument.axes or is_leading(argument.axes[0]):
            args[name] = tensor
        elif tensor.ndim == 0:
            args[name] = tensor.item()
        else:
            args[name] = _flattened(tensor, argument, batch if argument.axes[0] == op.rows else ())
    axes = sizes(op, {name: tensor for name, tensor in tensors(args).items() if name in known})
    for name, argument in known.items():
        if isinstance(args.get(name), list):
            tensor = decode(name, args[name], argument.types[0], len(argument.axes))
            args[name] = _flattened(tensor, argument, batch if argument.axes[0] == op.rows else ())
        elif isinstance(args.get(name), int | float):
            args[name] = _filled(argument, args[name], axes)
    return args


def _flattened(tensor: torch.Tensor, argument: Argument, batch: tuple[int, ...]) -> torch.Tensor:
    """A tensor that does not fit is returned as it is, for `sizes` to say so."""
    split = max(tensor.ndim - len(argument.axes) + 1, 0)
    leading, rest = tuple(tensor.shape[:split]), tensor.shape[split:]
    if not batch:  # it has no rows, so only axes of one can go
        fits = split > 1 and math.prod(leading[:-1]) == 1
        return tensor.reshape(leading[-1], *rest) if fits else tensor
    while len(leading) > 1 and leading[-1] == 1:
        leading = leading[:-1]
    if leading == (math.prod(batch),):
        return tensor.reshape(*leading, *rest) if split > 1 else tensor
    if not leading or leading != batch[: len(leading)]:
        return tensor
    # One value for each request, such as its k, holds for all of the request's positions.
    shared = tensor.reshape(*leading, *[1] * (len(batch) - len(leading)), *rest)
    return shared.expand(*batch, *rest).reshape(math.prod(batch), *rest)


def _filled(argument: Argument, value: float, axes: Mapping[str, int]) -> torch.Tensor:
    """A number stands for every element, as one top-p does for a batch."""
    sized = shape_of(argument.axes, axes)
    if None in sized:
        shape = ", ".join(argument.axes)
        raise SetupError(f"{argument.name} is one number, but should have the shape [{shape}]")
    element = decode(argument.name, [value], argument.types[0], 1)
    return element[0].repeat([size or 0 for size in sized])


def _cast(name: str, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    cast = tensor.to(dtype)
    if not cast.is_floating_point() and not torch.equal(cast.double(), tensor.double()):
        raise SetupError(f"{name} has values that do not fit {cast.dtype}")
    return cast


def cast_for(op: Operation, contract: Contract, case: Case) -> Case:
    """In a floating-point dtype that the target takes. Tensors of the same dtype follow suit."""
    if not op.arguments[0].is_tensor:
        return case
    first, taken = case.args[op.arguments[0].name], contract.dtypes or op.arguments[0].types
    floats = [dtype for dtype in taken if dtype.is_floating_point]
    if first.dtype in taken or not (floats and first.is_floating_point()):
        return case
    dtype = max(floats, key=lambda dtype: dtype.itemsize)  # the widest loses least
    able = [argument.name for argument in op.arguments if dtype in argument.types]
    alike = {n: t for n, t in tensors(case.args).items() if n in able and t.dtype == first.dtype}
    return replace(case, args={**case.args, **{n: t.to(dtype) for n, t in alike.items()}})


def case_of(op: Operation, given: Args) -> tuple[Case, list[str]]:
    """A case with copies of the tensors, and the names of those whose strides were lost.

    Its shapes and dtypes are right, but its values may not be legal.
    """
    args: dict[str, object] = {}
    for argument in op.arguments:
        if given.get(argument.name) is not None:
            args[argument.name] = _checked(argument, given[argument.name])
        elif argument.optional and not argument.keyword:
            args[argument.name] = None
        elif not argument.keyword:
            raise SetupError(f"{argument.name} is missing; {op.name} takes {op.signature}")
    sizes(op, args)
    views = tensors(args)
    spans = (max(t.numel(), extent(t.shape, t.stride())) * t.itemsize for t in views.values())
    if (needed := sum(spans)) > MAX_BYTES:
        raise SetupError(f"it takes {needed / 2**30:.1f} GiB; the limit is {MAX_BYTES >> 30} GiB")
    for name, view in views.items():
        copy = bits(view).to("cpu", copy=True, memory_format=torch.contiguous_format)
        args[name] = copy.view(view.dtype)
    layouts = {name: layout_of(view) for name, view in views.items()}
    odd = {name: layout for name, layout in layouts.items() if layout and layout != PACKED}
    return Case(args, odd), [name for name, layout in layouts.items() if layout is None]


def _checked(argument: Argument, value: Any) -> object:
    name = argument.name
    if not argument.is_tensor:
        if isinstance(value, torch.Tensor) and value.numel() != 1:
            raise SetupError(f"{name} has shape {list(value.shape)}, but should be one number")
        return read_scalar(argument, value.item() if hasattr(value, "item") else value)
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_meta:
        shape = ", ".join(argument.axes)
        raise SetupError(f"{name} is {value!r:.40}, but should be a dense tensor of [{shape}]")
    if value.dtype not in argument.types:
        wanted = " or ".join(map(dtype_name, argument.types))
        raise SetupError(f"{name} is {dtype_name(value.dtype)}, but should be {wanted}")
    return value.detach()


def check_values(op: Operation, args: Args) -> None:
    """Raises SetupError for values that no target need take."""
    check(op, args)


def is_legal(op: Operation, args: Args) -> bool:
    try:
        check_values(op, args)
    except SetupError:
        return False
    return True


def objection(op: Operation, contract: Contract, args: Args) -> str | None:
    """Why the target need not take these values, if it need not."""
    try:
        check_values(op, args)
    except SetupError as error:
        return str(error)
    return contract.excludes(args)


def rows_not_finite(op: Operation, args: Args) -> list[int]:
    """The rows with a NaN or an infinity in any argument, if the operation can drop rows."""
    rows: set[int] = set()
    for argument in op.arguments if op.rows in lengths(op, args) else ():
        tensor = args.get(argument.name)
        if op.rows in argument.axes and tensor is not None:
            by_row = tensor.movedim(argument.axes.index(op.rows), 0)
            rows.update(i for i, row in enumerate(by_row) if not row.double().isfinite().all())
    return sorted(rows)


def row_count(op: Operation, args: Args) -> int:
    return sizes(op, args)[op.rows]


def with_rows(op: Operation, args: Args, rows: Sequence[int]) -> Args:
    return keep(op, args, op.rows, torch.tensor(rows))
