"""A stand-alone reproducer, which needs only torch and the target.

Nothing from a case file becomes code here except numbers: names are quoted, and notes are left out.
"""

import ast
import inspect
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from kernelfuzz._core import axes
from kernelfuzz._core.argument import Argument
from kernelfuzz._core.case import Case, tensors
from kernelfuzz._core.contract import Contract
from kernelfuzz._core.imports import locate
from kernelfuzz._core.layout import PACKED, rows_before
from kernelfuzz._core.operation import Operation, sizes
from kernelfuzz._core.outputs import declared
from kernelfuzz._core.sharing import allocations
from kernelfuzz._core.trace import Configs, config_text
from kernelfuzz._core.values import literal, rows_repeat
from kernelfuzz._engine.execute.huge_batch import pointers_to_blocks
from kernelfuzz._engine.execute.targets import find_adapter
from kernelfuzz._report.script_checks import checks
from kernelfuzz._report.script_layouts import HUGE_BATCH, HUGE_CACHE, LAY_OUT, distant_rows, placing

_INLINE_ELEMENTS = 2**16
_PATCHED_INTERPRETER = """\
if device == "cpu":
    try:  # Triton's own interpreter gets bf16 and FP8 wrong, and lacks libdevice
        from kernelfuzz._engine.execute.interpreter import install

        install()
    except ImportError:
        pass"""
_RERUNS = """\
if device == "cpu":  # the interpreter has one order of programs, so kernelfuzz gives it others
    from kernelfuzz._engine.execute.reruns import Reruns

    reruns = Reruns()
else:

    def reruns(call):
        return (call() for _ in range(100))"""
_PINNED = """\
def run_pinned(tuner, *args, _run=Autotuner.run, **kwargs):
    wanted = pinned.get(tuner.base_fn.__name__)
    tuner.configs = [one for one in tuner.configs if config_text(one) == wanted] or tuner.configs
    return _run(tuner, *args, **kwargs)


Autotuner.run = run_pinned"""


def script(
    op: Operation,
    case: Case,
    path: Path,
    target: str,
    contract: Contract,
    watch: bool = False,
    interpreted: bool = False,
    rerun: bool = False,
) -> str:
    """With `watch`, even packed tensors lie in a larger buffer, which is checked afterwards.

    `rerun` is for a race, or a read of memory that nothing wrote, which one call seldom shows.
    """
    calls = [*case.after, case]
    layouts = [layout for call in calls for layout in call.layouts.values()]
    odd = watch or any(replace(layout, rows_before=0) != PACKED for layout in layouts)
    parts = [
        f'"""Reproduces a fault in a {op.name} kernel. It ends quietly if the kernel is right."""',
        "import os\nfrom math import inf, nan  # noqa: F401\n\nimport torch",
        'device = "cuda" if torch.cuda.is_available() else "cpu"\n'
        'if device == "cpu":\n    os.environ.setdefault("TRITON_INTERPRET", "1")',
        _target(op, target),
    ]
    if rerun:
        parts.insert(-1, _RERUNS)
    elif interpreted and ":" in target:
        parts.insert(-1, _PATCHED_INTERPRETER)
    if case.configs:
        parts.append(_pinning(case.configs))
    if odd:
        parts.append("guards = []\n\n" + LAY_OUT)
        parts += distant_rows(op, calls)
    if any(layout.rows_before for layout in layouts):
        by_rows = all(op.as_grown(call.layouts).filled_axis == op.rows for call in calls)
        parts += [HUGE_BATCH] if by_rows else [HUGE_BATCH, HUGE_CACHE]
    if op.updated:
        parts.append("before, after = {}, {}  # the arguments that it has to update")
    if case.sanitizer:
        command = f"PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool {case.sanitizer}"
        parts.append(f"# To see the fault, run this under `{command}`.")
    elif any(layout.fence != "none" for layout in case.layouts.values()):
        parts.append(
            "# The fault showed beside an unmapped page: run this under compute-sanitizer."
        )
    for number, call in enumerate(calls):
        prefix = "" if call is case else f"after.{number}."
        parts.append(
            "\n".join(f"{n} = {_value(v, path, prefix + n)}" for n, v in call.args.items())
        )
        parts.append(_call(op.as_grown(call.layouts), call, watch))
        if call is not case:
            parts.append("call()  # the fault needs this earlier call")
    lines = checks(op, case.args, contract).rstrip()
    if odd:
        lines += (
            '\nassert all(intact() for intact in guards), "memory outside a tensor was changed"'
        )
    lines = f"for out in reruns(call):\n{_indented(lines)}" if rerun else f"out = call()\n{lines}"
    if case.repeats > 1:
        lines = f"for _ in range({case.repeats}):  # it comes and goes\n" + _indented(lines)
    return "\n\n".join([*parts, lines]) + "\n"


