"""A stand-alone reproducer, which needs only torch and the target.

Nothing from a case file becomes code here except numbers: names are quoted, and notes are left out.
"""

import ast
import inspect
from dataclasses import replace
from pathlib import Path

import torch

from kernelfuzz._case import PACKED, Case, Layout, bits, tensors
from kernelfuzz._contract import Contract
from kernelfuzz._execute.memory import extent, poison
from kernelfuzz._imports import locate
from kernelfuzz._operation import Argument, Operation
from kernelfuzz._report.values import literal, rows_repeat
from kernelfuzz._targets import find_adapter

_INLINE_ELEMENTS = 2**16

_LAY_OUT = '''
def lay_out(values, shape, strides, offset, size, fill):
    """`values` as a view into a larger buffer, and a check that the rest stays as it was."""
    if values.shape != shape:  # not the case's own tensor
        return values.clone()
    buffer = torch.full((size,), fill, dtype=values.dtype, device=device)
    view = buffer.as_strided(values.shape, strides, offset).copy_(values)

    def untouched():
        view.fill_(fill)
        raw = buffer.view(torch.uint8).view(size, -1)
        return bool((raw == raw[-1]).all())

    checks.append(untouched)
    return view
'''

_PRECEDE = '''
def preceded(values, rows, filler):
    """`values` after so many copies of the first of their `rows`."""
    index = (torch.arange(filler + rows, device=device) - filler).clamp(min=0)
    raw = values.contiguous().view(rows, -1).view(torch.uint8)
    return raw[index].view(values.dtype).view(-1, *values.shape[1:])
'''


def script(
    op: Operation, case: Case, path: Path, target: str, contract: Contract, watch: bool = False
) -> str:
    """With `watch`, even packed tensors lie in a larger buffer, which is checked afterwards."""
    calls = [*case.after, case]
    layouts = [layout for call in calls for layout in call.layouts.values()]
    vast = any(layout.preceded for layout in layouts)
    odd = watch or any(replace(layout, preceded=0) != PACKED for layout in layouts)
    parts = [
        f'"""Reproduces a fault in a {op.name} kernel. It ends quietly if the kernel is right."""',
        "import os\nfrom math import inf, nan  # noqa: F401\n\nimport torch",
        'device = "cuda" if torch.cuda.is_available() else "cpu"\n'
        'if device == "cpu":\n    os.environ.setdefault("TRITON_INTERPRET", "1")',
        _target(op, target),
    ]
    if odd:
        parts.append("checks = []\n\n" + _LAY_OUT)
    if vast:
        parts.append(_PRECEDE)
    if any(layout.fence != "none" for layout in case.layouts.values()):
        parts.append(
            "# The fault showed beside an unmapped page: run this under compute-sanitizer."
        )
    for number, call in enumerate(calls):
        prefix = "" if call is case else f"after.{number}."
        parts.append(
            "\n".join(f"{n} = {_value(v, path, prefix + n)}" for n, v in call.args.items())
        )
        parts.append(_call(op, call, watch))
        if call is not case:
            parts.append("call()  # the fault needs this earlier call")
    checks = "out = call()\n" + op.assertions(case.args, contract).rstrip()
    if odd:
        checks += '\nassert all(check() for check in checks), "memory outside a tensor was changed"'
    if case.repeats > 1:
        checks = f"for _ in range({case.repeats}):  # it comes and goes\n" + _indented(checks)
    return "\n\n".join([*parts, checks]) + "\n"


def _indented(code: str) -> str:
    return "\n".join(f"    {line}" if line else line for line in code.splitlines())


def _target(op: Operation, name: str) -> str:
    source, _, attribute = name.rpartition(":")
    if not source:
        function = ast.parse(inspect.getsource(find_adapter(op, name).function)).body[0]
        assert isinstance(function, ast.FunctionDef)
        function.name, function.decorator_list, function.returns = "target", [], None
        for node in ast.walk(function):
            if isinstance(node, ast.arg):
                node.annotation = None
        return "\n" + ast.unparse(function) + "\n"
    folders, module = locate(source)
    return (
        f"import importlib\nimport sys\n\nsys.path[:0] = {list(map(str, folders))!r}\n"
        f"{_callee(op)} = getattr(importlib.import_module({module!r}), {attribute!r})"
    )


def _value(value: object, path: Path, key: str) -> str:
    if not isinstance(value, torch.Tensor):
        return repr(value)
    if (value[:1] if rows_repeat(value) else value).numel() > _INLINE_ELEMENTS:
        stored = str(path.with_suffix(".safetensors").resolve())
        if Path(stored).exists():
            load = f"__import__('safetensors.torch').torch.load_file({stored!r})[{key!r}]"
            return f"{load}.view({value.dtype}).to(device)"
    if value.numel() == 0:
        return f"torch.empty({list(value.shape)}, dtype={value.dtype}, device=device)"
    return f"torch.tensor({literal(value)}, dtype={value.dtype}, device=device)"


def _callee(op: Operation) -> str:
    """A user's operation may have an argument of the usual name, as a loss does."""
    return "kernel_under_test" if "target" in op.positional else "target"


def _call(op: Operation, case: Case, watch: bool) -> str:
    first = op.arguments[0].name
    filler = case.layouts.get(first, PACKED).preceded

    def passed(argument: Argument) -> str:
        if (name := argument.name) not in tensors(case.args):
            return name
        if filler and argument.axes[0].startswith(op.rows):
            return f"preceded({name}, len({first}), {filler})"
        layout = case.layouts.get(name, PACKED)
        if filler or (layout == PACKED and not watch):
            return f"{name}.clone()"
        return _laid_out(name, case.args[name], layout)

    given = [argument for argument in op.arguments if argument.name in case.args]
    parameters = ", ".join(f"{argument.name}={argument.name}" for argument in given)
    arguments = ", ".join((f"{a.name}=" if a.keyword else "") + passed(a) for a in given)
    body = f"return {_callee(op)}({arguments})"
    if filler:
        own = f"out[len(out) * {filler} // ({filler} + len({first})) :].clone()"
        body = f"out = {_callee(op)}({arguments})\n    return {own}"
    return f"\ndef call({parameters}):\n    {body}\n"


def _laid_out(name: str, tensor: torch.Tensor, layout: Layout) -> str:
    shape = tuple(tensor.shape)
    strides = layout.strides(shape, tensor.itemsize)
    offset = 256 + layout.offset
    size = offset + extent(shape, strides) + 256
    fill = torch.tensor([poison(layout.fill, tensor.dtype)], dtype=bits(tensor).dtype)
    # In full: the shortest decimal for the largest fp32 lies above it, and torch.full refuses that.
    exact = fill.view(tensor.dtype).item()
    return f"lay_out({name}, {shape}, {strides}, {offset}, {size}, {exact!r})"
