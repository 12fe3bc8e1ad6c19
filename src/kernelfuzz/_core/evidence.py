"""A failing call in few words: each argument and output, at the positions that matter."""

from typing import Any

import torch

from kernelfuzz._core import axes
from kernelfuzz._core.argument import Argument
from kernelfuzz._core.callbacks import by_name
from kernelfuzz._core.case import Case, dtype_name
from kernelfuzz._core.errors import Fault
from kernelfuzz._core.layout import PACKED
from kernelfuzz._core.operation import Operation
from kernelfuzz._core.outputs import described
from kernelfuzz._core.values import Focus, preview
from kernelfuzz._core.verdict import Outputs

EXPECTED = "expected"  # the label of what a wrong output should have been


def describe_args(op: Operation, case: Case, fault: Fault | None = None) -> dict[str, str]:
    lines = {}
    for argument in (argument for argument in op.arguments if argument.name in case.args):
        name, value = argument.name, case.args[argument.name]
        if not isinstance(value, torch.Tensor):
            lines[name] = str(value)
            continue
        about = [f"{dtype_name(value.dtype)} {'×'.join(map(str, value.shape))}".strip()]
        about += [f"{k}={v}" for k, v in case.layouts.get(name, PACKED).changes().items()]
        decoded = by_name(argument.decode, case.args) if argument.decode else None
        about += ["decoded"] * (decoded is not None)
        parts = (
            decoded if isinstance(decoded, dict) else {"": value if decoded is None else decoded}
        )
        for part, shown in parts.items():
            focus = _focus(op, argument, shown, fault) if shown.ndim == value.ndim else ()
            lines[f"{name} {part}".strip()] = f"{preview(shown, focus)}  ({', '.join(about)})"
    if case.after:
        lines["after"] = f"{len(case.after)} earlier call{'s' * (len(case.after) > 1)}"
    return lines


def describe_outputs(op: Operation, outputs: Outputs, fault: Fault) -> dict[str, str]:
    lines: dict[str, str] = {}
    for name, value in list(outputs.items())[:8]:
        label = output_label(op, name)
        if any(key == label or key.startswith(f"{label} at ") for key in fault.evidence):
            lines |= fault.evidence
        elif value is not None or not op.updated:
            lines[label] = _output(op, name, value, fault)
    return lines


def output_label(op: Operation, name: str) -> str:
    return f"{name} after" if any(argument.name == name for argument in op.updated) else name


def _output(op: Operation, name: str, value: Any, fault: Fault) -> str:
    if not isinstance(value, torch.Tensor) or value.is_complex():
        return f"{value!r:.200}"
    output = described(op, name)
    rows = [[] if fault.row is None else [fault.row]]
    return preview(value, _focus(op, output, value, fault) if output else rows)


def _focus(op: Operation, one: Argument, tensor: torch.Tensor, fault: Fault | None) -> Focus:
    if fault is None:
        return ()
    at = {**({} if fault.row is None else {op.rows: [fault.row]}), **fault.at}
    return [at.get(label, ()) for label in axes.spelled_out(one.axes, tensor.ndim)]