def _indented(code: str) -> str:
    return "\n".join(f"    {line}" if line else line for line in code.splitlines())


def _plain_source(original: Callable[..., object], name: str) -> str:
    function = ast.parse(inspect.getsource(original)).body[0]
    assert isinstance(function, ast.FunctionDef)
    function.name, function.decorator_list, function.returns = name, [], None
    for node in ast.walk(function):
        if isinstance(node, ast.arg):
            node.annotation = None
    return "\n" + ast.unparse(function) + "\n"


def _pinning(configs: Configs) -> str:
    head = f"from triton.runtime.autotuner import Autotuner\n\npinned = {dict(configs)!r}"
    return "\n\n".join([head, _plain_source(config_text, "config_text"), _PINNED])


def _target(op: Operation, name: str) -> str:
    source, _, attribute = name.rpartition(":")
    if not source:
        return _plain_source(find_adapter(op, name).function, "target")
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
    return "kernel_under_test" if any(a.name == "target" for a in op.arguments) else "target"


def _call(op: Operation, case: Case, watch: bool) -> str:
    given = [argument for argument in op.arguments if argument.name in case.args]
    updated = [argument for argument in op.updated if argument.name in tensors(case.args)]
    filler, rows = rows_before(case.layouts), sizes(op, case.args).get(op.filled_axis)
    own = "own_rows" if op.filled_axis == op.rows else "own_blocks"

    def on_the_batch_axis(function: str, one: Argument, value: str) -> str:
        dims = [d for d, axis in enumerate(one.axes) if op.filled_axis in axes.variables_of([axis])]
        return f"{function}({value}, {dims[0]}, {rows}, {filler})" if filler and dims else value

    lines = [f"before[{argument.name!r}] = {argument.name}" for argument in updated]
    if filler:
        grown = (a for a in op.tensors if a.name in tensors(case.args))
        lines += [
            f"{a.name} = {on_the_batch_axis('with_filler', a, f'{a.name}.clone()')}" for a in grown
        ]
        pointers = pointers_to_blocks(op, case.args).items()
        lines += [f"{name} = past_filler({name}, {block}, {filler})" for name, block in pointers]
    else:
        lines += [
            line for one in allocations(op, case.args, case.layouts) for line in placing(one, watch)
        ]
    arguments = ", ".join(f"{a.name}={a.name}" if a.keyword or a.by_name else a.name for a in given)
    lines.append(f"returned = {_callee(op)}({arguments})")
    lines += [f"after[{a.name!r}] = {on_the_batch_axis(own, a, a.name)}" for a in updated]
    outputs, returned = declared(op, case.args), "returned"
    if filler and outputs:
        values = [f"returned[{n}]" for n in range(len(outputs))] if outputs[1:] else [returned]
        pairs = zip(outputs, values, strict=True)
        returned = ", ".join(on_the_batch_axis(own, *pair) for pair in pairs)
    parameters = ", ".join(f"{argument.name}={argument.name}" for argument in given)
    return (
        f"\ndef call({parameters}):\n" + _indented("\n".join([*lines, f"return {returned}"])) + "\n"
    )
