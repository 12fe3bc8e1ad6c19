"""A stand-alone reproducer, which needs only torch and the target.

Nothing from a case file becomes code here except numbers: names are quoted, and notes are left out.
"""

import ast
import inspect
from dataclasses import replace
from pathlib import Path

import torch

from kernelfuzz._core.case import PACKED, Case, tensors
from kernelfuzz._core.contract import Contract
from kernelfuzz._core.imports import locate
from kernelfuzz._core.operation import Argument, Operation
from kernelfuzz._core.values import literal, rows_repeat
from kernelfuzz._engine.execute.targets import find_adapter
from kernelfuzz._report.script_layouts import LAY_OUT, PRECEDE, far_rows, laid_out

_INLINE_ELEMENTS = 2**16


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
        parts.append("checks = []\n\n" + LAY_OUT)
        parts += far_rows(calls)
    if vast:
        parts.append(PRECEDE)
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
        return laid_out(name, case.args[name], layout)

    given = [argument for argument in op.arguments if argument.name in case.args]
    parameters = ", ".join(f"{argument.name}={argument.name}" for argument in given)
    arguments = ", ".join((f"{a.name}=" if a.keyword else "") + passed(a) for a in given)
    body = f"return {_callee(op)}({arguments})"
    if filler:
        own = f"out[len(out) * {filler} // ({filler} + len({first})) :].clone()"
        body = f"out = {_callee(op)}({arguments})\n    return {own}"
    return f"\ndef call({parameters}):\n    {body}\n"
