"""From tensors as they lay in someone's memory to a case."""

import torch

from kernelfuzz._core.case import PACKED, Args, Case, Layout, bits, dtype_name, tensors
from kernelfuzz._core.casefile.reading import MAX_BYTES, read_scalar
from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.operation import Argument, Operation, sizes
from kernelfuzz._engine.execute.memory import extent

_ALIGNMENT = 256  # bytes; no kernel asks for more


def layout_of(tensor: torch.Tensor) -> Layout | None:
    """The layout that gives it the same strides and alignment, if one does."""
    shape, strides = tuple(tensor.shape), tensor.stride()
    offset = int(tensor.storage_offset()) % (_ALIGNMENT // tensor.itemsize)
    if not tensor.numel():
        return PACKED
    for transposed in (False, True):
        order = slice(None, None, -1 if transposed else 1)
        step = strides[order][-1] if shape[order][-1] > 1 else 1
        row = Layout(step=step).strides(shape[order], tensor.itemsize)[0]
        padding = max(strides[order][0] - row, 0) if len(shape) > 1 else 0
        layout = Layout(offset=offset, padding=padding, step=step, transposed=transposed)
        pairs = zip(shape, strides, layout.strides(shape, tensor.itemsize), strict=True)
        if step and all(size == 1 or one == other for size, one, other in pairs):
            return layout
    return None


def _checked(argument: Argument, value: object) -> object:
    name = argument.name
    if not argument.axes:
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


def case_of(op: Operation, given: Args) -> tuple[Case, list[str]]:
    """A legal case with copies of the tensors, and the names of those whose strides were lost."""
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
    op.check(args)
    layouts = {name: layout_of(view) for name, view in views.items()}
    odd = {name: layout for name, layout in layouts.items() if layout and layout != PACKED}
    return Case(args, odd), [name for name, layout in layouts.items() if layout is None]
